"""No file that we did not write is replaced, nothing is left behind, and 1 means a mismatch."""

import os
import signal
import subprocess
import sys
import time
import zipfile

import h5py
import numpy as np
import pytest

import nntr
from recorder import record
from recorder.framework import keras
from tests.support import BIN, arrays, assert_refused, copy_golden, revealing, run

GOLDEN = revealing("gru")


def users_file(path):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["model_weights/gru/kernel"] = np.ones(3)
    elif path.suffix == ".npz":
        np.savez(path, **{"0/head/output": np.ones(3)})
    else:
        path.write_text("[model]\nmine = true")
    return path.read_bytes()


@pytest.mark.parametrize("name", ["model.h5", "port.npz", "notes.png", "paper.pdf", "logo.svg"])
def test_an_export_or_a_plot_replaces_only_its_own_kind_unless_forced(name, tmp_path):
    target = tmp_path / name
    is_export = target.suffix in (".h5", ".npz")
    command = ("inspect", GOLDEN, "--export") if is_export else ("verify", GOLDEN, "--plot")
    before = users_file(target)
    assert_refused(run("nntr", *command, target), name, "--force")
    assert target.read_bytes() == before
    assert run("nntr", *command, target, "--force").returncode == 0
    assert run("nntr", *command, target).returncode == 0
    assert target.read_bytes() != before


@pytest.mark.parametrize("name", ["model.ini", "model.info"])
def test_a_recording_replaces_only_a_golden_of_ours_unless_forced(name, tmp_path):
    before, model = users_file(tmp_path / name), [keras.Input((5, 3)), keras.layers.Dense(2)]
    assert_refused(run("nntr-record", "net.py:net", "-o", "model", cwd=tmp_path), name, "--force")
    with pytest.raises(nntr.InputError, match=name):
        record(model, tmp_path / "model.info")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    record(model, tmp_path / "model.info", force=True)
    nntr.assert_parity(record(model, tmp_path / "model.info").info)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
@pytest.mark.parametrize("interface", ["command", "python"])
def test_a_signal_stops_the_port_and_removes_the_temporary_folder(interface, number, tmp_path):
    temporary, pid = tmp_path / "tmp", tmp_path / "pid"
    temporary.mkdir()
    port = f"sh -c 'echo $$ > {pid}.new; mv {pid}.new {pid}; exec sleep 30' {{golden}} {{out}}"
    words = [BIN / "nntr", "verify", GOLDEN, "--run", port]
    if interface == "python":
        words = [sys.executable, "-c", f"import nntr; nntr.verify({str(GOLDEN)!r}, run={port!r})"]
    process = subprocess.Popen(
        words,
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    wait_until(pid.exists)
    process.send_signal(number)
    assert process.wait(30) in (-number, 128 + number)
    assert list(temporary.iterdir()) == []
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_a_ports_stderr_goes_to_no_file_and_only_its_end_is_shown():
    chatty = "head -c 5000000 /dev/zero | tr '\\0' x >&2; echo last words >&2; exit 1"
    limited = ("sh", "-c", 'ulimit -f 1000; exec "$@"', "sh")
    done = run(*limited, "nntr", "verify", GOLDEN, "--run", f'sh -c "{chatty}" {{out}}')
    assert (done.returncode, done.stderr.endswith("xxlast words\n")) == (2, True)
    assert len(done.stderr) < 5000


@pytest.mark.parametrize("command", ["verify", "inspect"])
@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", ">/dev/full 2>/dev/full", ">&- 2>&-"])
def test_an_output_that_cannot_be_written_is_no_mismatch(command, redirection):
    done = run("sh", "-c", f'nntr {command} "$0" {redirection}', GOLDEN)
    assert done.returncode == 2
    if "2>" not in redirection:
        assert_refused(done, "standard output")


def test_a_pipe_that_closes_is_no_mismatch():
    reading, writing = os.pipe()
    os.close(reading)
    done = run("nntr", "verify", GOLDEN, capture_output=False, stdout=writing, stderr=-1)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_damage_anywhere_in_a_compressed_archive_is_bad_input(method, tmp_path):
    path = tmp_path / "c.npz"
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, array in arrays(GOLDEN, "0/head/output".__eq__).items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x15]) + whole[at + 1 :])
        try:
            assert nntr.verify(GOLDEN, path).passed  # the byte held a date, or the like
        except nntr.InputError as error:
            assert "c.npz" in str(error)


def test_a_folder_that_is_linked_to_itself_gives_each_golden_once(tmp_path):
    copy_golden(GOLDEN, tmp_path)
    (tmp_path / "again").symlink_to(tmp_path)
    assert "1 of 1 golden" in run("nntr", "verify", tmp_path, tmp_path / "again").stdout
