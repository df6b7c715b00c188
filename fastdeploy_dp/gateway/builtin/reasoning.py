"""Splits a model's reasoning from the rest of its answer.

The parser's state lives in the API server, so an answer that moves to another rank keeps its place.
"""

from enum import Enum, auto

from fastdeploy_dp.checkpoint.answer_formats import ANSWER_TAGS, CLOSING_TAG, OPENING_TAG, SPACES, TAGS


class Phase(Enum):
    """Where an answer begins."""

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

    def __init__(self, phase: Phase, *, starts_text: bool, has_answer_tags: bool = False) -> None:
        # The tags of each block that is open or may yet open, in their order.
        self._blocks = [TAGS] * (phase is not Phase.CONTENT) + [ANSWER_TAGS] * has_answer_tags
        self._is_open = phase is Phase.REASONING
        self._skips_spaces = starts_text
        self._held = ""
        self._uncounted_tokens = 0

    @property
    def is_done(self) -> bool:
        """Whether all further text is content, and will be returned as it is."""
        return not (self._blocks or self._skips_spaces)

    def read(self, text: str, *, last: bool) -> tuple[str, str, int]:
        """Takes one token's text, and returns the reasoning and the content that later text cannot change.

        The third value is the number of tokens that are now known to be in the think block, tags included.
        """
        self._uncounted_tokens += 1
        reasoning, content, tokens = "", "", 0
        rest, self._held = self._held + text, ""
        for tags in list(self._blocks):
            if not self._is_open:
                rest = self._read_opening(tags[0], self._without_leading_spaces(rest), last)
            if self._is_open and tags is TAGS:
                tokens, self._uncounted_tokens = self._uncounted_tokens, 0
                reasoning, rest = self._read_block(tags[1], self._without_leading_spaces(rest), last)
            elif self._is_open:
                content, rest = self._read_block(tags[1], self._without_leading_spaces(rest), last)
            if tags in self._blocks:
                break
        return reasoning, content + self._without_leading_spaces(rest), tokens

    def _read_opening(self, opening: str, text: str, last: bool) -> str:
        if text.startswith(opening):
            self._is_open = self._skips_spaces = True
            return text.removeprefix(opening)
        if opening.startswith(text) and not last:
            self._held = text
            return ""
        del self._blocks[0]
        return text

    def _read_block(self, closing: str, text: str, last: bool) -> tuple[str, str]:
        """Returns the text before the closing tag, and the text after it."""
        inside, tag, rest = text.partition(closing)
        if tag:
            del self._blocks[0]
            self._is_open, self._skips_spaces = False, True
        elif not last and (start := text.rfind(closing[0])) >= 0 and closing.startswith(text[start:]):
            inside = text[:start]
        inside = inside.rstrip(SPACES)
        if not tag:
            self._held = text[len(inside) :]
        return inside, rest

    def _without_leading_spaces(self, text: str) -> str:
        if self._skips_spaces:
            text = text.lstrip(SPACES)
            self._skips_spaces = not text
        return text
