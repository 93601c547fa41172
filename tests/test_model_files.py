"""nntr-record on saved models: published ones, ones saved by both Keras versions, bad ones."""

import json
import os
import pty
import zipfile

import h5py
import numpy as np
import pytest
from msgspec.structs import replace

import nntr
from nntr.trace.layouts import keras_inputs
from recorder import record
from recorder.calls import flatten
from recorder.cases import CASES
from recorder.cases.base import case_keywords
from recorder.cli import nntr_record
from recorder.files.loading import record_keywords
from recorder.files.saved import Version, open_saved
from recorder.files.versions import DIALECT, modernize
from recorder.framework import keras
from recorder.run.options import RecordOptions
from recorder.run.training import TrainingCapture
from recorder.run.training_setup import TrainingSetup
from recorder.translate.context import Dialect
from tests.support import BIN, ROOT, assert_refused, keras_model, run

PUBLISHED = {
    "autoencoder_lstm_k3140.keras": [],
    "flight_hybrid_k321.keras": [],
    "intrusion_conv_lstm_k3113.h5": [],
    "dl4j_lstm_k2.h5": [],
    "dl4j_masked_lstm.h5": [],
    "flight_bilstm_k215.h5": [],
    "traffic_gru_k214.h5": [],
    "sentiment_bilstm_k212.h5": ["--architecture", "sentiment_bilstm_k212.json"],
    "denoiser_gru_k224.hdf5": ["--loss", "mse,binary_crossentropy", "--drop-constraints"],
}


def final_outputs(golden, names):
    """A cross-entropy folds the last activation into the loss; apply it again."""
    outputs = {}
    for loss in golden.graph.losses:
        fold = {"cross_softmax": keras.ops.softmax, "cross_sigmoid": keras.ops.sigmoid}
        layer = max((name for name in names if loss.inputs[0].startswith(name)), key=len)
        outputs[layer] = np.asarray(
            fold.get(loss.spec.type, np.array)(golden[f"0/{loss.inputs[0]}"])
        )
    return [outputs[name] for name in names]


def assert_same_outputs(golden, model, names, inputs):
    expected = keras.tree.flatten(model(inputs if len(inputs) > 1 else inputs[0], training=False))
    for got, wanted in zip(final_outputs(golden, names), map(np.asarray, expected), strict=True):
        assert np.abs(got.reshape(wanted.shape) - wanted).max() <= 1e-5 * np.abs(wanted).max()


def in_tf_keras(path, architecture):
    """The file in Keras 2, with the old defaults spelled out and what it cannot build left out."""
    import tf_keras

    with h5py.File(path) as file:
        config = json.loads(
            architecture.read_text() if architecture else file.attrs["model_config"]
        )
    listed = config["config"]
    for layer in listed if isinstance(listed, list) else listed["layers"]:
        layer["config"] = {k: v for k, v in layer["config"].items() if "constraint" not in k}
        if layer["class_name"] == "GRU":
            layer["config"].setdefault("reset_after", False)
    model = tf_keras.models.model_from_json(json.dumps(config))
    model.load_weights(path)
    return model


def drop_initializers(layers, weights):
    """Keras has renamed one of them since."""
    for layer in layers:
        layer["config"] = {k: v for k, v in layer["config"].items() if "initializer" not in k}


