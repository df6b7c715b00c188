"""Which tokens a request's grammar allows next.

That depends only on the grammar and the tokens so far, so another rank finds the same. It is worked out
on side threads while the model runs, so a slow grammar holds up no request that is without one.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from fastdeploy_dp.errors import ConfigError

Mask = NDArray[np.bool_]

KEPT_GRAMMARS = 8


class GrammarError(Exception):
    """The request cannot go on, here or on any other rank."""


class _Vocabulary:
    """A tokenizer as llguidance reads it. Its own loader would bar `<think>` and the like from text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos: frozenset[int]) -> None:
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        self.eos_token_id = min(eos)
        self.special_token_ids = [token for token in tokenizer.special_ids | eos if token < size]
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class Grammars:
    def __init__(self, folder: Path, vocab_size: int, eos: frozenset[int]) -> None:
        self.eos = frozenset(token for token in eos if token < vocab_size)
        # Two threads, so that grammars under way do not wait for a new one to compile.
        self.starter = ThreadPoolExecutor(1, "grammar-start")
        self.stepper = ThreadPoolExecutor(1, "grammar-step")
        self.compiled = lru_cache(KEPT_GRAMMARS)(self._compile)
        self._folder = folder
        self._vocab_size = vocab_size

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Made at first use: it costs a rank tens of megabytes."""
        if not self.eos:
            raise GrammarError("this model names no end token")
        try:
            vocabulary = _Vocabulary(Tokenizer(self._folder), self._vocab_size, self.eos)
            return LLTokenizer(TokenizerWrapper(vocabulary))
        except (ConfigError, ValueError) as error:
            raise GrammarError(str(error)) from None

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


class Constraint:
    """One sequence's place in its grammar. `mask` is for its next token, and may raise GrammarError."""

    def __init__(self, grammars: Grammars, grammar: str, output: list[int]) -> None:
        self._grammars = grammars
        self.mask: Future[Mask] = grammars.starter.submit(self._start, grammar, output)

    def advance(self, token: int) -> None:
        self.mask = self._grammars.stepper.submit(self._after, [token])

    def _start(self, grammar: str, output: list[int]) -> Mask:
        self._matcher = self._grammars.compiled(grammar).deep_copy()
        return self._after(output)

    def _after(self, tokens: list[int]) -> Mask:
        matcher = self._matcher
        matcher.consume_tokens(tokens)
        allowed: Mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
        allowed[list(self._grammars.eos)] = matcher.is_accepting()
        if matcher.is_error() or not allowed.any():
            raise GrammarError(matcher.get_error().partition("\n")[0][:200] or "no token fits it")
        return allowed
