from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.launcher.controller import TICK, RunningClock
from fastdeploy_dp.launcher.groups import backoff, failures_after


def test_only_a_process_that_did_no_work_counts_against_the_budget():
    assert failures_after(2, uptime=None, has_served=False, killed=True) == 3
    assert failures_after(2, uptime=1, has_served=False, killed=False) == 3
    assert failures_after(2, uptime=1, has_served=True, killed=False) == 0
    assert failures_after(2, uptime=1, has_served=False, killed=True) == 0
    assert failures_after(2, uptime=3600, has_served=False, killed=False) == 0


@given(st.integers(1, 10**6))
def test_backoff_starts_at_once_and_grows_to_a_bound(failures):
    assert backoff(0) == 0 < backoff(failures) <= backoff(failures + 1) <= 10


def test_time_in_which_the_launcher_slept_does_not_count():
    clock = RunningClock(iter([0, TICK, 3600, 3600]).__next__)
    assert clock.now() == TICK
    assert (after_sleep := clock.now()) < 1
    assert clock.now() == after_sleep
