"""Compares answers with those that an unbroken run gave."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

# Fewer tokens than this can line up by chance.
_MIN_MATCHING_TOKENS = 4
_MAX_REPORTED_FAILURES = 5


@dataclass(frozen=True)
class DrillRequest:
    """A request with one right answer: greedy without a seed, sampled with one."""

    prompt: str
    max_tokens: int
    seed: int | None = None


@dataclass(frozen=True)
class DrillResponse:
    request: DrillRequest
    token_ids: tuple[int, ...]
    text: str
    longest_pause: float  # seconds without a token, the wait for the first included
    failure: str | None = None


@dataclass(frozen=True)
class ClientImpact:
    requests: int
    failed: int
    tokens_lost: int
    tokens_repeated: int
    changed_texts: int
    longest_pause: float
    failures: tuple[str, ...]  # the first few distinct causes


def token_shift(expected: Sequence[int], received: Sequence[int]) -> int:
    """How many tokens were repeated (above 0) or lost (below 0).

    The lengths alone cannot tell: a stream that slips may still stop at its token limit.
    """
    start = next((i for i, (a, b) in enumerate(zip(expected, received, strict=False)) if a != b), None)
    if start is not None:
        for shift in range(1, len(expected)):
            if _start_alike(expected[start + shift :], received[start:]):
                return -shift
            if shift <= start and _start_alike(expected[start - shift :], received[start:]):
                return shift
    return len(received) - len(expected)


def _start_alike(one: Sequence[int], other: Sequence[int]) -> bool:
    length = min(len(one), len(other))
    return length >= _MIN_MATCHING_TOKENS and tuple(one[:length]) == tuple(other[:length])


def compare_responses(
    references: Mapping[DrillRequest, DrillResponse], responses: Iterable[DrillResponse]
) -> ClientImpact:
    pairs = [(references[response.request], response) for response in responses]
    shifts = [token_shift(reference.token_ids, response.token_ids) for reference, response in pairs]
    failures = [response.failure for _, response in pairs if response.failure]
    return ClientImpact(
        requests=len(pairs),
        failed=len(failures),
        tokens_lost=-sum(count for count in shifts if count < 0),
        tokens_repeated=sum(count for count in shifts if count > 0),
        changed_texts=sum(
            (reference.token_ids, reference.text) != (response.token_ids, response.text)
            for reference, response in pairs
            if not response.failure
        ),
        longest_pause=max((response.longest_pause for _, response in pairs), default=0.0),
        failures=tuple(dict.fromkeys(failures))[:_MAX_REPORTED_FAILURES],
    )