def in_its_own_keras(path, scratch):
    if "k321" in path.name:
        return keras.models.load_model(edited(path, scratch, drop_initializers), compile=False)
    if "_k3" in path.name:
        return keras.models.load_model(path, compile=False)
    return in_tf_keras(path, path.with_suffix(".json") if "sentiment" in path.name else None)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model_records_what_predict_gives(name, data, tmp_path):
    folder, flags = data / "keras-models", PUBLISHED[name] if "sentiment" in name else []
    done = run("nntr-record", name, "-o", tmp_path / "golden", *flags, cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    comments = (tmp_path / "golden.ini").read_text()
    for line in done.stdout.splitlines()[:-1]:
        assert f"# {line[0].upper()}{line[1:]}" in comments

    info = tmp_path / "golden.info"
    nntr.assert_parity(info)
    golden = nntr.load(info)
    [[x]] = keras_inputs(golden)
    outputs = keras.tree.flatten(in_its_own_keras(folder / name, tmp_path).predict(x, verbose=0))
    for key, wanted in zip(golden.graph.outputs, outputs, strict=True):
        error = np.abs(golden[f"0/{key}"].ravel() - wanted.ravel()).max()
        assert error <= 1e-5 * np.abs(wanted).max()
    flat = np.concatenate([output.ravel() for output in outputs])
    np.save(tmp_path / "y.npy", outputs[0] if len(outputs) == 1 else flat)
    nntr.assert_parity(info, tmp_path / "y.npy")


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model_trains_verifies_and_keeps_its_outputs(name, data, tmp_path, monkeypatch):
    monkeypatch.chdir(data / "keras-models")
    words = [name, "-o", str(tmp_path / "golden"), "--iterations", "3", *PUBLISHED[name]]
    nntr_record(words, standalone_mode=False)
    nntr.assert_parity(tmp_path / "golden.info")

    golden = nntr.load(tmp_path / "golden.info")
    [x] = golden.feeds(0)[golden.graph.inputs[0]][None, :, 0]
    model = in_its_own_keras(data / "keras-models" / name, tmp_path)
    names = [
        layer.layer.name if "time_dist" in layer.name else layer.name
        for layer in map(model.get_layer, model.output_names)
    ]
    assert_same_outputs(golden, model, names, [x[:, 0] if "sentiment" in name else x])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dl4j_lstm_k1.h5", ["Keras 1"]),
        ("seq2seq_decoder_weights_k224.h5", ["no architecture", "--architecture"]),
        ("denoiser_gru_k224.hdf5", ["WeightClip", "--drop-constraints", "mycost", "--loss"]),
    ],
)
def test_published_model_is_refused_in_one_line(name, words, data, tmp_path):
    assert_refused(
        run("nntr-record", data / "keras-models" / name, "--train", "-o", tmp_path / "g"),
        name,
        *words,
    )
    assert os.listdir(tmp_path) == []


def everything(k):
    """Nested models, a shared layer, masks, states, two inputs and two outputs."""
    layers = k.layers
    tokens, signal = k.Input((6,), dtype="int32", name="tokens"), k.Input((9, 3), name="signal")
    text = layers.SpatialDropout1D(0.2)(layers.Embedding(11, 4, mask_zero=True)(tokens))
    text = layers.Bidirectional(layers.GRU(3, recurrent_activation="hard_sigmoid", dropout=0.1))(
        text
    )
    front = k.Sequential(
        [
            k.Input((9, 3)),
            layers.Conv1D(4, 3),
            layers.LeakyReLU(0.1),
            layers.MaxPooling1D(),
            layers.BatchNormalization(trainable=False),
            layers.Dense(4),
        ]
    )
    inner_input = k.Input((3, 4))
    encoder = k.Model(inner_input, layers.LSTM(6, return_state=True)(inner_input)[1:])
    decoded = layers.LSTM(6, return_sequences=True)(
        layers.RepeatVector(4)(text), initial_state=encoder(front(signal))
    )
    shared = layers.Dense(6, "tanh", kernel_regularizer=k.regularizers.L2(0.01))
    summed = layers.Add()([shared(decoded), shared(layers.Dropout(0.5)(decoded))])
    steps = layers.TimeDistributed(layers.Dense(2, name="steps"), name="per_step")(summed)
    label = layers.Dense(5, "softmax", name="label")(
        layers.Concatenate()([layers.Flatten()(summed), text])
    )
    model = k.Model([tokens, signal], [steps, label])
    model.compile(
        "adam",
        {"per_step": "mae", "label": "sparse_categorical_crossentropy"},
        loss_weights={"per_step": 2.0, "label": 0.5},
    )
    random = np.random.default_rng(0)
    model.set_weights(
        [
            random.uniform(0.1, 0.5, w.shape) * random.choice([1, 1, -1], w.shape) ** (w.ndim > 1)
            for w in model.get_weights()
        ]
    )
    return model


