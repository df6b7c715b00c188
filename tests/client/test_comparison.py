import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_dp.client.drill_streams import (
    ClientImpact,
    DrillRequest,
    DrillResponse,
    compare_responses,
    token_shift,
)

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
TOKENS = tuple(range(40))
REQUEST = DrillRequest("a", 40)


def response(token_ids=TOKENS, text="text", pause=0.1, failure=None):
    return DrillResponse(REQUEST, token_ids, text, pause, failure)


@quick
@given(st.integers(0, 25), st.integers(1, 10))
def test_lost_tokens_are_counted_even_if_the_stream_runs_to_its_limit(at, count):
    received = TOKENS[:at] + TOKENS[at + count :]
    assert (
        token_shift(TOKENS, received)
        == token_shift(TOKENS, received + tuple(range(100, 100 + count)))
        == -count
    )


@quick
@given(st.integers(10, 35), st.integers(1, 10))
def test_repeated_tokens_are_counted_even_if_the_stream_stops_at_its_limit(at, count):
    received = TOKENS[:at] + TOKENS[at - count :]
    assert token_shift(TOKENS, received) == token_shift(TOKENS, received[:40]) == count


@quick
@given(st.lists(st.integers(0, 2), max_size=12), st.lists(st.integers(0, 2), max_size=12))
def test_any_difference_at_all_shows(expected, received):
    seen = compare_responses({REQUEST: response(tuple(expected))}, [response(tuple(received))])
    assert seen.changed_texts == (expected != received)
    if expected == received:
        assert (seen.tokens_lost, seen.tokens_repeated) == (0, 0)


@pytest.mark.parametrize(
    ("received", "count"),
    [
        ((), -40),
        (TOKENS[:38], -2),
        ((*TOKENS, 39), 1),
        ((*TOKENS[:5], *TOKENS[6:20], *TOKENS[21:]), -2),
        ((*TOKENS[:20], *range(100, 120)), 0),
        ((*TOKENS[:39], 3), 0),
    ],
    ids=["nothing", "cut", "last twice", "two gaps", "another text", "chance match"],
)
def test_where_no_single_shift_explains_it_the_lengths_decide(received, count):
    assert token_shift(TOKENS, received) == count


def test_the_comparison_adds_up_each_kind_of_loss():
    responses = [
        response(),
        response(text="tex\ufffd", pause=2.5),
        response(TOKENS[:10] + TOKENS[11:]),
        response(TOKENS[:10] + TOKENS[8:]),
        response(TOKENS[:30], failure="cut"),
        response(failure="cut"),
    ]
    assert compare_responses({REQUEST: response()}, responses) == ClientImpact(
        requests=6,
        failed=2,
        tokens_lost=11,
        tokens_repeated=2,
        changed_texts=3,
        longest_pause=2.5,
        failures=("cut",),
    )
