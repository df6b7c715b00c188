"""Generates a benchmark's requests from a seed."""

import random
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal

WorkloadKind = Literal["random", "shared-prefix", "multi-turn"]
Api = Literal["completions", "chat"]
Body = dict[str, object]
# Yields request bodies. The caller passes the text of each response back with `send`.
Conversation = Generator[Body, str, None]

# These words are so common that most tokenizers encode each as one token.
_WORDS = """
the of and to in is that for it as with was on be by at this have from or one had not but what all were when
we there can an your which their said if do will each about how up out them then she many some so these would
other into has more her two like him see time could no make than first been its who now people my made over
did down only way find use may water long little very after words called just where most know get through back
much before go good new write our used me man too any day same right look think also around another came come
work three word must because does part even place well such here take why things help put years different away
"""


@dataclass(frozen=True)
class Workload:
    """Describes the requests of a benchmark. The field names appear in `bench --json`.

    Prompts are text, and their lengths count words. With `vocab_size`, prompts are token ids, so their
    lengths are exact.
    """

    kind: WorkloadKind = "random"
    requests: int = 64
    prompt_tokens: int = 128  # not counting the shared prefix or earlier turns
    output_tokens: int = 128
    prefix_tokens: int = 512  # for shared-prefix
    prefixes: int = 4  # for shared-prefix
    turns: int = 4  # for multi-turn
    api: Api = "completions"
    vocab_size: int | None = None  # not for chat or multi-turn, whose prompts must be text
    allow_eos: bool = False
    seed: int = 0

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.api == "chat" else "/v1/completions"

    @property
    def requests_per_conversation(self) -> int:
        return self.turns if self.kind == "multi-turn" else 1

    def conversations(self) -> Iterator[Conversation]:
        """Each has its own random generator, so prompts do not depend on the order of the responses."""
        step = self.requests_per_conversation
        for first_request in range(0, self.requests, step):
            rng = random.Random(f"{self.seed} conversation {first_request}")
            if self.kind == "multi-turn":
                yield self._multi_turn(rng, min(step, self.requests - first_request))
            else:
                yield self._single_turn(rng)

    def _single_turn(self, rng: random.Random) -> Conversation:
        parts = [(rng, self.prompt_tokens)]
        if self.kind == "shared-prefix":
            # Pick the prefix at random. If prefixes rotated, round-robin routing could send each one to the
            # same rank every time, and look cache-aware.
            shared = random.Random(f"{self.seed} prefix {rng.randrange(self.prefixes)}")
            parts.insert(0, (shared, self.prefix_tokens))
        if self.vocab_size:
            # Avoid both ends of the vocabulary, where the special tokens are.
            ids = range(self.vocab_size // 10, self.vocab_size * 9 // 10)
            yield self._body(prompt=[token for source, n in parts for token in source.choices(ids, k=n)])
        else:
            yield self._text_body(["".join(_words(source, n) for source, n in parts)])

    def _multi_turn(self, rng: random.Random, turns: int) -> Conversation:
        history: list[str] = []
        for _ in range(turns):
            history.append(_words(rng, self.prompt_tokens))
            history.append((yield self._text_body(history)))

    def _text_body(self, history: list[str]) -> Body:
        """`history` alternates between the user's and the assistant's messages, starting with the user's."""
        if self.api == "completions":
            return self._body(prompt="".join(history))
        roles = ("user", "assistant")
        return self._body(
            messages=[{"role": roles[i % 2], "content": text} for i, text in enumerate(history)]
        )

    def _body(self, **prompt: object) -> Body:
        extension = {} if self.allow_eos else {"ignore_eos": True}
        return {**prompt, "max_tokens": self.output_tokens, "temperature": 0, **extension}


def _words(rng: random.Random, length: int) -> str:
    return " " + " ".join(rng.choices(_WORDS.split(), k=length))
