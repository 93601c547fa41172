"""`--export FILE.h`."""

import shutil

import numpy as np
import pytest

import nntr
from tests.support import GOLDENS, assert_refused, copy_golden, run

STREAM = GOLDENS / "inference/gru_stream.info"


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_header_compiles_whatever_the_names_and_holds_the_exact_values(tmp_path):
    golden = copy_golden(STREAM, tmp_path)
    ini = golden.with_suffix(".ini")
    ini.write_text(ini.read_text().replace("[gru]", "[1 gr-ü/.]"), encoding="utf-8")
    run("nntr", "inspect", golden, "--export", tmp_path / "my *net.h", check=True)
    (tmp_path / "dump.c").write_text(
        '#include <stdio.h>\n#include "my *net.h"\nint main(void) {'
        "fwrite(my_net_input_input, sizeof my_net_input_input, 1, stdout);"
        "fwrite(my_net_n1_gr_weight_hh, sizeof my_net_n1_gr_weight_hh, 1, stdout);"
        "return MY_NET_CALLS; }"
    )
    run("cc", "-Wall", "-Werror", "-Wno-unused", "dump.c", "-o", "dump", cwd=tmp_path, check=True)
    done, trace = run(tmp_path / "dump", text=False), nntr.load(STREAM)
    x = np.concatenate([trace[f"{n}/input/output"] for n in range(trace.iterations)], axis=2)
    assert done.stdout == x.tobytes() + trace["initial/gru/weight_hh"].tobytes()
    assert done.returncode == trace.iterations


def test_a_header_replaces_only_an_earlier_export(tmp_path):
    own = tmp_path / "model.h"
    own.write_text("int mine;")
    assert_refused(run("nntr", "inspect", STREAM, "--export", own), "model.h", "--force")
    for flags in (["--force"], []):
        assert run("nntr", "inspect", STREAM, "--export", own, *flags).returncode == 0
