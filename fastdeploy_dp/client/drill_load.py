"""Keeps a number of streams running, each with a known right answer."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import cycle

from fastdeploy_dp.client.drill_comparison import Answer, Question
from fastdeploy_dp.client.streams import StreamClient
from fastdeploy_dp.errors import OperationError

# Without it, a dead port would be asked thousands of times a second.
_PAUSE_AFTER_FAILURE = 0.2
_PROMPTS = (
    "The lighthouse keeper wrote:",
    "To bake bread, first",
    "Rivers bend because",
    "Grüße aus 東京! Today",
)


def make_questions(max_tokens: int) -> list[Question]:
    """Greedy and seeded ones, of different lengths so that streams do not all end at once."""
    kinds = [(prompt, seed) for number, prompt in enumerate(_PROMPTS, 1) for seed in (None, number)]
    return [
        Question(prompt, max_tokens - number * max_tokens // (2 * len(kinds)), seed)
        for number, (prompt, seed) in enumerate(kinds)
    ]


async def record_references(
    client: StreamClient, questions: Sequence[Question], *, at_once: int
) -> dict[Question, Answer]:
    """The answers of an unharmed deployment. Raises OperationError unless all are whole."""
    references = {}
    for start in range(0, len(questions), at_once):
        for answer in await asyncio.gather(*map(client.ask, questions[start : start + at_once])):
            if answer.failure and answer.failure.startswith("HTTP 401"):
                raise OperationError("the deployment wants its API key; set FD_DP_API_KEY")
            if answer.failure or len(answer.token_ids) != answer.question.max_tokens:
                cause = answer.failure or "it had the wrong number of tokens"
                raise OperationError(f"a request failed before any harm was done: {cause}")
            references[answer.question] = answer
    return references


class SteadyLoad:
    """Runs inside `async with`; leaving the block abandons the streams that are still open."""

    def __init__(self, client: StreamClient, questions: Sequence[Question], streams: int) -> None:
        self._client = client
        self._questions: Iterator[Question] = cycle(questions)
        self._streams = streams
        self._open: set[asyncio.Task[None]] = set()
        self._answers: list[Answer] = []
        self._running = False

    async def __aenter__(self) -> "SteadyLoad":
        self._running = True
        for _ in range(self._streams):
            self._begin()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._running = False
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)

    async def collect(self) -> list[Answer]:
        """Waits for the streams that are open now, and returns all answers since the last call."""
        await asyncio.gather(*self._open)
        answers, self._answers = self._answers, []
        return answers

    async def finish(self) -> list[Answer]:
        """As `collect`, but no new stream begins."""
        self._running = False
        return await self.collect()

    def _begin(self) -> None:
        task = asyncio.create_task(self._stream(next(self._questions)))
        self._open.add(task)

    async def _stream(self, question: Question) -> None:
        answer = await self._client.ask(question)
        self._answers.append(answer)
        if answer.failure:
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        # Not a done callback: a stream that raised stays in the set, so `collect` raises its error.
        self._open.discard(asyncio.current_task())
        if self._running:
            self._begin()
