"""Trace files: export and import, damage of any kind, and the limits."""

import json
import resource
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nntr
from nntr import limits
from nntr.trace.named import export
from tests.support import arrays, assert_refused, copy_golden, revealing, run

GOLDEN = revealing("gru")


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_export_writes_the_names_that_a_candidate_uses(suffix, tmp_path):
    exported = tmp_path / f"tensors{suffix}"
    assert run("nntr", "inspect", GOLDEN, "--export", exported).returncode == 0
    result = nntr.assert_parity(GOLDEN, exported)
    assert (result.not_checked, result.checked, result.echo) == (
        [],
        nntr.verify(GOLDEN).checked,
        True,
    )
    nntr.assert_parity(exported, ini=GOLDEN.with_suffix(".ini"))


def test_inspect_gives_each_tensors_true_offset_and_range():
    rows = run("nntr", "inspect", GOLDEN).stdout.splitlines()[1:]
    golden, values = nntr.load(GOLDEN), np.fromfile(GOLDEN, "<f4")
    assert [row.split()[0] for row in rows] == list(golden)
    for row in rows:
        name, *_, offset, least, most = row.split()
        stored = values[int(offset) // 4 :][: golden[name].size]
        np.testing.assert_array_equal(stored, golden[name].ravel())
        assert (float(least), float(most)) == pytest.approx((stored.min(), stored.max()), rel=1e-3)


@pytest.mark.parametrize(
    ("keep", "cause"),
    [(0, "empty"), (10, "initial/input/input"), (-4, "2/loss/loss"), (-1, "truncated")],
)
def test_a_cut_file_names_the_missing_tensor(keep, cause, tmp_path):
    golden = copy_golden(GOLDEN, tmp_path)
    golden.write_bytes(GOLDEN.read_bytes()[:keep])
    assert_refused(run("nntr", "verify", golden), golden, cause)


def test_a_golden_cut_between_iterations_is_refused_and_such_a_candidate_is_partial(tmp_path):
    cut = copy_golden(GOLDEN, tmp_path)
    cut.write_bytes(GOLDEN.read_bytes()[: nntr.load(GOLDEN).offset(2, "input/output")])
    assert_refused(run("nntr", "verify", cut), "2 of 3 iterations")
    assert "2/gru/output" in nntr.verify(GOLDEN, cut).not_checked


def test_an_ini_that_does_not_fit_is_refused():
    done = run("nntr", "verify", GOLDEN, "--ini", revealing("lstm").with_suffix(".ini"))
    assert_refused(done, GOLDEN, "the INI does not fit")


def test_a_pickle_in_an_archive_is_never_loaded(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.savez(tmp_path / "c.npz", **{"0/loss/loss": np.array(Planted(), object)})
    assert_refused(run("nntr", "verify", GOLDEN, "--candidate", tmp_path / "c.npz"), "not numbers")
    assert not (tmp_path / "unpickled").exists()


def counted(tensors, head=b""):
    return head + b"".join(np.int32(t.size).tobytes() + t.tobytes() for t in tensors)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """One small file in every format, with its INI."""
    folder, golden = tmp_path_factory.mktemp("samples"), nntr.load(GOLDEN)
    ini = GOLDEN.with_suffix(".ini")
    for suffix in (".npz", ".h5"):
        export(golden, folder / f"named{suffix}")
    np.savez_compressed(folder / "packed.npz", **arrays(golden))
    rounds = [
        [*golden.feeds(i).values(), *golden.weights_before(i).values(), golden[f"{i}/head/output"]]
        for i in (0, 1)
    ]
    (folder / "model.nnmodelgolden").write_bytes(
        counted(rounds[0] + rounds[1], np.int32(2).tobytes())
    )
    x, w = golden["0/gru/output"], golden["initial/head/weight"]
    dy = np.full((3, 1, 5, 7), 2, "f4")
    layer = [w, x, x @ w, x.reshape(15, 6).T @ dy.reshape(15, 7), w, dy @ w.T]
    (folder / "dense.nnlayergolden").write_bytes(counted(layer))
    (folder / "dense.ini").write_text(
        "[model]\nbatch_size=3\n[fc]\ntype=fully_connected\nunit=7\ndisable_bias=true\ninput_shape=5:6"
    )

    return [
        (GOLDEN, ini),
        *(
            (p, folder / "dense.ini" if "dense" in p.name else ini)
            for p in sorted(folder.iterdir())
            if p.suffix != ".ini"
        ),
    ]


def test_an_export_keeps_each_iterations_own_batch_and_a_program_gets_them_all(tmp_path):
    golden, ini = nntr.load(GOLDEN), GOLDEN.with_suffix(".ini")
    rounds = [
        [
            *(feed[rows] for feed in golden.feeds(i).values()),
            *golden.weights_before(i).values(),
            golden[f"{i}/head/output"][rows],
        ]
        for i, rows in enumerate(([0, 1, 2], [2, 0, 1]))
    ]
    path, exported = tmp_path / "model.nnmodelgolden", tmp_path / "model.npz"
    path.write_bytes(counted(rounds[0] + rounds[1], np.int32(2).tobytes()))
    run("nntr", "inspect", path, "--ini", ini, "--export", exported, check=True)
    np.testing.assert_array_equal(np.load(exported)["1/input/input"], rounds[1][0])
    nntr.assert_parity(exported, ini=ini)
    nntr.assert_parity(path, exported, ini=ini)
    other = dict(np.load(exported)) | {"1/input/input": rounds[0][0]}
    assert nntr.verify(path, other, ini=ini).first.address == "1/input/input"

    with pytest.raises(nntr.InputError, match="wrote 0 files"):
        nntr.verify(
            path,
            ini=ini,
            run=["sh", "-c", 'cp "$0" "$1"', "{golden}", tmp_path / "seen.nnmodelgolden", "{out}"],
        )
    seen = nntr.load(tmp_path / "seen.nnmodelgolden", ini)
    np.testing.assert_array_equal(seen["1/input/input"], rounds[1][0])
    assert np.isnan(seen["0/head/output"]).all() and np.isnan(seen["0/head/weight"]).all()


def test_every_format_verifies(samples):
    assert len(samples) == 6
    for path, ini in samples:
        nntr.assert_parity(path, ini=ini)


@settings(max_examples=300)
@given(st.data())
def test_any_damage_gives_a_verdict_or_a_clean_error(samples, tmp_path_factory, data):
    path, ini = data.draw(st.sampled_from(samples))
    content = bytearray(path.read_bytes())
    at = data.draw(
        st.one_of(st.integers(0, 200), st.integers(0, len(content)), st.integers(-200, -1))
    )
    junk = data.draw(st.binary(min_size=1, max_size=8))
    end = data.draw(st.sampled_from([at + len(junk), at, None]))  # overwrite, insert or cut
    content[at:end] = junk
    damaged = tmp_path_factory.mktemp("damaged") / path.name
    damaged.write_bytes(content)
    try:
        assert nntr.verify(damaged, ini=ini).status in ("pass", "mismatch", "inconclusive")
    except nntr.InputError as error:
        assert path.name in str(error) and "\n" not in str(error)


def under_memory_cap(*command):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))

    return run("env", "OPENBLAS_NUM_THREADS=1", *command, preexec_fn=cap, timeout=60)


