from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.launcher.policy import WATCH_INTERVAL, Silence, backoff, strikes_after


def test_only_lives_that_came_to_nothing_count_against_the_budget():
    assert strikes_after(2, uptime=None, has_served=False, killed=True) == 3
    assert strikes_after(2, uptime=1, has_served=False, killed=False) == 3
    assert strikes_after(2, uptime=1, has_served=True, killed=False) == 0
    assert strikes_after(2, uptime=1, has_served=False, killed=True) == 0
    assert strikes_after(2, uptime=3600, has_served=False, killed=False) == 0


@given(st.integers(1, 10**6))
def test_backoff_starts_at_once_and_grows_to_a_bound(strikes):
    assert backoff(0) == 0 < backoff(strikes) <= backoff(strikes + 1) <= 10


def test_time_in_which_the_watcher_slept_is_not_silence():
    silence = Silence(last_look=0)
    assert silence.look(WATCH_INTERVAL) == WATCH_INTERVAL
    assert silence.look(3600) < 1
    silence.heard(3600)
    assert silence.look(3600) == 0
