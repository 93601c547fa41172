"""Other people's goldens, and traces from nntrainer itself."""

import json
import sys

import numpy as np
import pytest

import nntr
from nntr.layers import LAYERS
from nntr.spec.recurrent import SRUCellSpec, SRUSpec
from tests.support import DATA, GOLDENS, assert_refused, run


@pytest.mark.parametrize(
    ("folder", "count"), [("info", 54), ("info-2021", 5), ("recurrent/unrolled", 34)]
)
def test_upstream_folder_passes(data, folder, count):
    done = run("nntr", "verify", data / "upstream" / folder, "--json")
    results = json.loads(done.stdout)["results"]
    assert done.returncode == 0
    assert [result["lockstep"] for result in results] == ["passed"] * count


def test_verifying_does_not_import_tensorflow(data):
    done = run(sys.executable, "-X", "importtime", "-m", "nntr", "verify", data / "upstream/info")
    assert done.returncode == 0
    assert "numpy" in done.stderr
    assert "tensorflow" not in done.stderr and "keras" not in done.stderr


@pytest.mark.parametrize(("theirs", "ours"), [("info", "upstream"), ("info-2021", ".")])
def test_our_goldens_have_upstreams_length_and_verify_under_its_ini(data, theirs, ours):
    files = sorted((data / "upstream" / theirs).glob("*.info"))
    assert files
    for upstream in files:
        golden = GOLDENS / ours / upstream.name
        assert golden.stat().st_size == upstream.stat().st_size, upstream.name
        assert golden.read_bytes() != upstream.read_bytes()
        nntr.assert_parity(golden, ini=upstream.with_suffix(".ini"))
        nntr.assert_parity(upstream, ini=golden.with_suffix(".ini"))


def layer_goldens(data, folder):
    recurrent = data / "upstream/recurrent"
    for entry in json.loads((recurrent / "index.json").read_text())["layers"]:
        shapes = entry["input_shapes"]
        lines = ["[model]", f"batch_size = {shapes[0].partition(':')[0]}"]
        for n, shape in enumerate(shapes):
            lines += [f"[in{n}]", "type = input", f"input_shape = {shape}"]
        lines += ["[layer]", f"type = {entry['type']}"]
        lines += ["input_layers = " + ",".join(f"in{n}" for n in range(len(shapes)))]
        lines += [f"{key} = {value}" for key, value in entry["properties"].items()]
        (folder / "layer.ini").write_text("\n".join(lines))
        yield recurrent / entry["file"], folder / "layer.ini"


def test_all_45_layer_goldens_pass_and_fail_once_changed(data, tmp_path):
    count = 0
    for golden, ini in layer_goldens(data, tmp_path):
        nntr.assert_parity(golden, ini=ini)
        count += 1
        half = "w16a16" in golden.name
        values = np.fromfile(golden, "<f2" if half else "<f4")
        last = next(reversed(nntr.load(golden, ini).frame(0).values()))
        values[-1] += (2e-2 if half else 1e-4) * max(1, np.abs(last).max())
        values.tofile(tmp_path / golden.name)
        assert nntr.verify(tmp_path / golden.name, ini=ini).first.kind == "dx"
    assert count == 45


def test_model_golden_fails_with_a_changed_output_and_is_refused_when_cut(data, tmp_path):
    golden = data / "upstream/recurrent/unrolled/lstmcell_stacked.nnmodelgolden"
    values, changed = np.fromfile(golden, "<f4"), tmp_path / golden.name
    values[-1] += 1e-5
    values.tofile(changed)
    assert nntr.verify(changed, ini=golden.with_suffix(".ini")).first.address == "1/sequence/output"
    values[:-3].tofile(changed)
    assert_refused(run("nntr", "verify", changed, "--ini", golden.with_suffix(".ini")), "truncated")


def test_the_five_sru_vectors(data):
    cases = json.loads((data / "upstream/recurrent/sru-vectors.json").read_text())["cases"]
    assert len(cases) == 5
    for case in cases:
        given = {name: np.full(t["shape"], t["fill"]) for name, t in case["inputs"].items()}
        both_ways = case["op"] == "sru_bi"
        spec = SRUCellSpec() if case["op"] == "sruCell" else SRUSpec(bidirectional=both_ways)
        x = given["x"].swapaxes(0, 1) if both_ways else given["x"]
        inputs = [x.reshape(len(x), 1, -1, x.shape[-1]), given["c0"][:, None, None]]
        weights = {"weight": given["w"], "bias": given["b"], "dropout_mask": given.get("mask", 1.0)}
        outputs, _ = LAYERS[spec.type](spec).forward(inputs, weights, None)
        for got, name in zip(outputs, "hc"):
            got = got[:, 0].swapaxes(0, 1) if both_ways else got
            expected = case["expected"][name]["values"]
            np.testing.assert_allclose(got.ravel(), expected, rtol=0, atol=case["tolerance"])


CAUSES = {
    "frozen_recurrent_dx": "frozen-recurrent-dx",
    "derivative_at_output": "derivative-at-output",
    "gru_whh_contiguous": "gru-hh-blocks-contiguous",
    "gru_elementwise_candidate": "gru-candidate-grad-elementwise",
    "gru_dh_overwritten": "gru-reset-path-overwritten",
    "lstm_dc_dropped": "lstm-dc-carry-dropped",
    "lstm_tanh_approx": "activation-approximated",
}


def test_nntrainers_traces_are_passed_or_located_and_named():
    folder = DATA / "nntrainer-traces"
    named = set()
    for name, entry in json.loads((folder / "index.json").read_text())["files"].items():
        results = [nntr.verify(folder / name, ini=folder / entry["ini"])]
        if not entry["bug"]:
            assert results[0].passed, name
            continue
        results.append(nntr.verify(folder / entry["compared_with"], folder / name))
        expected = entry["first_difference"]
        for result in results:
            first = result.first
            assert (first.iteration, first.layer, first.kind) == (
                0,
                expected["layer"],
                expected["kind"],
            )
            assert first.tensor == (expected["tensor"] or expected["kind"])
            if entry["bug"] in CAUSES:
                assert result.causes == [CAUSES[entry["bug"]]]
                named.add(entry["bug"])
    assert named == set(CAUSES)
