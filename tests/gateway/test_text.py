import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.checkpoint.tokenizer import Detokenizer, Tokenizer
from fastdeploy_dp.ipc.stop_strings import StopMatcher
from harness.tiny_models import EOS


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@given(st.text())
def test_a_character_split_over_tokens_comes_out_whole(tokenizer, text):
    detokenizer = Detokenizer(tokenizer, skip_special=True, starts_text=True)
    assert [part for byte in text.encode() if (part := detokenizer.push(byte))] == list(text)
    assert detokenizer.flush() == ""


@given(st.binary())
def test_broken_utf8_reads_as_if_decoded_at_once(tokenizer, data):
    detokenizer = Detokenizer(tokenizer, skip_special=True, starts_text=False)
    assert "".join(map(detokenizer.push, data)) + detokenizer.flush() == data.decode(errors="replace")


@pytest.mark.parametrize(("skip", "text"), [(True, ""), (False, "<|im_end|>")])
def test_special_tokens_show_only_on_request(tokenizer, skip, text):
    assert Detokenizer(tokenizer, skip_special=skip, starts_text=False).push(EOS) == text


def cut_at_first_stop(text, stops, include):
    for end in range(1, len(text) + 1):
        if lengths := [len(stop) for stop in stops if stop and text[:end].endswith(stop)]:
            return text[: end if include else end - max(lengths)], True
    return text, False


@given(st.lists(st.text("abé", max_size=4)), st.lists(st.text("abé", max_size=5), max_size=4), st.booleans())
def test_a_stop_cuts_at_the_same_place_however_tokens_divide_the_text(parts, stops, include):
    matcher, sent, stopped = StopMatcher(stops, include=include), "", False
    for part in parts:
        safe, stopped = matcher.push(part, armed=True)
        sent += safe
        if stopped:
            break
    assert (sent + matcher.flush(), stopped) == cut_at_first_stop("".join(parts), stops, include)


def test_only_what_may_become_a_stop_is_held_back():
    matcher = StopMatcher(["END"], include=False)
    assert matcher.push("the EN", armed=True) == ("the ", False)
    assert matcher.push("TRY", armed=True) == ("ENTRY", False)


def test_a_stop_that_came_too_early_does_not_count_later():
    matcher = StopMatcher(["ab", "a long one"], include=False)
    early, _ = matcher.push("ab", armed=False)
    late, stopped = matcher.push("c", armed=True)
    assert (early + late, stopped) == ("abc", False)
