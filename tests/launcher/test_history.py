from itertools import pairwise

from msgspec.structs import replace

from fastdeploy_dp.ipc.control import ApiServerInfo, Member, Membership
from fastdeploy_dp.launcher.membership import KEPT_EVENTS, record_events

READY = Member(0, "mixed", "ready", ("0",), 0, 1, 0, 0, None, None, "host-8000", 0)


def membership(*members):
    return Membership(0, "serving", list(members), [ApiServerInfo(1, 8000, 0)], {})


def told(*memberships):
    history = []
    for old, new in pairwise(memberships):
        record_events(history, old, new, 0.0)
    return [(event.level, event.text) for event in history]


def told_of_rank(*changes):
    member, history = READY, [membership(READY)]
    for change in changes:
        history.append(membership(member := replace(member, **change)))
    return told(*history)


def test_a_crash_is_one_event_that_gains_the_last_words():
    assert told_of_rank(
        {"state": "restarting", "crashes": 1, "last_error": "exited"},
        {"last_error": "exited: out of memory"},
        {"restarts": 1},
        {"state": "ready"},
    ) == [("error", "exited: out of memory"), ("info", "is ready again")]


def test_a_crash_is_told_although_the_states_between_were_skipped():
    news = told_of_rank({"crashes": 1, "restarts": 1, "last_error": "exited"})
    assert news == [("error", "exited"), ("info", "is ready again")]


def test_a_later_trouble_does_not_rewrite_a_crash():
    news = told_of_rank(
        {"state": "restarting", "crashes": 1, "last_error": "exited"},
        {"last_error": "is on node 1, which has gone silent"},
    )
    assert news == [("error", "exited"), ("error", "is on node 1, which has gone silent")]


def test_a_planned_restart_is_no_error():
    news = told_of_rank({"state": "draining"}, {"state": "restarting"}, {"state": "ready", "restarts": 1})
    assert news == [("info", "is draining"), ("info", "stopped as planned"), ("info", "is ready again")]


def test_a_rank_that_goes_without_draining_was_lost():
    assert told(membership(READY), membership()) == [("error", "was lost with its launcher host-8000")]
    assert told(membership(replace(READY, state="draining")), membership()) == [("info", "left")]


def test_only_the_latest_are_kept():
    news = told_of_rank(*({"crashes": n, "last_error": f"crash {n}"} for n in range(1, 2 * KEPT_EVENTS)))
    assert len(news) == KEPT_EVENTS and news[-1] == ("error", f"crash {2 * KEPT_EVENTS - 1}")
