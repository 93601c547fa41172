"""Every way in which the Keras that saved a file differs from what we record, in one table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nntr.errors import require
from recorder.files.saved import Version

Config = dict[str, Any]
ANY = ()
DIALECT = "dialect"  # the class of the rows that set a field of `Dialect`
_GATED = ("GRU", "LSTM", "GRUCell", "LSTMCell")
_NORMALIZATION = ("BatchNormalization",)
OLD_HARD_SIGMOID = "hard_sigmoid of Keras 2"  # no function of the user's can have this name
# Before these versions, a file with such an activation means a function of the user's.
ACTIVATIONS_SINCE: dict[str, tuple[int, ...]] = {
    "swish": (2, 3), "silu": (2, 4), "gelu": (2, 4), "leaky_relu": (2, 4), "mish": (2, 13),
    "exponential": (2, 2, 3),
    **dict.fromkeys(("relu6", "hard_silu", "hard_swish", "log_softmax"), (3, 0)),
    **dict.fromkeys(("celu", "glu", "hard_shrink", "hard_tanh", "log_sigmoid"), (3, 7)),
    **dict.fromkeys(("soft_shrink", "tanh_shrink", "squareplus", "sparse_plus"), (3, 7)),
    **dict.fromkeys(("sparsemax", "sparse_sigmoid"), (3, 7)),
}  # fmt: skip
# Classes of Keras 2, and those of Keras 3 that compute the same once the options are edited.
SUCCESSORS = {"CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU", "ThresholdedReLU": "ReLU"}
_DEPTHWISE = ("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D")
_TRANSPOSED = ("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
_EARLY_OPTIMIZERS = ("SGD", "Adam", "RMSprop")  # AdamW came after the options that changed


class Difference(NamedTuple):
    before: tuple[int, ...]  # the first version that does not differ
    classes: tuple[str, ...]
    edit: Callable[[Config], Config]  # from the saved options to Keras 3's
    meaning: str = ""  # told to the user if the edit changes anything
    standalone_only: bool = False  # tf.keras of the same number did not differ
    tensorflow_only: bool = False
    since: tuple[int, ...] = ()  # the first version that differs
    training_only: bool = False

    def applies_to(self, version: Version) -> bool:
        # From 2.4 on, the standalone package was tf.keras.
        in_tensorflow = version.in_tensorflow or version.number >= (2, 4)
        excluded = self.standalone_only if in_tensorflow else self.tensorflow_only
        return self.since <= version.number < self.before and not excluded


def _with(**settings: Any) -> Callable[[Config], Config]:
    return lambda options: options | settings


def _without(*names: str) -> Callable[[Config], Config]:
    return lambda options: {key: value for key, value in options.items() if key not in names}


def _renamed(old: str, new: str) -> Callable[[Config], Config]:
    return lambda options: {new if key == old else key: value for key, value in options.items()}


def _without_default(name: str, default: Any) -> Callable[[Config], Config]:
    """Any other value stays, and is refused because Keras 3 lacks the option."""
    return lambda options: _without(name)(options) if options.get(name) == default else options


def _refused(cause: str, when: Callable[[Config], Any]) -> Callable[[Config], Config]:
    def edit(options: Config) -> Config:
        require(not when(options), cause)
        return options

    return edit


def _old_hard_sigmoid(options: Config) -> Config:
    old = [key for key, value in options.items() if "activation" in key and value == "hard_sigmoid"]
    return options | dict.fromkeys(old, OLD_HARD_SIGMOID)


def _one_axis(options: Config) -> Config:
    axis = options.get("axis")
    return options | {"axis": axis[0]} if isinstance(axis, list) and len(axis) == 1 else options


def _epsilon_outside(options: Config) -> Config:
    """Only the optimizers of before 2.11, kept later as `legacy`, have `decay`.

    With momentum, they ran a fused kernel that has epsilon inside.
    """
    old = "decay" in options and not options.get("momentum")
    return options | {"epsilon_outside": True} if old else options


def _frozen_penalty(options: Config) -> Config:
    frozen = options.get("trainable") is False
    return options | {key: None for key in options if frozen and key.endswith("_regularizer")}


def _debiased(options: Config) -> Config:
    """The kernel of these versions was fused for channels-last images only, on a CPU."""
    return options if options.get("trainable") is False else options | {"fused_axes": [3]}


def _time_decay(options: Config) -> Config:
    if not options.get("decay"):
        return options
    config = {
        "initial_learning_rate": options["learning_rate"],
        "decay_steps": 1,
        "decay_rate": options["decay"],
    }
    return options | {"learning_rate": {"class_name": "InverseTimeDecay", "config": config}}


DIFFERENCES = (
    Difference((3, 0), ANY, _old_hard_sigmoid, "hard_sigmoid is 0.2x + 0.5, as in Keras 2."),
    Difference(
        (3, 0),
        ("GRU", "GRUCell"),
        lambda options: {"reset_after": False} | options,
        "A GRU that was saved without reset_after resets before the product.",
    ),
    Difference(
        (3, 0),
        ANY,
        _frozen_penalty,
        "The loss leaves out the constant that a frozen layer's regularizer added in Keras 2.",
        training_only=True,
    ),
    Difference((3, 0), ANY, _renamed("batch_input_shape", "batch_shape")),
    Difference(
        (3, 0), (*_GATED, "SimpleRNN"), _without("implementation", "input_dim", "input_length")
    ),
    Difference((3, 3), ("Embedding",), _without("input_length")),
    Difference((3, 0), ("LeakyReLU",), _renamed("alpha", "negative_slope")),
    Difference((3, 0), _NORMALIZATION, _one_axis),
    Difference(
        (3, 0), _NORMALIZATION, _with(fused_axes=[1, 3]), tensorflow_only=True, training_only=True
    ),
    Difference(
        (2, 3),
        _NORMALIZATION,
        _debiased,
        "Batch normalization's moving statistics continue from the saved ones. Keras 2.1.3 to "
        "2.2.5 derived them from a hidden average, which the file does not hold.",
        standalone_only=True,
        since=(2, 1, 3),
        training_only=True,
    ),
    Difference(
        (2, 4),
        _NORMALIZATION,
        _with(sample_variance=True),
        standalone_only=True,
        since=(2, 1, 4),
        training_only=True,
    ),
    Difference((3, 0), ("Conv1D", "Conv2D", "Conv3D", *_DEPTHWISE, *_TRANSPOSED), _without("rank")),
    # These classes saved options that they inherit and never read.
    Difference((3, 0), _DEPTHWISE, _without("kernel_regularizer", "kernel_constraint")),
    Difference((4, 0), (*_DEPTHWISE, *_TRANSPOSED), _without_default("groups", 1)),
    Difference(
        (3, 0), ("CuDNNLSTM", "CuDNNGRU"), _with(activation="tanh", recurrent_activation="sigmoid")
    ),
    Difference((3, 0), ("CuDNNGRU",), _with(reset_after=True)),
    Difference((3, 0), ("ThresholdedReLU",), _renamed("theta", "threshold")),
    Difference((3, 0), ("Attention", "AdditiveAttention"), _without_default("causal", False)),
    # The shapes are computed anew, and either way of masking gives the same softmax.
    Difference(
        (3, 0),
        ("MultiHeadAttention",),
        _without("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    ),
    # Without dropout, Keras 3 too gives the values' mean for a query that may attend to nothing.
    Difference((3, 0), ("MultiHeadAttention",), _with(dropout=0.0)),
    Difference((3, 0), ("Softmax",), _without("robust_masking")),
    Difference(
        (2, 4),
        ("UpSampling2D",),
        _refused(
            "interpolation=bilinear, whose grid may be TensorFlow 1's",
            lambda options: options.get("interpolation", "nearest") != "nearest",
        ),
    ),
    Difference(
        (2, 2, 3),
        ("StackedRNNCells",),
        _refused("StackedRNNCells, whose states this version reversed", lambda options: True),
        standalone_only=True,
    ),
    Difference((3, 0), _EARLY_OPTIMIZERS, _renamed("lr", "learning_rate")),
    Difference(
        (3, 0), (*_EARLY_OPTIMIZERS, "AdamW"), _without("jit_compile", "is_legacy_optimizer")
    ),
    Difference(
        (3, 0),
        ("RMSprop",),
        _epsilon_outside,
        "RMSprop adds epsilon outside the root, as before Keras 2.11.",
    ),
    Difference(
        (3, 0),
        _EARLY_OPTIMIZERS,
        _time_decay,
        "The optimizer's `decay` divides the rate by 1 + decay·step.",
    ),
    Difference((3, 0), _EARLY_OPTIMIZERS, _without("decay")),
    Difference(
        (2, 4),
        _EARLY_OPTIMIZERS,
        _renamed("clipnorm", "global_clipnorm"),
        "clipnorm takes one norm over all gradients, as before Keras 2.4.",
        standalone_only=True,
    ),
    Difference((2, 11), (DIALECT,), _with(mean_over_padding=True)),
    Difference((2, 3), (DIALECT,), _without("mean_over_padding"), standalone_only=True),
    Difference((2, 4), (DIALECT,), _with(clips_probabilities=True)),
    Difference((3, 0), (DIALECT,), _with(intersects_masks=True, dropout_hides_logits=True)),
    Difference(
        (2, 4),
        (DIALECT,),
        _with(frozen_statistics="batch"),
        standalone_only=True,
        training_only=True,
    ),
    Difference(
        (2, 1, 3),
        (DIALECT,),
        _with(frozen_statistics="updated"),
        standalone_only=True,
        training_only=True,
    ),
    # TensorFlow 1 took the batch's statistics and 2 the moving ones; both call themselves 2.2.4-tf.
    Difference(
        (2, 3),
        (DIALECT,),
        _with(frozen_statistics="unknown"),
        tensorflow_only=True,
        training_only=True,
    ),
    Difference((3, 4), (DIALECT,), _with(merges_drop_masks=True), since=(3, 0)),
    Difference((3, 11), (DIALECT,), _with(given_masks_stay_local=True), since=(3, 0)),
    Difference((3, 16, 1), (DIALECT,), _with(loops_drop_masks=True), since=(3, 16)),
    Difference((4, 0), (DIALECT,), _with(states_hide_masks=True), since=(3, 0)),
)


def modernize(
    kind: str, options: Config, version: Version, notes: list[str], train: bool = True
) -> Config:
    """The options that mean in Keras 3 what these meant in `version`."""
    for row in DIFFERENCES:
        if row.training_only and not train:
            continue
        if row.applies_to(version) and kind in (row.classes or (kind,)):
            before, options = options, row.edit(options)
            if row.meaning and options != before and row.meaning not in notes:
                notes.append(row.meaning)
    return options
