"""NumPy layers with hand-written backward passes, by INI type."""

from nntr.layers import (
    basic,
    featurewise,
    losses,
    merging,
    normalization,
    opaque,
    recurrent,
    spatial,
    sru,
)
from nntr.layers.base import AnyLayer, Layer

__all__ = ["LAYERS", "Layer"]

LAYERS: dict[str, type[AnyLayer]] = {
    **dict.fromkeys(("input", "dropout", "flatten", "reshape"), basic.Reshape),
    "permute": basic.Permute,
    "repeat_vector": basic.RepeatVector,
    "fully_connected": basic.FullyConnected,
    "embedding": basic.Embedding,
    "masking": basic.Masking,
    "activation": basic.ActivationLayer,
    "fill_padding": basic.FillPadding,
    "addition": merging.Addition,
    "average": merging.Average,
    "subtract": merging.Subtract,
    "multiply": merging.Multiply,
    "concat": merging.Concat,
    "prelu": featurewise.PReLU,
    "rescaling": featurewise.Rescaling,
    "normalization": featurewise.FixedNormalization,
    "batch_normalization": normalization.BatchNormalization,
    "layer_normalization": normalization.LayerNormalization,
    **dict.fromkeys(("conv1d", "conv2d"), spatial.Convolution),
    "pooling2d": spatial.Pooling,
    "zero_padding": spatial.ZeroPadding,
    "cropping": spatial.Cropping,
    **dict.fromkeys(("rnn", "gru", "lstm"), recurrent.Sequence),
    **dict.fromkeys(("rnncell", "grucell", "lstmcell", "zoneout_lstmcell"), recurrent.SingleStep),
    "gru_block_cell": recurrent.GRUBlockCell,
    **dict.fromkeys(("sru", "sru_cell"), sru.SRU),
    "opaque": opaque.Opaque,
    "mse": losses.MSE,
    "mae": losses.MAE,
    "constant_derivative": losses.ConstantDerivative,
    "cross_sigmoid": losses.CrossSigmoid,
    "cross_softmax": losses.CrossSoftmax,
    "binary_crossentropy": losses.BinaryCrossentropy,
    "categorical_crossentropy": losses.CategoricalCrossentropy,
    "sparse_categorical_crossentropy": losses.SparseCategoricalCrossentropy,
}
