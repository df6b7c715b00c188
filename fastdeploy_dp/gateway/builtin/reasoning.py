"""Splits a model's reasoning from the rest of its answer.

The parser's state lives in the API server, so an answer that moves to another rank keeps its place.
"""

from enum import Enum, auto

from fastdeploy_dp.checkpoint.answer_formats import CLOSING_TAG, OPENING_TAG, SPACES


class Phase(Enum):
    """Where an answer stands. It only moves down this list."""

    UNDECIDED = auto()  # the model may still open a think block
    REASONING = auto()
    CONTENT = auto()


def first_phase(prompt: str, continued: str) -> Phase:
    """The phase in which a prompt leaves the model. `continued` is the text of a message that it continues.

    Only the end of the prompt counts, since an earlier message may quote the tags.
    """
    if continued.strip(SPACES):
        is_open = continued.lstrip(SPACES).startswith(OPENING_TAG) and CLOSING_TAG not in continued
        return Phase.REASONING if is_open else Phase.CONTENT
    ending = prompt.rstrip(SPACES)
    if ending.endswith(OPENING_TAG):
        return Phase.REASONING
    return Phase.CONTENT if ending.endswith(CLOSING_TAG) else Phase.UNDECIDED


class ReasoningParser:
    """Drops the tags and the spaces around them. The result does not depend on how the text is divided."""

    def __init__(self, phase: Phase, *, starts_text: bool) -> None:
        self._phase = phase
        self._skips_spaces = starts_text
        self._held = ""
        self._uncounted_tokens = 0

    @property
    def is_done(self) -> bool:
        """Whether all further text is content, and will be returned as it is."""
        return self._phase is Phase.CONTENT and not self._skips_spaces

    def read(self, text: str, *, last: bool) -> tuple[str, str, int]:
        """Takes one token's text, and returns the reasoning and the content that later text cannot change.

        The third value is the number of tokens that are now known to be in the think block, tags included.
        """
        self._uncounted_tokens += 1
        reasoning, tokens = "", 0
        rest, self._held = self._held + text, ""
        if self._phase is Phase.UNDECIDED:
            rest = self._read_opening(self._without_leading_spaces(rest), last)
        if self._phase is Phase.REASONING:
            tokens, self._uncounted_tokens = self._uncounted_tokens, 0
            reasoning, rest = self._read_reasoning(self._without_leading_spaces(rest), last)
        return reasoning, self._without_leading_spaces(rest), tokens

    def _read_opening(self, text: str, last: bool) -> str:
        if text.startswith(OPENING_TAG):
            self._phase, self._skips_spaces = Phase.REASONING, True
            return text.removeprefix(OPENING_TAG)
        if OPENING_TAG.startswith(text) and not last:
            self._held = text
            return ""
        self._phase = Phase.CONTENT
        return text

    def _read_reasoning(self, text: str, last: bool) -> tuple[str, str]:
        """Returns the reasoning, and the text that follows the closing tag."""
        reasoning, tag, rest = text.partition(CLOSING_TAG)
        if tag:
            self._phase, self._skips_spaces = Phase.CONTENT, True
        elif not last and (start := text.rfind(CLOSING_TAG[0])) >= 0 and CLOSING_TAG.startswith(text[start:]):
            reasoning = text[:start]
        reasoning = reasoning.rstrip(SPACES)
        if not tag:
            self._held = text[len(reasoning) :]
        return reasoning, rest

    def _without_leading_spaces(self, text: str) -> str:
        if self._skips_spaces:
            text = text.lstrip(SPACES)
            self._skips_spaces = not text
        return text
