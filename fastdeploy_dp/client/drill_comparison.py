"""Compares answers with those that an unbroken run gave."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

# Fewer tokens than this can line up by chance.
_CONVINCING = 4
_KEPT_FAILURES = 5


@dataclass(frozen=True)
class Question:
    """A request with one right answer: greedy without a seed, sampled with one."""

    prompt: str
    max_tokens: int
    seed: int | None = None


@dataclass(frozen=True)
class Answer:
    question: Question
    token_ids: tuple[int, ...]
    text: str
    longest_pause: float  # seconds without a token, the wait for the first included
    failure: str | None = None


@dataclass(frozen=True)
class Tally:
    requests: int
    failed: int
    tokens_lost: int
    tokens_repeated: int
    changed_texts: int
    longest_pause: float
    failures: tuple[str, ...]  # the first few distinct causes


def slip(expected: Sequence[int], received: Sequence[int]) -> int:
    """How many tokens were repeated (above 0) or lost (below 0).

    The lengths alone cannot tell: a stream that slips may still stop at its token limit.
    """
    start = next((i for i, (a, b) in enumerate(zip(expected, received, strict=False)) if a != b), None)
    if start is not None:
        for shift in range(1, len(expected)):
            if _line_up(expected[start + shift :], received[start:]):
                return -shift
            if shift <= start and _line_up(expected[start - shift :], received[start:]):
                return shift
    return len(received) - len(expected)


def _line_up(one: Sequence[int], other: Sequence[int]) -> bool:
    length = min(len(one), len(other))
    return length >= _CONVINCING and tuple(one[:length]) == tuple(other[:length])


def tally(references: Mapping[Question, Answer], answers: Iterable[Answer]) -> Tally:
    pairs = [(references[answer.question], answer) for answer in answers]
    slips = [slip(reference.token_ids, answer.token_ids) for reference, answer in pairs]
    failures = [answer.failure for _, answer in pairs if answer.failure]
    return Tally(
        requests=len(pairs),
        failed=len(failures),
        tokens_lost=-sum(count for count in slips if count < 0),
        tokens_repeated=sum(count for count in slips if count > 0),
        changed_texts=sum(
            (reference.token_ids, reference.text) != (answer.token_ids, answer.text)
            for reference, answer in pairs
            if not answer.failure
        ),
        longest_pause=max((answer.longest_pause for _, answer in pairs), default=0.0),
        failures=tuple(dict.fromkeys(failures))[:_KEPT_FAILURES],
    )
