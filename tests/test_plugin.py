"""The pytest plugin."""

import sys
from xml.etree import ElementTree

import pytest

from tests.support import DATA, ROOT, broken, copy_golden, revealing

GOLDEN = revealing("gru")
MY_LAYERS = ROOT / "examples/python/my_layers.py"


def test_plugin_is_inert_without_its_option(pytester):
    copy_golden(GOLDEN, pytester.path / "goldens")
    pytester.makepyfile("import sys\ndef test_own(): assert 'nntr.api' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_plugin_makes_one_test_per_golden_over_two_workers_with_junit_output(pytester):
    folder = pytester.path / "goldens"
    for name in ("one", "two", "three"):
        copy_golden(GOLDEN, folder, name)
    broken(folder, "bad <&> ü")
    pytester.makepyfile("def test_own(): pass")
    result = pytester.runpytest_subprocess(
        "--nntr", "goldens/", "-n", "2", "--junitxml=out.xml", "-v"
    )
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*gw0*"])
    result.stdout.fnmatch_lines(["*gw1*"])
    cases = {
        case.get("name"): case
        for case in ElementTree.parse(pytester.path / "out.xml").iter("testcase")
    }
    assert "iteration 1, gru, backward" in cases["bad <&> ü"].find("failure").text
    pytester.runpytest_subprocess(".", "--nntr", "goldens").assert_outcomes(passed=4, failed=1)


def test_plugin_takes_goldens_outside_the_project_and_a_program(pytester):
    pytester.runpytest_subprocess("--nntr", GOLDEN, "--nntr-run", "false {out}").assert_outcomes(
        failed=1
    )
    pytester.runpytest_subprocess(
        "--nntr", revealing("rnn"), "--nntr", GOLDEN, f"--nntr-impl={MY_LAYERS}:LAYERS"
    ).assert_outcomes(passed=1, skipped=1)
    assert pytester.runpytest_subprocess("--nntr", ".").ret == pytest.ExitCode.USAGE_ERROR


def test_plugin_runs_on_a_worker_that_is_set_up_like_a_remote_one(pytester, tmp_path):
    copy_golden(GOLDEN, pytester.path / "goldens")
    worker = f"popen//python={sys.executable}//chdir={tmp_path}"
    result = pytester.runpytest_subprocess(
        f"--nntr={pytester.path}/goldens", "--dist", "load", "--tx", worker
    )
    result.assert_outcomes(passed=1)


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_plugin_fails_when_impl_skips_every_golden(workers, pytester):
    copy_golden(GOLDEN, pytester.path / "goldens")
    pytester.makepyfile("def test_own(): pass")
    impl = f"--nntr-impl={MY_LAYERS}:LAYERS"
    result = pytester.runpytest_subprocess(".", "--nntr", "goldens", impl, *workers)
    result.stdout.fnmatch_lines(["*nothing was compared"])
    assert result.ret == pytest.ExitCode.USAGE_ERROR


def test_plugin_refuses_a_port_without_goldens(pytester):
    pytester.makepyfile("def test_own(): pass")
    assert pytester.runpytest_subprocess("--nntr-run=false {out}").ret == 4


def test_plugin_finds_goldens_in_folders_that_pytest_leaves_out(pytester):
    (pytester.path / "goldens").mkdir()
    for folder in ("build", "dist", "venv", "node_modules", "a[1]"):
        broken(pytester.path / "goldens" / folder)
    pytester.runpytest_subprocess("--nntr", "goldens").assert_outcomes(failed=5)
    named = pytester.runpytest_subprocess("goldens/dist/broken.info", "--nntr", "goldens/dist")
    named.assert_outcomes(failed=1)
    pytester.runpytest_subprocess("--nntr", "goldens", "-k", "venv").assert_outcomes(
        failed=1, deselected=4
    )


@pytest.mark.parametrize("setting", ["", "testpaths = tests"])
@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_plugin_in_addopts_keeps_the_projects_own_tests(setting, workers, pytester):
    copy_golden(GOLDEN, pytester.path / "goldens")
    pytester.makeini(f"[pytest]\naddopts = --nntr goldens\n{setting}")
    pytester.makepyfile(**{"tests/test_own": "def test_own(): assert 1 == 2"})
    pytester.runpytest_subprocess(*workers).assert_outcomes(passed=1, failed=1)


def test_plugin_summary_says_what_each_pass_covered_and_require_holds_it(pytester):
    stem = DATA / "verdicts/zero_biases"
    arguments = (f"--nntr={stem}.info", f"--nntr-run=cp {stem}.candidate.npz {{out}}", "-q")
    pytester.runpytest_subprocess(*arguments).stdout.fnmatch_lines(
        ["PASS 1 golden (zero_biases): forward only, 1 of 10 iterations, float32; too weak*bias"]
    )
    pytester.runpytest_subprocess(*arguments, "--nntr-require=backward").assert_outcomes(failed=1)
