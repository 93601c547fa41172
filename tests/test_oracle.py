"""The recorder against Keras's own training loop, and masks against unpadded input."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import nntr
from nntr.errors import Diverged
from recorder import oracles, record
from recorder.cases import CASES
from recorder.cases.base import case_keywords
from recorder.framework import keras, tf
from tests.support import keras_model, revealing
from tools.random_models import random_model

layers = keras.layers
KERAS_LOSSES = {
    "cross_softmax": keras.losses.CategoricalCrossentropy(from_logits=True),
    "cross_sigmoid": keras.losses.BinaryCrossentropy(from_logits=True),
}
# Keras 3 gives a recurrent layer no mask when it has an initial state; we follow the intent.
# The other case has the masked loss of Keras 2.3 to 2.10.
DIFFERENT_ON_PURPOSE = {"revealing/masked_initial_state", "revealing/masked_mean_over_padding"}


@pytest.fixture
def working_masks(monkeypatch):
    """Undo Keras 3.16.0's loss of masks, so that its own loop can be the reference."""
    always = property(lambda layer: True, lambda layer, value: None)
    for kind in (layers.RNN, layers.Bidirectional, layers.TimeDistributed):
        monkeypatch.setattr(kind, "supports_masking", always, raising=False)


def assert_trains_like_keras(model, folder, iterations=3):
    """`model` is compiled. Losses and final weights must be those of `train_on_batch`."""
    made = record(model, folder / "ours", iteration=iterations)
    losses = keras.tree.flatten(model.loss) * len(made.y)
    labels = [y.argmax(-1) if "sparse" in str(loss) else y for y, loss in zip(made.y, losses)]
    xs, ys = (arrays if len(arrays) > 1 else arrays[0] for arrays in (made.x, labels))
    for expected in made.losses:
        model.reset_metrics()
        assert model.train_on_batch(xs, ys, return_dict=True)["loss"] == pytest.approx(
            expected, rel=2e-5
        )
    ours, theirs = (
        nntr.load(made.info),
        nntr.load(record(model, folder / "theirs", iteration=1).info),
    )
    for key, weight in ours.weights_before(iterations).items():
        if "state_" not in key:  # a recording starts from zero state
            np.testing.assert_allclose(
                weight, theirs.initial[key], rtol=1e-4, atol=2e-6, err_msg=key
            )


@pytest.mark.filterwarnings("ignore:.*from_logits=True")
@pytest.mark.parametrize(
    "name", [n for n in CASES if "revealing" in n and n not in DIFFERENT_ON_PURPOSE]
)
def test_case_trains_like_train_on_batch(name, working_masks, tmp_path):
    keywords = case_keywords(name)
    model = keras_model(keywords)
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(random.uniform(-0.5, 0.5, weight.shape))
    loss = keywords["loss_fn_str"]
    loss = loss if isinstance(loss, list) else [KERAS_LOSSES.get(loss, loss)] * len(model.outputs)
    eager = not isinstance(keywords["optimizer"], oracles.TorchAdam)
    model.compile(
        keywords["optimizer"],
        loss,
        keywords.get("loss_weights"),
        run_eagerly=eager,
        jit_compile=False,
    )
    assert_trains_like_keras(model, tmp_path)


@pytest.mark.parametrize(
    "optimizer",
    ["adam", "rmsprop", keras.optimizers.SGD(0.1, 0.9, clipnorm=0.01)],
    ids=["adam", "rmsprop", "sgd"],
)
def test_repeated_tokens_are_summed_before_the_optimizer_and_that_is_said(optimizer, tmp_path):
    # Any regularizer makes Keras sum them too; without one, it squares each occurrence alone.
    table = layers.Embedding(4, 3, embeddings_regularizer=keras.regularizers.L2(1e-9))
    model = keras.Sequential([keras.Input((6,), dtype="int32"), table, layers.GRU(5)])
    model.compile(optimizer, "mse")
    assert_trains_like_keras(model, tmp_path)
    plain = [keras.Input((6,), dtype="int32"), layers.Embedding(4, 3), layers.GRU(5)]
    changes = record(plain, tmp_path / "plain", optimizer=model.optimizer).changes
    assert any("repeated token" in change for change in changes)