DENSE = "type = fully_connected\nunit = 1\n"


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ("[a]\ntype = gru\ninput_shape = 1:2:2\nunit = 2000000", "values in"),
        ("[a]\ntype = lstm\ninput_shape = 1:50000000:1\nunit = 900", "working values"),
        (
            "[a]\ntype = conv2d\ninput_shape = 1:2:2\nfilters = 1\nkernel_size = 1,1\n"
            "stride = 900000,900000\npadding = 900000",
            "working values",
        ),
        ("".join(f"[a{n}]\n{DENSE}" for n in range(limits.LAYERS)), "sections"),
        ("#" * limits.TEXT_BYTES, "bytes"),
        (f"[a]\n{DENSE}input_shape = 1", "iterations"),
    ],
    ids=["tensor", "gates", "padding", "layers", "text", "iterations"],
)
def test_a_model_past_a_limit_is_refused_under_a_memory_cap(layers, cause, tmp_path):
    (tmp_path / "big.ini").write_text(f"[model]\nloss = mse\n{layers}")
    with (tmp_path / "big.info").open("wb") as file:
        file.truncate(4 * (4 + 7 * 100_000_000))  # a hole: it takes no space
    assert_refused(
        under_memory_cap("nntr", "verify", tmp_path / "big.info"), cause, "past the limit"
    )


def huge_npz(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("0/gru/output.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
        np.lib.format.write_array_header_1_0(member, header)


def huge_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("0/gru/output", (1 << 40,), "f4", chunks=(1024,), compression="gzip")


def huge_keras(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("config.json", "metadata.json", "model.weights.h5"):
            archive.writestr(name, json.dumps({"config": {}}))
        archive.getinfo("model.weights.h5").file_size = 1 << 40


@pytest.mark.parametrize("write", [huge_npz, huge_hdf5])
def test_a_candidate_that_unpacks_past_the_limit_is_refused_under_a_memory_cap(write, tmp_path):
    write(tmp_path / "big")
    done = under_memory_cap("nntr", "verify", GOLDEN, "--candidate", tmp_path / "big")
    assert_refused(done, "unpacked bytes", "past the limit")


@pytest.mark.parametrize("write", [huge_keras, huge_hdf5])
def test_a_model_file_that_unpacks_past_the_limit_is_refused_under_a_memory_cap(write, tmp_path):
    write(tmp_path / "big")
    done = under_memory_cap("nntr-record", tmp_path / "big", "-o", tmp_path / "g")
    assert_refused(done, "unpacked bytes", "past the limit")


def test_memory_does_not_grow_with_the_iterations(tmp_path):
    import tracemalloc

    from nntr.spec.graph import read_graph
    from nntr.trace.base import initial_slots
    from nntr.trace.info import write_info
    from nntr.train.training import Training

    ini = tmp_path / "long.ini"
    ini.write_text(
        "[model]\nbatch_size = 16\nloss = mse\n[optimizer]\ntype = sgd\n"
        "[gru]\ntype = gru\nunit = 32\ninput_shape = 40:32\nreturn_sequences = true"
    )
    graph, random, peaks = read_graph(ini), np.random.default_rng(0), []
    initial = {s.key: random.uniform(-0.2, 0.2, s.shape).astype("f4") for s in initial_slots(graph)}
    for iterations in (10, 100):
        training, path = Training(graph, initial), tmp_path / f"long.{iterations}.info"
        with path.open("wb") as file:
            write_info(file, graph, initial, (training.step(initial) for _ in range(iterations)))
        tracemalloc.start()
        nntr.assert_parity(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
