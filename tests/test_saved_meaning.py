"""A saved model's golden means what the file does, or the file is refused by its cause."""

import json
import zipfile

import h5py
import numpy as np
import pytest

import nntr
from recorder import oracles, record
from recorder.files.loading import record_keywords
from recorder.files.saved import open_saved
from recorder.framework import keras
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
layers = keras.layers
SAMPLES = ROOT / "tests/data/saved-models"
INDEX = {case["model"]: case for case in json.loads((SAMPLES / "index.json").read_text())["cases"]}
REFUSED = {
    "constant_added_keras3.keras": "add: a call on a constant",
    "constant_state_keras2.h5": "gru: a call on a constant",
    "added_loss_keras2.h5": "add_loss: a loss from model.add_loss",
    "own_mse_keras3.keras": r"the loss \(__main__.mse\).*--loss",
}
TOKENS = np.array([[0, 0, 3, 1, 2], [4, 0, 2, 2, 1], [1, 3, 4, 0, 0]])


@pytest.fixture
def old():
    return pytest.importorskip("tf_keras")


def recorded(path, folder, **overrides):
    keywords = record_keywords(open_saved(path, None), None, None, False)
    return record(file_name=folder / "golden", iteration=3, **keywords | overrides)


def saved(model, folder, suffix=".keras"):
    model.save(str(path := folder / f"model{suffix}"))
    return path


