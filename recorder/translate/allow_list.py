"""The layer options that no translation reads, and what we accept of each.

The list serves live layers and saved ones. An option that is neither here nor named by the layer's
`@translates` is refused: in a live layer if it is on, and in a file also if Keras does not know it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class OptionRule(NamedTuple):
    allows: Callable[[Any], bool]  # whether a layer may have this value
    skipped_in_files: bool = False  # the saved value is not read, so the layer gets the default


def _only(wanted: Any, skipped_in_files: bool = False) -> OptionRule:
    return OptionRule(lambda value: value == wanted, skipped_in_files)


ANY_VALUE = OptionRule(lambda value: True)
IDLE = OptionRule(lambda value: True, skipped_in_files=True)
OFF = OptionRule(lambda value: not value)

OPTION_RULES: dict[str, OptionRule] = {
    "name": ANY_VALUE,
    "trainable": ANY_VALUE,
    "unroll": ANY_VALUE,
    "unit_forget_bias": ANY_VALUE,  # affects only the initial weights
    "dropout": ANY_VALUE,  # switched off, with a note
    "recurrent_dropout": ANY_VALUE,
    # These change no number: they concern speed, or dropout, which is off.
    "implementation": IDLE,
    "use_cudnn": IDLE,
    "seed": IDLE,
    "noise_shape": IDLE,
    # Implemented at Keras's default alone.
    "alpha": _only(1.0),
    "renorm_momentum": _only(0.99, skipped_in_files=True),
    # Some versions of Keras save these even when they are off, and others do not know them.
    "time_major": OFF,
    "zero_output_for_mask": OFF,
    "activity_regularizer": OFF,
    "quantization_config": OFF,
    "renorm": OFF,
    "renorm_clipping": OFF,
    "synchronized": OFF,
    "rms_scaling": OFF,
    "lora_rank": OFF,
    "lora_alpha": OFF,
}
