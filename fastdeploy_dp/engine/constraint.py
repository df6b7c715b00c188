"""Structured output: which tokens a request's grammar allows next.

The mask of allowed tokens depends only on the grammar and the output so far, so a request that moves to
another rank gets the same masks there. Masks are computed on other threads while the model runs, so a slow
grammar does not delay requests that have none.

llguidance and the tokenizer are imported at the first grammar, which many ranks never see.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.errors import ConfigError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from fastdeploy_dp.checkpoint.tokenizer import Tokenizer

TokenMask = NDArray[np.bool_]  # for each token of the vocabulary, whether it is allowed

CACHED_GRAMMARS = 8


class GrammarError(Exception):
    """The request's grammar cannot be followed any further, on this rank or any other."""


class _Vocabulary:
    """Our tokenizer in the form that llguidance reads.

    llguidance's own loader would treat added tokens such as `<think>` as special, and forbid them in text.
    """

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer", size: int, eos: frozenset[int]) -> None:
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        self.eos_token_id = min(eos)
        special = tokenizer.special_ids.difference(tokenizer.format_ids) | eos
        self.special_token_ids = [token for token in special if token < size]
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class GrammarCompiler:
    """Compiles and caches an engine's grammars, and owns the threads that compute their masks."""

    def __init__(self, folder: Path, vocab_size: int, eos: frozenset[int]) -> None:
        self.eos = frozenset(token for token in eos if token < vocab_size)
        # Separate threads, so that running requests do not wait while a new grammar compiles.
        self.compile_thread = ThreadPoolExecutor(1, "grammar-compile")
        self.mask_thread = ThreadPoolExecutor(1, "grammar-mask")
        self.compiled = lru_cache(CACHED_GRAMMARS)(self._compile)
        self.folder = folder
        self._vocab_size = vocab_size

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        """Built at first use, because it costs a rank tens of megabytes."""
        from llguidance import LLTokenizer, TokenizerWrapper

        from fastdeploy_dp.checkpoint.tokenizer import Tokenizer

        if not self.eos:
            raise GrammarError("this model names no end token")
        try:
            vocabulary = _Vocabulary(Tokenizer(self.folder), self._vocab_size, self.eos)
            return LLTokenizer(TokenizerWrapper(vocabulary))
        except (ConfigError, ValueError) as error:
            raise GrammarError(str(error)) from None

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


class Constraint:
    """One sequence's position in its grammar.

    `mask` is the future mask for the sequence's next token. Its result may raise GrammarError.
    """

    def __init__(self, grammars: GrammarCompiler, grammar: str, output: list[int]) -> None:
        self._grammars = grammars
        self.mask: Future[TokenMask] = grammars.compile_thread.submit(self._start, grammar, output)

    def advance(self, token: int) -> None:
        self.mask = self._grammars.mask_thread.submit(self._mask_after, [token])

    def _start(self, grammar: str, output: list[int]) -> TokenMask:
        self._matcher = self._grammars.compiled(grammar).deep_copy()
        return self._mask_after(output)

    def _mask_after(self, tokens: list[int]) -> TokenMask:
        matcher = self._matcher
        matcher.consume_tokens(tokens)
        allowed: TokenMask = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
        allowed[list(self._grammars.eos)] = matcher.is_accepting()
        if matcher.is_error() or not allowed.any():
            raise GrammarError(matcher.get_error().partition("\n")[0][:200] or "it allows no next token")
        return allowed