def rewritten(path, edit=lambda description: None, version=None):
    """The .keras file after `edit(description)`, as if `version` had saved it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edit(description := json.loads(members["config.json"]))
    members["config.json"] = json.dumps(description)
    if version:
        members["metadata.json"] = json.dumps({"keras_version": version})
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def relabelled(path, **attributes):
    with h5py.File(path, "r+") as file:
        file.attrs.update(attributes)
    return path


def spec(recording, name):
    return nntr.load(recording.info).graph.node(name).spec


def assert_same_losses(recording, model):
    for ours in recording.losses:
        model.reset_metrics()
        theirs = model.train_on_batch(recording.x[0], recording.y[0])
        assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("name", sorted(INDEX.keys() - REFUSED.keys()))
def test_a_sample_gives_the_output_and_losses_of_keras(name, tmp_path):
    case = INDEX[name]
    made = recorded(SAMPLES / name, tmp_path, data=dict(np.load(SAMPLES / case["data"])))
    output = nntr.load(made.info)["0/head/output"]
    np.testing.assert_allclose(output[:, 0, 0], case["output"], rtol=0, atol=1e-5)
    if case["losses"]:
        assert made.losses == pytest.approx(case["losses"], rel=1e-5)
    nntr.assert_parity(made.info)


@pytest.mark.parametrize("name", REFUSED)
def test_a_sample_is_refused_by_its_cause(name, tmp_path):
    with pytest.raises(nntr.InputError, match=REFUSED[name]):
        recorded(SAMPLES / name, tmp_path)


def test_a_fine_tuned_model_trains_as_after_its_reload_and_says_so(old, tmp_path):
    path = SAMPLES / "fine_tuned_keras2.h5"
    made = recorded(path, tmp_path)
    assert_same_losses(made, old.models.load_model(str(path)))
    assert any("is frozen, but not its layers gru." in change for change in made.changes)


def past_convolution(mask_of, positional=False):
    tokens = keras.Input((5,), dtype="int32")
    table = layers.Embedding(5, 4, mask_zero=True, name="table")
    h, mask = layers.Conv1D(4, 3, padding="same")(table(tokens)), mask_of(table, tokens)
    pool, lstm = layers.GlobalAveragePooling1D(), layers.LSTM(3)
    model = keras.Model(tokens, pool(h, mask) if positional else lstm(h, mask=mask))
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("positional", [False, True])
def test_a_live_model_obeys_the_embeddings_mask_past_a_convolution(positional, tmp_path):
    model = past_convolution(lambda table, tokens: table.compute_mask(tokens), positional)
    made = record(model, tmp_path / "golden", x=TOKENS, iteration=3)
    assert_same_losses(made, model)
    nntr.assert_parity(made.info)


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    "mask_of",
    [
        lambda table, tokens: keras.ops.not_equal(tokens, 1),
        lambda table, tokens: keras.ops.equal(tokens, 0),
        lambda table, tokens: keras.ops.flip(table.compute_mask(tokens), 1),
        lambda table, tokens: keras.ops.array(TOKENS > 1),
    ],
    ids=["another token", "inverted", "reversed", "constant"],
)
def test_any_other_mask_is_refused(mask_of, from_file, tmp_path):
    model = past_convolution(mask_of)
    with pytest.raises(nntr.InputError, match=r"not implemented: .*(mask|the operation)"):
        if from_file:
            recorded(saved(model, tmp_path), tmp_path)
        else:
            record(model, tmp_path / "golden")


def test_a_nested_model_may_not_be_given_another_mask_than_its_inputs(tmp_path):
    tokens, table = keras.Input((5,), dtype="int32"), layers.Embedding(5, 4, mask_zero=True)
    inner = keras.Sequential([keras.Input((5, 4)), layers.GRU(3)], name="inner")
    y = inner(layers.Conv1D(4, 1)(table(tokens)), mask=table.compute_mask(tokens))
    with pytest.raises(nntr.InputError, match="inner: the argument mask of a nested model"):
        recorded(saved(keras.Model(tokens, y), tmp_path), tmp_path)


def small(k, **options):
    source = k.Input((5, 3), name="source")
    model = k.Model(source, k.layers.Dense(2, name="head", **options)(k.layers.GRU(4)(source)))
    model.compile("sgd", k.losses.MeanSquaredError())
    return model


def head(description):
    return description["config"]["layers"][-1]


PLACES = {
    "top level": lambda d: d,
    "model": lambda d: d["config"],
    "input": lambda d: d["config"]["layers"][0]["config"],
    "entry": head,
    "layer": lambda d: head(d)["config"],
    "build": lambda d: head(d)["build_config"],
    "node": lambda d: head(d)["inbound_nodes"][0],
    "call": lambda d: head(d)["inbound_nodes"][0]["kwargs"],
    "regularizer": lambda d: head(d)["config"]["kernel_regularizer"]["config"],
    "dtype": lambda d: head(d)["config"]["dtype"]["config"],
    "compile": lambda d: d["compile_config"],
    "optimizer": lambda d: d["compile_config"]["optimizer"]["config"],
    "loss": lambda d: d["compile_config"]["loss"]["config"],
}


@pytest.mark.parametrize("place", PLACES)
def test_an_unknown_key_is_refused_by_name_even_when_it_is_false(place, tmp_path):
    path = saved(small(keras, kernel_regularizer="l2"), tmp_path)
    rewritten(path, lambda description: PLACES[place](description).update(novelty=False))
    with pytest.raises(nntr.InputError, match="novelty"):
        recorded(path, tmp_path)


@pytest.mark.parametrize("module", [None, "my_project", "keras_addons.layers"])
@pytest.mark.parametrize("kind", ["Dense", "L2", "MeanSquaredError", "SGD", "ExponentialDecay"])
def test_a_users_class_with_the_name_of_a_stock_one_is_refused(kind, module, tmp_path):
    def disown(value):
        if isinstance(value, dict) and value.get("class_name") == kind:
            value["module"] = module
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict | list):
                disown(item)

    model = small(keras, kernel_regularizer="l2")
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    model.compile(keras.optimizers.SGD(rate), model.loss)
    with pytest.raises(nntr.InputError, match=f"{module or '__main__'}.{kind}"):
        recorded(rewritten(saved(model, tmp_path), disown), tmp_path)


def named(name):
    def function(first, second=1.0):
        return 2 * first * second

    function.__name__ = name
    return function


@pytest.mark.parametrize(
    ("name", "suffix"), [("mse", ".keras"), ("Mae", ".h5"), ("cross_softmax", ".h5")]
)
def test_a_users_loss_function_in_keras_2_is_refused(name, suffix, old, tmp_path):
    model = small(old)
    model.compile("sgd", named(name))
    with pytest.raises(nntr.InputError, match=rf"the loss \(.*{name}\)"):
        recorded(saved(model, tmp_path, suffix), tmp_path)


@pytest.mark.parametrize(
    ("name", "version"), [("tanh_gelu", "2.15.0"), ("gelu", "2.2.4"), ("mish", "2.12.0")]
)
def test_an_activation_that_the_saving_keras_lacked_is_the_users(name, version, old, tmp_path):
    path = saved(small(old), tmp_path, ".h5")
    with h5py.File(path, "r+") as file:  # these versions save a function's name alone
        file.attrs["model_config"] = file.attrs["model_config"].replace('"linear"', f'"{name}"')
    with pytest.raises(nntr.InputError, match=f"head: activation={name}"):
        recorded(relabelled(path, keras_version=version), tmp_path)


def test_a_branch_that_computes_only_a_metric_is_harmless(old, tmp_path):
    model = small(old)
    model.add_metric(model.output * 2, name="doubled")
    model.compile("sgd", "mse")
    made = recorded(saved(model, tmp_path, ".h5"), tmp_path)
    assert made.losses[0] == pytest.approx(model.test_on_batch(made.x, made.y)[0], rel=1e-5)


def test_an_array_that_no_layer_takes_is_refused(tmp_path):
    path = saved(small(keras), tmp_path, ".h5")
    with h5py.File(path, "r+") as file:
        file["model_weights/top_level_model_weights/temperature"] = np.ones(1, "f4")
    with pytest.raises(nntr.InputError, match="temperature"):
        recorded(path, tmp_path)


def test_a_quantized_file_is_refused_as_quantized(tmp_path):
    model = small(keras)
    model.quantize("int8")
    with pytest.raises(nntr.InputError, match=r"head: weights that are quantized to int8$"):
        recorded(saved(model, tmp_path), tmp_path)


def test_each_call_of_a_nested_model_keeps_its_place(tmp_path):
    """Keras 3 numbers the calls in one way among the outputs, and in another among the layers."""
    inner_source, source = keras.Input((3,)), keras.Input((3,))
    inner = keras.Model(inner_source, layers.Dense(3, "tanh")(inner_source))
    once = inner(source)
    model = keras.Model(source, [once, layers.Dense(2)(inner(once))])
    model.compile("sgd", ["mse", "mse"])
    made = recorded(saved(model, tmp_path), tmp_path)
    assert made.losses[0] == pytest.approx(model.test_on_batch(made.x, made.y)[0], rel=1e-5)


def test_an_order_of_weights_that_their_names_contradict_is_refused(old, tmp_path):
    """Keras 2 does not save a Sequential's own flag, though the order depends on it."""
    dense = [old.layers.Dense(3, name=name) for name in ("first", "second")]
    frozen = old.Sequential([old.Input((3,)), dense[0]])
    frozen.trainable, dense[0].trainable = False, True
    model = old.Sequential([old.Input((3,)), old.Sequential([old.Input((3,)), frozen, dense[1]])])
    with pytest.raises(nntr.InputError, match="the order of its weights is unclear"):
        recorded(saved(model, tmp_path, ".h5"), tmp_path)


