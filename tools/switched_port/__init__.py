"""A PyTorch port with switches, each of which plants one bug.

It is written from the docs and shares no mathematics with `nntr`, so it can test the judge and
the fault catalogue. A switch is named after the fault in docs/faults.md that it stands for.
It has no SRU, GRUBlockCell, timestep `grucell` or `constant_derivative`.

    arrays = train(nntr.load(path), Bug("bptt-dh-dropped", layer="gru"))
"""

from tools.switched_port.base import Bug
from tools.switched_port.switches import SWITCHES
from tools.switched_port.training import train

__all__ = ["SWITCHES", "Bug", "train"]