@pytest.mark.parametrize("loss", ["binary_crossentropy", "categorical_crossentropy"])
@pytest.mark.parametrize("final", ["sigmoid", "softmax"])
def test_cross_entropy_reaches_behind_either_activation_as_keras_does(loss, final, tmp_path):
    model = keras.Sequential([keras.Input((4, 3)), layers.GRU(5), layers.Dense(6, final)])
    model.compile("sgd", loss)
    assert_trains_like_keras(model, tmp_path)


def test_merged_masks_and_nested_models_train_like_train_on_batch(working_masks, tmp_path):
    one, other = keras.Input((6, 3)), keras.Input((6,), dtype="int32")
    inner = keras.Sequential(
        [keras.Input((6, 3)), layers.Masking(), layers.Dense(4), layers.Dropout(0)]
    )
    both = [inner(one), layers.Embedding(3, 4, mask_zero=True)(other)]
    y = layers.LSTM(5, return_sequences=True)(layers.Concatenate()([layers.Add()(both), both[1]]))
    model = keras.Model([one, other], layers.TimeDistributed(layers.Dense(2))(y))
    model.compile("sgd", "mae")
    assert_trains_like_keras(model, tmp_path)


MASKED_BLOCKS = {
    "prelu": lambda h: layers.PReLU("glorot_uniform", shared_axes=1)(h),
    "rescaling": lambda h: layers.Rescaling(2, np.arange(4) / 8)(h),
    "normalization": lambda h: layers.Normalization(mean=0.2, variance=0.5)(h),
    "ceiling": lambda h: layers.ReLU(0.2)(h),
    "depthwise": lambda h: layers.DepthwiseConv1D(2)(h),
    "separable": lambda h: layers.SeparableConv1D(3, 2)(h),
    "padding": lambda h: layers.ZeroPadding1D((0, 1))(h),
    "cropping": lambda h: layers.Cropping1D((0, 1))(h),
    "subtract": lambda h: layers.Subtract()([h, layers.Dense(1)(h)]),
    "average": lambda h: layers.Average()([h, layers.Dense(4)(h)]),
    "multiply": lambda h: layers.Multiply()([h, layers.Dense(4)(h)]),
    "multiply by a vector": lambda h: layers.Multiply()([layers.GRU(4)(h), h]),
    "operators": lambda h: h * h - layers.Dense(4)(h),
}


@pytest.mark.parametrize("block", MASKED_BLOCKS)
def test_a_mask_passes_or_ends_as_in_keras(block, tmp_path):
    keras.utils.set_random_seed(0)
    x = keras.Input((6, 3))
    h = layers.Dense(4, bias_initializer="ones")(layers.Masking()(x))
    model = keras.Model(x, layers.GRU(2)(MASKED_BLOCKS[block](h)))
    model.compile("sgd", "mse", run_eagerly=True)
    assert_trains_like_keras(model, tmp_path, iterations=2)
    nntr.assert_parity(tmp_path / "ours.info")


@pytest.mark.parametrize("shape", [(4, 7), (4, 5, 7)], ids=["1-D", "2-D"])
def test_channels_first_layers_train_like_train_on_batch(shape, tmp_path):
    def spatial(kind, *arguments, **options):
        made = getattr(layers, f"{kind}{len(shape) - 1}D")
        return made(*arguments, **options, data_format="channels_first")

    stack = [
        spatial("ZeroPadding", (1, 2)),
        spatial("DepthwiseConv", 2, depth_multiplier=2),
        layers.PReLU("glorot_uniform", shared_axes=2),
        spatial("SeparableConv", 6, 3, 2, "same", bias_initializer="glorot_uniform"),
        spatial("Conv", 3, 2, groups=3),
    ]
    model = keras.Sequential([keras.Input(shape), *stack])
    model.compile("sgd", "mse", run_eagerly=True)
    assert_trains_like_keras(model, tmp_path, iterations=2)
    nntr.assert_parity(tmp_path / "ours.info")