@pytest.mark.parametrize(
    ("version", "after_merge", "after_loop", "after_given"),
    [
        ("3.3.3", False, True, False),
        ("3.4.0", True, True, False),
        ("3.11.0", True, True, True),
        ("3.16.0", True, False, False),
    ],
)
def test_a_mask_goes_as_far_as_in_the_keras_3_that_saved_the_file(
    version, after_merge, after_loop, after_given, tmp_path
):
    tokens, table = keras.Input((5,), dtype="int32"), layers.Embedding(5, 4, mask_zero=True)
    h = table(tokens)
    unmasked = layers.Conv1D(4, 1)(h)
    sequences = {
        "merge": layers.Add()([h, layers.Dense(4)(h)]),
        "loop": layers.GRU(4, return_sequences=True)(h),
        "given": layers.GRU(4, return_sequences=True)(unmasked, mask=table.compute_mask(tokens)),
    }
    ends = [layers.GlobalAveragePooling1D(name=name)(y) for name, y in sequences.items()]
    path = rewritten(saved(keras.Model(tokens, ends), tmp_path), version=version)
    made = recorded(path, tmp_path)
    reached = [bool(spec(made, name).mask_from) for name in sequences]
    assert reached == [after_merge, after_loop, after_given]


def normalizing(k, shape, **options):
    norm = k.layers.BatchNormalization(momentum=0.5, name="norm", **options)
    model = k.Sequential([k.Input(shape, batch_size=2), norm, k.layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("shape", "axis"), [((3,), -1), ((4, 3), -1), ((2, 4, 3), -1), ((2, 4, 3), 1), ((2, 4, 3), 2)]
)
def test_the_moving_variance_moves_as_in_tf_keras(shape, axis, old, tmp_path):
    model = normalizing(old, shape, axis=axis)
    made = recorded(saved(model, tmp_path, ".h5"), tmp_path)
    assert_same_losses(made, model)
    ours = nntr.load(made.info).weights_before(3)["norm/moving_variance"]
    np.testing.assert_allclose(ours, model.get_layer("norm").moving_variance, rtol=1e-5)
    nntr.assert_parity(made.info)


@pytest.mark.parametrize(
    ("version", "shape", "factor"),
    [
        ("2.1.2", (2, 2, 3), 1),
        ("2.1.3", (4, 3), 1),
        ("2.1.3", (2, 2, 3), 8 / 7),
        ("2.1.4", (4, 3), 8 / 6.999),
        ("2.2.4", (2, 2, 3), 8 / 7 * 8 / 6.999),
        ("2.3.1", (2, 2, 3), 8 / 6.999),
        ("2.2.4-tf", (4, 3), 1),
    ],
)
def test_the_moving_variance_is_corrected_as_in_each_old_version(
    version, shape, factor, old, tmp_path
):
    path = relabelled(saved(normalizing(old, shape), tmp_path, ".h5"), keras_version=version)
    made = recorded(path, tmp_path)
    expected = 0.5 + 0.5 * factor * made.x[0].reshape(8, 3).var(axis=0)
    ours = nntr.load(made.info).weights_before(1)["norm/moving_variance"]
    np.testing.assert_allclose(ours, expected, rtol=1e-5)
    nntr.assert_parity(made.info)


@pytest.mark.parametrize(
    ("version", "on_batch", "moves"),
    [("2.1.2", True, True), ("2.2.4", True, False), ("2.3.0-tf", False, False)],
)
def test_frozen_batch_normalization_trains_as_in_its_version(
    version, on_batch, moves, old, tmp_path
):
    path = saved(normalizing(old, (4, 3), trainable=False), tmp_path, ".h5")
    made = recorded(relabelled(path, keras_version=version), tmp_path)
    golden = nntr.load(made.info)
    centred = np.allclose(golden["0/norm/output"].reshape(-1, 3).mean(axis=0), 0, atol=1e-6)
    after = golden.weights_before(3)
    assert (centred, after["norm/moving_mean"].any()) == (on_batch, moves)
    assert (after["norm/gamma"] == 1).all()
    nntr.assert_parity(made.info)


def test_frozen_batch_normalization_of_an_unknown_tensorflow_is_refused(old, tmp_path):
    path = saved(normalizing(old, (4, 3), trainable=False), tmp_path, ".h5")
    with pytest.raises(nntr.InputError, match="norm: it is frozen"):
        recorded(relabelled(path, keras_version="2.2.4-tf"), tmp_path)


def test_one_value_per_channel_needs_no_variance_correction(tmp_path):
    norm = oracles.Keras2BatchNormalization(fused_axes=[3])
    made = record([keras.Input((1, 1, 3), batch_size=1), norm], tmp_path / "golden")
    # Its output is beta whatever the input, so this run is right but proves little.
    assert [doubt.reason for doubt in nntr.verify(made.info).doubts] == ["blind"]


def test_a_kernel_from_theano_convolves(old, tmp_path):
    model = old.Sequential([old.Input((6, 1)), old.layers.Conv1D(1, 3, name="conv")])
    path = relabelled(saved(model, tmp_path, ".h5"), keras_version="2.2.4", backend="theano")
    made = recorded(path, tmp_path)
    expected = np.convolve(made.x[0][0].ravel(), model.get_weights()[0].ravel(), "valid")
    np.testing.assert_allclose(
        nntr.load(made.info)["0/conv/output"][0].ravel(), expected, atol=1e-6
    )
