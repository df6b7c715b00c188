"""A policy takes each candidate's open sequences and a turn counter, and returns a candidate's index."""

from collections.abc import Callable, Sequence

Policy = Callable[[Sequence[float], int], int]


def round_robin(loads: Sequence[float], turn: int) -> int:
    return turn % len(loads)


def least_load(loads: Sequence[float], turn: int) -> int:
    """Ties go round by turn, so that a light load still reaches every rank."""
    least = min(loads)
    tied = [index for index, load in enumerate(loads) if load == least]
    return tied[turn % len(tied)]


POLICIES: dict[str, Policy] = {"least-load": least_load, "round-robin": round_robin}
