import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import MAX_CONTAINERS, MAX_DEPTH, MAX_KEYS, parse_object

CONFUSING = st.text('[]{}":\\é', max_size=8)


@given(st.lists(st.tuples(CONFUSING, st.booleans()), min_size=MAX_DEPTH - 2, max_size=MAX_DEPTH + 2))
def test_nesting_is_counted_outside_strings_only(levels):
    value = 0
    for text, is_list in levels:
        value = [text, value] if is_list else {text: value}
    body = json.dumps({"x": value}).encode()
    if len(levels) < MAX_DEPTH:
        assert parse_object(body) == {"x": value}
    else:
        with pytest.raises(ApiError, match="nests"):
            parse_object(body)


@given(st.binary() | st.text('[]{}":,\\1', max_size=300).map(str.encode))
def test_any_bytes_are_parsed_or_refused(body):
    with suppress(ApiError):
        assert isinstance(parse_object(body), dict)


def test_a_body_that_is_slow_to_build_is_refused():
    for value in ([[]] * MAX_CONTAINERS, dict.fromkeys(range(MAX_KEYS), 0)):
        with pytest.raises(ApiError, match="has over"):
            parse_object(json.dumps({"x": value}).encode())


def test_a_prompt_may_hold_any_amount_of_json():
    content = {"prompt": '{"a":[' * (MAX_KEYS + 1)}
    assert parse_object(json.dumps(content).encode()) == content
