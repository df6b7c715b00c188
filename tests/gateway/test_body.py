import json
import re
import tracemalloc
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.gateway import body as body_module
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import MAX_CONTAINERS, MAX_DEPTH, MAX_KEYS, MAX_STRINGS, parse_object

CONFUSING = st.text('[]{}":,\\é', max_size=8)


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


@given(
    st.lists(st.sampled_from(["\ud83d", "\ude00", "\ud7ff", "\\", "ud83d", "a"])).map("".join), st.booleans()
)
def test_half_an_emoji_becomes_a_replacement_character(text, in_capitals):
    body = json.dumps({text: text})
    if in_capitals:
        body = re.sub(r"\\\\|\\u(....)", lambda m: f"\\u{m[1].upper()}" if m[1] else m[0], body)
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_object(body.encode()) == {mended: mended}


def test_a_body_that_is_slow_to_build_is_refused():
    for value in ([[]] * MAX_CONTAINERS, dict.fromkeys(range(MAX_KEYS), 0)):
        with pytest.raises(ApiError, match="has over"):
            parse_object(json.dumps({"x": value}).encode())


def test_a_prompt_may_hold_any_amount_of_json():
    content = {"prompt": '{"a":[' * (MAX_KEYS + 1)}
    assert parse_object(json.dumps(content).encode()) == content


@given(st.lists(CONFUSING, min_size=6, max_size=12), st.integers(1, 9), st.booleans())
def test_items_are_counted_wherever_the_slices_are_cut(strings, slice_bytes, limits_strings):
    body = json.dumps({"x": strings, "y": 0}).encode()
    limits = {"MAX_STRINGS": 8} if limits_strings else {}
    with patch.multiple(body_module, SLICE_BYTES=slice_bytes, **limits):
        if len(strings) <= 8:
            assert parse_object(body, 8)["x"] == strings
        elif not limits_strings:
            with pytest.raises(ApiError, match="array of over 8 items"):
                parse_object(body, 8)
        elif len(strings) > 9:  # one more may pass for a key
            with pytest.raises(ApiError, match="over 8 strings"):
                parse_object(body)


@pytest.mark.parametrize(
    ("item", "count", "end", "problem"),
    [
        (b'"ab",', 6_500_000, b"0]}", "strings"),
        (b"[],", 10_000_000, b"0]}", "arrays and objects"),
        (b"0,", 16_000_000, b"0]}", "an array of over"),
        (b"1000,", 2_000_000, b"", "not JSON"),
    ],
)
def test_a_refusal_builds_no_items(item, count, end, problem):
    body = b'{"x":[' + item * count + end
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match=problem):
            parse_object(body)
        assert tracemalloc.get_traced_memory()[1] < len(body) / 4
    finally:
        tracemalloc.stop()


def test_the_largest_real_requests_are_within_the_limits():
    def array(item, count):
        return b"[%b]" % ((item + b",") * count)[:-1]

    for value in (
        array(array(b"7", 8000), 2048),  # an embedding batch that fills the default size of a body
        array(b"7", 1 << 23),
        array(b'"a document"', MAX_STRINGS),
        array(b'{"role":"user","content":"Hi"}', MAX_CONTAINERS - 2),
    ):
        body_module.check_json_limits(b'{"input":%b}' % value)
