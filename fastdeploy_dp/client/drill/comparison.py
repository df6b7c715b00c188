"""Compares the responses during a drill with reference responses that were recorded without faults."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fastdeploy_dp.client.drill.kinds import DrillRequest

# A shorter run of equal tokens could be a coincidence.
_MIN_MATCHING_TOKENS = 4
_MAX_REPORTED_FAILURES = 5


@dataclass(frozen=True)
class DrillResponse:
    request: DrillRequest
    token_ids: tuple[int, ...]
    text: str
    longest_pause: float  # in seconds, including the wait for the first token
    failure: str | None = None
    failover: str | None = None  # the header x-dp-failover
    was_interrupted: bool = False  # its rank was killed or frozen after its first output


@dataclass(frozen=True)
class ClientImpact:
    """What clients saw of one or more faults. The field names are keys of `drill --json`."""

    requests: int
    failed: int
    tokens_lost: int
    tokens_repeated: int
    changed_texts: int
    longest_pause: float
    failures: tuple[str, ...]  # the first few distinct causes


def token_shift(expected: Sequence[object], received: Sequence[object], *, same_length: bool = True) -> int:
    """The number of tokens that were repeated (positive) or lost (negative).

    Comparing lengths is not enough, because a stream that lost or repeated tokens may still stop at its token
    limit. So we find the first difference, and look for a shift that makes the rest match again. If there is
    none, the result is the difference in length. Without `same_length` it is 0, since a text that differs
    may end anywhere.
    """
    start = next((i for i, (a, b) in enumerate(zip(expected, received, strict=False)) if a != b), None)
    if start is not None:
        for shift in range(1, len(expected)):
            if _start_alike(expected[start + shift :], received[start:]):
                return -shift
            if shift <= start and _start_alike(expected[start - shift :], received[start:]):
                return shift
        if not same_length:
            return 0
    return len(received) - len(expected)


def _start_alike(one: Sequence[object], other: Sequence[object]) -> bool:
    length = min(len(one), len(other))
    return length >= _MIN_MATCHING_TOKENS and tuple(one[:length]) == tuple(other[:length])


def _shift(reference: DrillResponse, response: DrillResponse) -> int:
    """Counts words instead of tokens if the stream has no token ids."""
    if reference.token_ids:
        return token_shift(reference.token_ids, response.token_ids)
    return token_shift(reference.text.split(), response.text.split(), same_length=False)


def compare_responses(
    references: Mapping[DrillRequest, DrillResponse],
    responses: Iterable[DrillResponse],
    *,
    keeps_seeds: bool = True,
) -> ClientImpact:
    """Without `keeps_seeds`, a seeded stream may go on differently, so its text is not compared."""
    pairs = [(references[response.request], response) for response in responses]
    shifts = [_shift(reference, response) for reference, response in pairs]
    failures = [response.failure for _, response in pairs if response.failure]
    return ClientImpact(
        requests=len(pairs),
        failed=len(failures),
        tokens_lost=-sum(count for count in shifts if count < 0),
        tokens_repeated=sum(count for count in shifts if count > 0),
        changed_texts=sum(
            (reference.token_ids, reference.text) != (response.token_ids, response.text)
            for reference, response in pairs
            if not response.failure and (keeps_seeds or response.request.seed is None)
        ),
        longest_pause=max((response.longest_pause for _, response in pairs), default=0.0),
        failures=tuple(dict.fromkeys(failures))[:_MAX_REPORTED_FAILURES],
    )
