"""The ids of our responses differ in form from an engine's own. An item's id includes its response's."""

import re
import secrets

_RESPONSE = re.compile(r"resp_dp[0-9a-f]{32}")
_ITEM = re.compile(r"[a-z]+_(dp[0-9a-f]{32})([0-9]{1,9})")


def new_response_id() -> str:
    return f"resp_dp{secrets.token_hex(16)}"


def is_our_response(response_id: object) -> bool:
    return isinstance(response_id, str) and _RESPONSE.fullmatch(response_id) is not None


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def place_of_item(item: str) -> tuple[str, int] | None:
    """The id of its response, and its index in that response's output. None if the item is not ours."""
    return (f"resp_{found[1]}", int(found[2])) if (found := _ITEM.fullmatch(item)) else None