def recorded(path, folder, architecture=None, **overrides):
    keywords = record_keywords(open_saved(path, architecture), None, None, False)
    return record(file_name=folder / "golden", iteration=2, **keywords | overrides)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("form", ["model.keras", "model.h5", "model.weights.h5", "weights.h5"])
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_saved_model_keeps_its_outputs_in_every_file_form(library, form, tmp_path):
    if (library, form) == ("keras", "weights.h5"):
        form = "other.weights.h5"  # Keras 3 has only the new layout for weights alone
    model, path, architecture = everything(pytest.importorskip(library)), tmp_path / form, None
    if "weights" in form:
        model.save_weights(str(path))
        architecture = tmp_path / "model.json"
        architecture.write_text(model.to_json(), encoding="utf-8-sig")
    else:
        model.save(str(path))
    made = recorded(path, tmp_path, architecture)
    golden = nntr.load(made.info)
    nntr.assert_parity(made.info)
    assert_same_outputs(golden, model, ["steps", "label"], made.x)
    assert sum("is off" in change for change in made.changes) == 3
    if not architecture:
        losses = {node.spec.type: node.spec.loss_weight for node in golden.graph.losses}
        assert losses == {"mae": 2.0, "cross_softmax": 0.5}


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda o: o.legacy.RMSprop(0.01, epsilon=1e-3, decay=0.5),
        lambda o: o.legacy.RMSprop(0.01, epsilon=1e-3, momentum=0.5),
        lambda o: o.legacy.Adam(0.01, epsilon=1e-3, clipnorm=0.01),
        lambda o: o.legacy.SGD(0.1, 0.9, nesterov=True, decay=0.3),
        lambda o: o.RMSprop(0.01, epsilon=1e-3),
        lambda o: o.AdamW(0.01, 0.1),
        lambda o: o.SGD(o.schedules.ExponentialDecay(0.1, 2, 0.5)),
    ],
)
def test_an_old_optimizer_trains_as_it_did_in_keras_2(optimizer, tmp_path):
    import tf_keras as old

    model = old.Sequential(
        [old.Input((4, 3)), old.layers.LSTM(5, recurrent_activation="hard_sigmoid")]
    )
    model.compile(optimizer(old.optimizers), "mse")
    model.save(str(tmp_path / "model.h5"))
    made = recorded(tmp_path / "model.h5", tmp_path)
    for expected in made.losses:
        assert model.train_on_batch(made.x[0], made.y[0]) == pytest.approx(expected, rel=1e-5)
    for ours, theirs in zip(nntr.load(made.info).weights_before(2).values(), model.get_weights()):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("version", "over_padding", "clips", "global_norm"),
    [
        ((2, 2, False), False, True, True),
        ((2, 2, True), True, True, False),
        ((2, 3, False), True, True, True),
        ((2, 10, False), True, False, False),
        ((2, 11, False), False, False, False),
    ],
)
def test_the_version_decides_what_losses_and_clipping_mean(
    version, over_padding, clips, global_norm
):
    dialect = Dialect(**modernize(DIALECT, {}, Version(*version), []))
    assert (dialect.mean_over_padding, dialect.clips_probabilities) == (over_padding, clips)
    assert (
        "global_clipnorm" in modernize("SGD", {"clipnorm": 1}, Version(*version), [])
    ) == global_norm


