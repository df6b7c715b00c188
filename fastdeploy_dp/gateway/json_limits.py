"""Limits on the shape of JSON, checked before any of it is decoded.

Decoding holds the GIL, and a decoded item takes ten times the space of a short one in JSON. This check
builds no items, and looks at one slice of the text at a time, so a refusal needs almost no memory.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.gateway.api_error import ApiError

MAX_DEPTH = 64
MAX_CONTAINERS = 200_000
MAX_KEYS = 500_000
MAX_STRINGS = 1_000_000  # not counting keys
MAX_ARRAY_ITEMS = 10 << 20  # the longest context that a model has, as token ids
SLICE_BYTES = 64 << 10  # too few to exceed any limit but MAX_DEPTH

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{}:,'))


def check_json_limits(text: bytes, max_array_items: int = MAX_ARRAY_ITEMS) -> None:
    """Raises ApiError at the first slice that exceeds a limit. The text need not be valid JSON."""
    if len(text) <= SLICE_BYTES and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    depth = brackets = keys = strings = commas_in_a_row = 0
    for marks in _punctuation(text):
        opening = (marks == ord("[")) | (marks == ord("{"))
        at_bracket = opening | (marks == ord("]")) | (marks == ord("}"))
        depths = np.cumsum(np.append(depth, np.where(opening[at_bracket], 1, -1)))
        depth = depths[-1]
        if depths.max() > MAX_DEPTH:
            raise ApiError(400, f"the body nests over {MAX_DEPTH} levels")

        brackets += int(np.count_nonzero(at_bracket))
        keys += int(np.count_nonzero(marks == ord(":")))
        if brackets > 2 * MAX_CONTAINERS or keys > MAX_KEYS:
            message = f"the body has over {MAX_CONTAINERS} arrays and objects, or over {MAX_KEYS} keys"
            raise ApiError(400, f"{message}; split the request")

        strings += int(np.count_nonzero(marks == ord('"')))
        if strings - keys > MAX_STRINGS + 1:  # the slice may end between a key and its colon
            raise ApiError(400, f"the body has over {MAX_STRINGS} strings; split the request")

        # The commas between one bracket and the next. The first run began in an earlier slice.
        commas = marks == ord(",")
        ends = np.append(np.cumsum(commas)[at_bracket], np.count_nonzero(commas))
        runs = np.diff(ends, prepend=-commas_in_a_row)
        commas_in_a_row = runs[-1]
        if runs.max() >= max_array_items:
            message = f"the body has an array of over {max_array_items} items, more than a prompt can hold"
            raise ApiError(400, f"{message}; send less", code="context_length_exceeded")


def _punctuation(text: bytes) -> Iterator[NDArray[np.uint8]]:
    """For each slice: its brackets, colons and commas outside strings, and each string's closing quote."""
    backslash, in_string = b"", False
    for start in range(0, len(text), SLICE_BYTES):
        piece = (backslash + text[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        backslash = b"\\" if piece.endswith(b"\\") else b""  # it escapes the next slice's first character
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION), np.uint8)
        if marks.size:
            quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
            in_string = quoted[-1]
            if not quoted.all():
                yield marks[~quoted]
