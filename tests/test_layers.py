"""Every backward pass against float64 finite differences, on every configuration in the goldens."""

import numpy as np
import pytest

import nntr
from nntr.layers import LAYERS, scan
from nntr.spec.graph import Graph
from nntr.spec.ini_reader import parse_ini
from nntr.trace.base import initial_slots
from nntr.train.network import Network
from nntr.train.training import Training
from tests.support import GOLDENS, REVEALING, revealing, stem

STEP = 1e-6
CASES = REVEALING + sorted(GOLDENS.glob("upstream/[cp]*.info"))


def assert_derivatives(node, layer, inputs, weights, mask, random):
    """Along one random direction per input and per trained weight."""

    def scalar(inputs, weights):
        outputs, _ = layer.forward(inputs, weights, mask)
        return sum(np.vdot(y, dy) for y, dy in zip(outputs, dys or [1.0]))

    outputs, back = layer.forward(inputs, weights, mask)
    dys = [
        random.normal(size=y.shape) * node.spec.differentiable(n)
        for n, y in enumerate(outputs[: len(node.consumers)])
    ]
    dxs, gradients = back(dys)
    derivatives = dict(enumerate(dxs[: len(inputs)])) | {n: gradients[n] for n in node.gradients}
    for which, derivative in derivatives.items():
        direction = random.normal(size=derivative.shape)
        if node.spec.padding_value() is not None or node.spec.type == "embedding":
            # An index, and whether a step is padding, are not continuous.
            real = which != 0 or (node.spec.type == "masking" and derivative != 0)
            direction = direction * real
        ends = [
            scalar(
                [x + way * STEP * direction if n == which else x for n, x in enumerate(inputs)],
                {n: w + way * STEP * direction if n == which else w for n, w in weights.items()},
            )
            for way in (1, -1)
        ]
        slope = (ends[0] - ends[1]) / (2 * STEP)
        assert np.vdot(derivative, direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), (
            node.name,
            which,
        )


@pytest.mark.parametrize("golden", CASES, ids=stem)
def test_backward_passes_match_finite_differences(golden):
    trace, random = nntr.load(golden), np.random.default_rng(0)
    network = Network(trace.graph, np.float64)
    tensors = {k: v.astype(np.float64) for k, v in (trace.frame(0) | trace.initial).items()}
    for node, layer in zip(network.nodes, network.layers):
        inputs = [tensors[key] for key in node.inputs]
        if node.spec.type == "pooling2d":  # a tie has no derivative
            inputs = [inputs[0] + random.normal(0, 0.01, inputs[0].shape)]
        weights = {name: tensors[key] for name, key in node.weights.items()}
        mask = network.mask(node, [tensors[source.key] for source in node.masks])
        assert_derivatives(node, layer, inputs, weights, mask, random)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("golden", REVEALING, ids=stem)
def test_training_keeps_dtype_and_shapes_and_leaves_its_inputs_alone(golden, dtype):
    trace = nntr.load(golden)  # memory-mapped read-only, so a write to it would raise
    training = Training(trace.graph, trace.initial, Network(trace.graph, dtype))
    first = training.step(trace.feeds(0))
    kept = {key: array.copy() for key, array in first.items()}
    training.step(trace.feeds(0))
    for key, array in first.items():
        assert (array.dtype, array.shape) == (dtype, trace.graph.slots[key].shape), key
        np.testing.assert_array_equal(array, kept[key], f"the next step overwrote {key}")


@pytest.mark.parametrize(
    "name", ["lstm_states", "gru_masked", "gru_reset_before", "rnn_dropout", "sru"]
)
@pytest.mark.parametrize("values", [1, 40])
def test_backward_pass_in_blocks_of_steps_matches_keras(name, values, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_VALUES", values)
    nntr.assert_parity(revealing(name))


def trained(sections):
    graph = Graph(parse_ini(f"[model]\nbatch_size = 3\nloss = mse\n{sections}"))
    random = np.random.default_rng(0)
    initial = {slot.key: random.uniform(0.1, 1, slot.shape) for slot in initial_slots(graph)}
    training = Training(graph, initial, Network(graph, np.float64))
    return initial, training.step({key: initial[key] for key in graph.inputs + graph.labels})


def test_frozen_batch_normalization_still_follows_the_batch_as_in_nntrainer():
    initial, frame = trained(
        "[norm]\ntype = batch_normalization\ninput_shape = 4\ntrainable = false"
    )
    np.testing.assert_allclose(frame["norm/output"].mean(axis=0).ravel(), initial["norm/beta"])
    np.testing.assert_array_equal(frame["norm/gamma"], initial["norm/gamma"])
    moved = 0.99 * initial["norm/moving_mean"] + 0.01 * initial["norm/input"].mean(axis=0).ravel()
    np.testing.assert_allclose(frame["norm/moving_mean"], moved)


def test_zoneout_at_rate_one_keeps_the_old_state_and_at_zero_takes_the_new():
    states = "".join(f"[{name}]\ntype = input\ninput_shape = 4\n" for name in "xhc")
    cell = "[cell]\ninput_layers = x, h, c\nunit = 4\ntype = "
    rates = "hidden_state_zoneout_rate = 1\ntimestep = 0\nmax_timestep = 1"
    initial, frame = trained(f"{states}{cell}zoneout_lstmcell\n{rates}")
    np.testing.assert_array_equal(frame["cell/output"], initial["h/input"])
    np.testing.assert_array_equal(
        frame["cell/output_1"], trained(f"{states}{cell}lstmcell")[1]["cell/output_1"]
    )


def test_every_layer_type_with_an_entry_has_an_implementation():
    from nntr.spec.registry import LAYER_SPECS

    assert set(LAYERS) == set(LAYER_SPECS) - {"identity", "multiout"}
