"""How far a tensor may be from its reference. docs/tolerance.md gives the reasons."""

import math
from typing import NamedTuple

from msgspec import Struct

from nntr.errors import require, unknown
from nntr.spec.model import Adam, Optimizer, RMSprop

EPS = 2.0**-23


class Precision(NamedTuple):
    """The rule's constants. All but the last two are in units of the value that they scale."""

    relative: float  # of the tensor's largest value
    floor: float  # of the tensor's natural unit
    storage: float  # of each updated weight: the rounding of the stored value
    shake: float  # how far a noise replay moves each weight and derivative
    kink_shake: float
    noise_factor: float
    underflow: float  # absolute
    too_noisy: float  # an allowance above this share of the largest value judges nothing


_HALF = 2.0**-10
PRECISIONS = {
    "float32": Precision(32 * EPS, 4 * EPS, 2 * EPS, 4 * EPS, 32 * EPS, 10, 2.0**-126, 0.01),
    "float16": Precision(4 * _HALF, _HALF / 2, _HALF, _HALF / 2, 4 * _HALF, 10, 2.0**-22, 0.1),
}
KINK_FACTOR = 2
FREE_RELATIVE, FREE_ABSOLUTE = 1e-4, 1e-5
ADMISSION_SHARE = 0.25
# Formats with a bound of their own: (share of max(1, largest value), absolute).
FORMAT_BOUNDS = {
    "nnlayergolden": (1e-5, 0.0),
    "nnlayergolden16": (5e-3, 0.0),
    "nnmodelgolden": (0.0, 1e-6),
}


class Tolerance(Struct, frozen=True):
    """What the user says of a port that is less exact on purpose."""

    precision: str = "float32"
    relative: float = 0.0  # of the tensor's largest value, or of an update's largest step

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise unknown("precision", self.precision, PRECISIONS)
        require(0 <= self.relative < math.inf, "the tolerance must be a finite number, 0 or more")

    @property
    def rule(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def strict(self) -> bool:
        return self == STRICT


STRICT = Tolerance()


def sum_share(terms: int) -> float:
    """What a plain float32 loop over `terms` values loses of their sum."""
    return EPS * math.sqrt(terms)


def step_share(optimizer: Optimizer) -> float:
    """What rounding a decay to float32 does to 1 - decay, and so to the step."""
    if isinstance(optimizer, Adam):
        return EPS / (1 - max(optimizer.beta1, optimizer.beta2))
    return EPS / (1 - optimizer.rho) if isinstance(optimizer, RMSprop) else 0.0


def format_bound(trace_format: str, largest: float) -> float:
    share, absolute = FORMAT_BOUNDS[trace_format]
    return share * max(1, largest) + absolute


def free_bound(largest: float) -> float:
    return FREE_RELATIVE * largest + FREE_ABSOLUTE


def round_up(tolerance: float) -> float:
    """To two significant digits, so that the printed figure passes too."""
    digit = 10.0 ** (math.floor(math.log10(tolerance)) - 1)
    return float(f"{(math.floor(tolerance / digit) + 1) * digit:.1e}")
