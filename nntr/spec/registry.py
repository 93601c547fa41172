"""Every section type by its INI name, and which types, keys and values nntrainer lacks."""

from nntr.spec import basic, featurewise, losses, merging, model, opaque, recurrent, spatial
from nntr.spec.base import LayerSpec
from nntr.spec.model import OptimizerSpec

LAYER_SPECS: dict[str, type[LayerSpec]] = {
    kind.type: kind
    for module in (basic, merging, featurewise, spatial, recurrent, losses, opaque)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, LayerSpec) and kind.type
} | {"grucell": recurrent.GRUCellSpec}
OPTIMIZER_SPECS: dict[str, type[OptimizerSpec]] = {
    kind.type: kind for kind in (model.SGDSpec, model.AdamSpec, model.RMSpropSpec)
}

EXTENSION_VALUES = {
    "masking", "repeat_vector", "gru_block_cell", "sru", "sru_cell", "mae", "binary_crossentropy",
    "categorical_crossentropy", "sparse_categorical_crossentropy", "rmsprop", "hard_sigmoid",
    "hard_sigmoid_keras2", "opaque", "relu6", "hard_swish", "softsign", "average", "fill_padding",
    "prelu", "rescaling", "normalization", "zero_padding", "cropping",
}  # fmt: skip
EXTENSION_KEYS = {
    "separate_labels", "negative_slope", "mask_zero", "mask_from", "zero_output_for_mask",
    "merge_mode", "last_output", "go_backwards", "return_state", "stateful", "stored_mask",
    "statistics", "loss_weight", "mean_over_steps", "kernel_l1", "kernel_l2", "recurrent_l1",
    "recurrent_l2", "bias_l1", "bias_l2", "nesterov", "amsgrad", "staircase", "inverse_time_decay",
    "decoupled_weight_decay", "mean_over_padding", "clipnorm", "global_clipnorm", "clipvalue",
    "variance_corrections", "broadcast", "groups", "max_value", "scale", "center", "trace",
}  # fmt: skip
# Keys that nntrainer has, but not on these types.
EXTENSION_KEYS_OF = {
    "sgd": {"momentum"},
    "rnn": {"bidirectional"},
    "gru": {"bidirectional"},
    "rnncell": {"timestep", "max_timestep"},
    "grucell": {"timestep", "max_timestep"},
    "lstmcell": {"timestep", "max_timestep"},
}
