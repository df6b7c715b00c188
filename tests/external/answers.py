"""Assembles a stream's events as a client would, and checks that they read as one answer."""

from collections import defaultdict


def assemble(events):
    """A dict for each choice."""
    assert len({(event["id"], event.get("model")) for event in events}) == 1
    pieces = defaultdict(list)
    for event in events:
        for choice in event["choices"]:
            pieces[choice["index"]].append(choice)
    assert sorted(pieces) == list(range(len(pieces)))
    return [_assemble_choice(pieces[index]) for index in sorted(pieces)]


def _assemble_choice(pieces):
    deltas = [piece.get("delta", piece) for piece in pieces]
    assert sum(bool(delta.get("role")) for delta in deltas) == ("delta" in pieces[0])
    assert not any(piece.get("finish_reason") for piece in pieces[:-1])

    def joined(*names):
        return "".join(delta.get(name) or "" for delta in deltas for name in names)

    calls = defaultdict(list)
    for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
        calls[call["index"]].append(call)
    ids = [part["id"] for parts in calls.values() for part in parts if part.get("id")]
    assert list(calls) == list(range(len(calls))) and len(ids) == len(set(ids)) == len(calls)
    return {
        "reasoning": joined("reasoning", "reasoning_content"),
        "content": joined("content", "text"),
        "calls": [
            tuple(
                "".join(part["function"].get(name) or "" for part in parts) for name in ("name", "arguments")
            )
            for parts in calls.values()
        ],
        "scored": [
            token["token"] for piece in pieces for token in (piece.get("logprobs") or {}).get("content") or ()
        ],
        "finish": pieces[-1]["finish_reason"],
    }
