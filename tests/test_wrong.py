"""A few seeds of `make wrong`, and the measure that it rests on."""

from itertools import islice

import numpy as np
import pytest

from tools import wrong
from tools.hard_goldens import KINDS


@pytest.mark.parametrize("seed", range(5, 5 + len(KINDS)))
def test_no_port_whose_bug_moves_a_tensor_by_two_percent_passes(seed, tmp_path):
    outcomes = list(islice(wrong.wrong_ports(seed, tmp_path), 5))
    assert any(outcome.moved > wrong.FORBIDDEN for outcome in outcomes)
    assert [str(outcome) for outcome in outcomes if outcome.passed_beyond(wrong.FORBIDDEN)] == []


def test_movement_is_a_share_of_the_largest_value_and_leaves_rounding_aside():
    right = {"moved": [1.0, -4.0], "overflowed": [1.0], "rounding": [1e-8], "zero": [0.0]}
    buggy = {"moved": [2.0, -4.0], "overflowed": [np.nan], "rounding": [3e-8], "zero": [0.0]}
    exact = right | {"rounding": [1e-17]}
    runs = [{name: np.array(values) for name, values in r.items()} for r in (buggy, right, exact)]
    assert wrong.movement(*runs) == {"moved": 0.25, "overflowed": np.inf}


def test_the_target_fails_on_a_judge_that_passes_everything(monkeypatch, capfd):
    monkeypatch.setattr(wrong, "in_shares", lambda work, quotas: work(slice(None), quotas))
    assert wrong.main(3, 5) == 0
    monkeypatch.setattr(wrong, "verdict", lambda golden, arrays: "pass")
    assert wrong.main(3, 5) == 1
    assert "seed 5 (ordinary): pass with" in capfd.readouterr().out
