"""The order in which calls are run, which is the order of a golden's sections."""

from recorder.ordering import in_running_order


def test_a_branch_that_is_listed_first_is_finished_before_the_next_begins():
    needs = {"join": ["a2", "b2"], "a2": ["a1"], "a1": [], "b2": ["b1", "a1"], "b1": []}
    assert list(in_running_order(needs)) == ["a1", "a2", "b1", "b2", "join"]


def test_what_can_never_run_is_left_out():
    needs = {"hen": ["egg"], "egg": ["hen"], "late": ["hen"], "lost": ["nothing"], "free": []}
    assert list(in_running_order(needs)) == ["free"]
