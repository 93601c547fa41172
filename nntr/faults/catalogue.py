"""Every fault, in the order of its family's module. Importing a family registers its faults."""

from nntr.faults.base import CATALOGUE
from nntr.faults.families import (  # noqa: F401
    activations,
    bptt,
    cell_backward,
    cell_forward,
    derivatives,
    layout,
    losses,
    optimizers,
    other_layers,
    sequence,
    weights,
)

FAULTS = list(CATALOGUE.values())
