from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_dp.ipc.sse import EVENT_END, EventTooLarge, SseParser, event_data

thorough = settings(max_examples=300)
LINE_ENDINGS = st.sampled_from([b"\n", b"\r\n", b"\r"])
VALUES = st.binary(max_size=8).map(lambda value: value.translate(None, b"\r\n"))
# Few different pieces, so that runs of line endings and near misses of "data:" are common.
NOISE = st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", b"data", b":", b" ", b"x"]), max_size=40).map(
    b"".join
)
CUTS = st.lists(st.integers(0, 120), max_size=30)


def parse(stream, cuts=(), **options):
    """Feeds the stream in chunks, some of them empty. Returns its events and its unfinished end."""
    parser = SseParser(**options)
    chunks = [stream[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    return [event for chunk in chunks for event in parser.feed(chunk)], parser.finish()


def parse_line_by_line(stream):
    """The slow and obvious way, as a reference."""
    events, lines = [], []
    for line in stream.splitlines():
        if line:
            lines.append(line)
        elif lines:
            events.append(b"\n".join(lines))
            lines = []
    return events, b"\n".join(lines)


@thorough
@given(NOISE, CUTS)
def test_any_bytes_in_any_chunks_give_the_events_of_the_reference(stream, cuts):
    assert parse(stream, cuts) == parse(stream, range(len(stream))) == parse_line_by_line(stream)


@thorough
@given(st.lists(st.lists(VALUES, min_size=1, max_size=3), max_size=5), LINE_ENDINGS, CUTS, st.data())
def test_data_survives_comments_other_fields_and_any_line_ending(payloads, ending, cuts, draws):
    others = st.lists(
        st.sampled_from([b": waiting", b":data: no", b"event: data", b"database: 1"]), max_size=2
    )
    stream = b""
    for values in payloads:
        for value in values:
            stream += b"".join(line + ending for line in [*draws.draw(others), b"data: " + value])
        stream += ending * draws.draw(st.integers(1, 3))
    events, rest = parse(stream, cuts)
    assert ([event_data(event) for event in events], rest) == ([b"\n".join(each) for each in payloads], b"")


@given(NOISE)
def test_forwarded_events_parse_the_same_again(stream):
    events, _ = parse(stream)
    assert parse(b"".join(event + EVENT_END for event in events)) == (events, b"")


@thorough
@given(NOISE, CUTS, st.integers(-1, 1))
def test_the_limit_applies_to_each_event_however_it_arrives(stream, cuts, margin):
    events, rest = parse_line_by_line(stream)
    longest = max(map(len, [*events, rest]))
    limit = max(longest + margin, 0)
    if longest > limit:
        with pytest.raises(EventTooLarge):
            parse(stream, cuts, max_event_bytes=limit)
    else:
        assert parse(stream, cuts, max_event_bytes=limit) == (events, rest)


@pytest.mark.parametrize("end", [b"\n\n", b"\r\n\r\n", b"\r\r"])
def test_an_event_is_returned_without_waiting_for_the_next(end):
    assert SseParser().feed(b"data: 1" + end) == [b"data: 1"]


@pytest.mark.parametrize(
    ("event", "data"),
    [
        (b"data:1", b"1"),
        (b"data:  1 ", b" 1 "),
        (b"data: a: b", b"a: b"),
        (b"data: 1\ndata\ndata: 2", b"1\n\n2"),
        (b"\xef\xbb\xbfdata: 1", b"1"),
        (b": waiting", b""),
        (b"event: ping", b""),
        (b"", b""),
    ],
)
def test_the_data_of_an_event(event, data):
    assert event_data(event) == data