def keyed(k):
    """Dicts whose keys are out of order, and differ from the layers' names."""
    z, a = k.Input((4, 3), name="z"), k.Input((4, 2), name="a")
    leaky = k.layers.Dense(5, k.layers.LeakyReLU(0.1))(z)
    inner = k.Model([z, a], {"q": leaky, "b": k.layers.Dense(5, "tanh")(a)})
    signal, counts = k.Input((4, 3)), k.Input((4, 2), dtype="int32")
    both = inner({"z": signal, "a": counts})
    joined = k.layers.Concatenate()([both["q"], both["b"]])
    h = k.layers.Bidirectional(k.layers.GRU(3, return_sequences=True))(joined)
    heads = {"q": k.layers.Dense(2, name="u")(h), "b": k.layers.Dense(2, name="v")(h)}
    model = k.Model({"signal": signal, "counts": counts}, heads)
    model.compile("sgd", {"q": "mse", "b": "mae"}, loss_weights={"q": 0.3, "b": 2.0})
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("library", "suffix"),
    [("keras", ""), ("keras", ".keras"), ("keras", ".h5"), ("tf_keras", ".h5")],
)
def test_dict_inputs_and_outputs_keep_their_wiring(library, suffix, tmp_path):
    model, random = keyed(pytest.importorskip(library)), np.random.default_rng(0)
    x = {"signal": random.random((3, 4, 3)), "counts": random.integers(0, 3, (3, 4, 2))}
    y = {"q": random.random((3, 4, 2)), "b": random.random((3, 4, 2))}
    if suffix:
        model.save(str(path := tmp_path / f"model{suffix}"))
        assert not (recorded(path, tmp_path).x[0] % 1).any()
        made = recorded(path, tmp_path, data=x | y)
    else:
        made = record(model, tmp_path / "golden", x=x, y=y)
    expected = model.train_on_batch(x, y, return_dict=True)["loss"]
    assert made.losses[0] == pytest.approx(expected, rel=1e-5)


def is_stock(model):
    return "nntr>" not in model.to_json()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [n for n in CASES if "revealing" in n and "optimizer" not in n])
def test_a_saved_case_is_read_back_as_the_same_model(name, tmp_path):
    keywords = case_keywords(name)
    model = keras_model(keywords)
    model.save(tmp_path / "model.keras")
    if not is_stock(model):
        with pytest.raises(nntr.InputError, match="not implemented"):
            recorded(tmp_path / "model.keras", tmp_path)
        return
    loaded = record_keywords(open_saved(tmp_path / "model.keras", None), None, None, False)
    flats = (
        flatten(model, None, None, None, True),
        flatten(None, loaded["inputs"], loaded["outputs"], None, True),
    )
    live, read = (TrainingSetup(None, flat, RecordOptions()) for flat in flats)
    assert [replace(layer, name="") for layer in read.model.layers] == [
        replace(layer, name="") for layer in live.model.layers
    ]
    for ours, theirs in zip(
        *(TrainingCapture(s).initial().values() for s in (read, live)),
        strict=True,
    ):
        np.testing.assert_array_equal(ours, theirs)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = keras.Sequential(
        [
            keras.Input((None, 3), name="signal"),
            keras.layers.GRU(4, name="gru"),
            keras.layers.Dense(2, name="head"),
        ]
    )
    path = tmp_path_factory.mktemp("saved") / "model.keras"
    model.save(path)
    return path


def edited(saved, folder, edit):
    """A copy of the .keras file, after `edit(layers, weights)`."""
    with zipfile.ZipFile(saved) as archive:
        archive.extractall(folder)
    config = json.loads((folder / "config.json").read_text())
    with h5py.File(folder / "model.weights.h5", "r+") as weights:
        edit(config["config"]["layers"], weights)
    (folder / "config.json").write_text(json.dumps(config))
    with zipfile.ZipFile(folder / "edited.keras", "w") as archive:
        for name in ("config.json", "metadata.json", "model.weights.h5"):
            archive.write(folder / name, name)
    return folder / "edited.keras"


def test_no_code_in_a_file_runs_and_all_refusals_come_at_once(saved, tmp_path):
    marker = tmp_path / "imported"
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w')\nclass Dense: ...\n")
    planted = {"module": "planted", "class_name": "Dense", "config": {"name": "own"}}

    def edit(layers, weights):
        layers[1]["config"] |= {"activation": planted, "kernel_initializer": planted}
        layers[2]["config"]["units"] = planted
        layers += [planted, {"class_name": "Lambda", "config": {"name": "fn", "function": "x"}}]

    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    command = BIN / "nntr-record"
    done = run(command, edited(saved, tmp_path, edit), "-o", tmp_path / "g", env=environment)
    assert_refused(
        done, "gru: activation=planted.Dense", "head: units=", "own: planted.Dense", "fn: Lambda"
    )
    assert not marker.exists()