STACKS = {
    "rnn": lambda: [layers.SimpleRNN(4, return_sequences=True), layers.SimpleRNN(5)],
    "gru": lambda: [layers.GRU(4, return_sequences=True), layers.GRU(5, go_backwards=True)],
    "lstm": lambda: [
        layers.LSTM(4, return_sequences=True),
        layers.TimeDistributed(layers.Dense(3)),
        layers.LSTM(5),
    ],
    "bidirectional": lambda: [
        layers.Bidirectional(layers.GRU(4, return_sequences=True, unroll=True)),
        layers.Bidirectional(layers.LSTM(5)),
    ],
    "masked loss": lambda: [
        layers.GRU(4, return_sequences=True),
        layers.LSTM(5, return_sequences=True),
    ],
}


@pytest.mark.parametrize("stack", STACKS)
def test_padded_and_unpadded_input_agree(stack, tmp_path):
    random = np.random.default_rng(0)
    real = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 1, 0, 1]], bool)
    x, labels = random.uniform(0.1, 1, (3, 3, 2)), random.uniform(-1, 1, (3, 3, 5))
    padded, padded_labels = np.zeros((3, 5, 2)), np.full((3, 5, 5), 9.0)
    padded[real], padded_labels[real] = x.reshape(9, 2), labels.reshape(9, 5)
    if stack != "masked loss":
        labels = padded_labels = random.uniform(-1, 1, (3, 10 if stack == "bidirectional" else 5))
    runs = []
    for n, (inputs, y) in enumerate([(x, labels), (padded, padded_labels)]):
        model = [keras.Input(inputs.shape[1:]), layers.Masking(), *STACKS[stack]()]
        runs.append(
            record(
                model,
                tmp_path / str(n),
                x=inputs,
                y=y,
                optimizer=keras.optimizers.SGD(0.5),
                iteration=3,
            )
        )
        nntr.assert_parity(runs[-1].info)
    np.testing.assert_allclose(runs[0].losses, runs[1].losses, rtol=1e-5)
    for plain, masked in zip(*(nntr.load(run.info).weights_before(3).values() for run in runs)):
        np.testing.assert_allclose(plain, masked, atol=1e-6)


def test_gru_block_cell_golden_holds_the_eight_outputs_of_tensorflows_ops():

    golden = nntr.load(revealing("gru_block_cell"))
    node, frame = golden.graph.node("cell_2"), golden.frame(0)
    given = {name: golden.initial[key] for name, key in node.weights.items()}
    given |= dict(zip(("x", "h_prev"), (frame[key][:, 0, 0] for key in node.inputs)))
    forward = tf.raw_ops.GRUBlockCell(**given)
    d_h = sum(frame[dx][:, 0, 0] for dx in node.consumers[3])
    backward = tf.raw_ops.GRUBlockCellGrad(**given, r=forward.r, u=forward.u, c=forward.c, d_h=d_h)
    for key, tensor in zip(node.outputs + node.derivatives, (*forward, *backward), strict=True):
        np.testing.assert_allclose(frame[key][:, 0, 0], tensor, rtol=1e-5, atol=1e-7)


@settings(max_examples=25)
@given(st.integers(0, 1 << 32))
def test_random_models_record_and_verify(tmp_path_factory, seed):
    path = tmp_path_factory.mktemp("random") / "model"
    try:
        made = record(file_name=path, **random_model(Random(seed)))
    except Diverged:  # in Keras itself
        reject()
    assert nntr.verify(made.info).status != "mismatch"