@pytest.mark.parametrize("pointer", ["link", "storage", "virtual"])
def test_a_file_that_points_to_another_is_refused(pointer, saved, tmp_path):
    other, name = str(tmp_path / "other.h5"), "layers/dense/vars/1"
    with h5py.File(other, "w") as file:
        file["secret"] = np.ones(2, "f4")

    def edit(layers, weights):
        del weights[name]
        if pointer == "link":
            weights[name] = h5py.ExternalLink(other, "secret")
        elif pointer == "storage":
            weights.create_dataset(name, (2,), "f4", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout((2,), "f4")
            layout[:] = h5py.VirtualSource(other, "secret", (2,))
            weights.create_virtual_dataset(name, layout)

    assert_refused(run("nntr-record", edited(saved, tmp_path, edit), "-o", tmp_path / "g"), name)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda layers, weights: layers[1]["config"].update(units=10**6), "more weights than"),
        (lambda layers, weights: layers[1]["config"].update(units=3), "the architecture needs"),
        (lambda layers, weights: layers[1]["config"].update(time_major=True), "time_major=True"),
        (lambda layers, weights: weights.pop("layers/dense"), "no weights for head"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(edit, cause, saved, tmp_path):
    with pytest.raises(nntr.InputError, match=cause):
        recorded(edited(saved, tmp_path, edit), tmp_path)


@pytest.mark.parametrize(
    "content", [b"", b"not a model", b"PK\x03\x04cut", b"\x89HDF\r\n\x1a\ncut"]
)
def test_a_damaged_file_is_refused(content, tmp_path):
    (tmp_path / "model.h5").write_bytes(content)
    assert_refused(run("nntr-record", tmp_path / "model.h5", "-o", tmp_path / "g"), "model.h5")


def test_flags_and_the_users_own_batch_are_used(saved, tmp_path):
    x, y = np.random.default_rng(0).random((9, 8, 3)), np.random.default_rng(1).random((9, 2))
    np.savez(tmp_path / "batch.npz", signal=x, y=y)
    flags = [
        "--data",
        "batch.npz",
        "--batch",
        4,
        "--iterations",
        2,
        "--loss",
        "MAE",
        "--optimizer",
        "Adam:0.02",
    ]
    assert run("nntr-record", saved, "-o", "new folder/g", *flags, cwd=tmp_path).returncode == 0
    golden = nntr.load(tmp_path / "new folder/g.info")
    np.testing.assert_array_equal(golden["initial/signal/input"][:, 0], x[:4].astype("f4"))
    np.testing.assert_array_equal(golden["initial/loss/label"][:, 0, 0], y[:4].astype("f4"))
    optimizer = golden.graph.model.optimizer
    assert (golden.iterations, optimizer.type, optimizer.learning_rate) == (2, "adam", 0.02)
    assert golden.graph.losses[0].spec.type == "mae"


def test_open_sizes_get_values_that_differ_from_all_others(saved, tmp_path):
    assert recorded(saved, tmp_path).x[0].shape == (5, 7, 3)
    assert recorded(saved, tmp_path, batch=2, time=11).x[0].shape == (2, 11, 3)
    with pytest.raises(nntr.InputError, match="'inputs'; it takes x, x0, y"):
        recorded(saved, tmp_path, data={"inputs": np.zeros((2, 4, 3))})


def test_a_function_is_recorded_with_a_progress_bar_in_a_terminal(tmp_path):
    (tmp_path / "net.py").write_text(
        "import keras\n"
        "def build(): return [keras.Input((5, 3)), keras.layers.GRU(4)]\n"
        "def odd(): return [keras.Input((5, 3)), keras.layers.GRU(4, 'exponential')]\n"
    )
    reader, terminal = pty.openpty()
    done = run(
        "nntr-record",
        "net.py:build",
        "-o",
        "g",
        cwd=tmp_path,
        capture_output=False,
        stderr=terminal,
        stdout=-1,
    )
    assert done.returncode == 0
    assert b"Recording" in os.read(reader, 1 << 16)
    nntr.assert_parity(tmp_path / "g.info")
    assert_refused(
        run("nntr-record", "net.py:odd", "--train", "-o", "g", cwd=tmp_path), "=exponential"
    )
    nntr.assert_parity(tmp_path / "g.info")
