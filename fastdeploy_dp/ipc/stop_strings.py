"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops = tuple(filter(None, stops))
        self._include = include
        self._longest = max(map(len, self._stops), default=0)
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""
        self.matched: str | None = None  # the stop string that has ended the text

    def push(self, new: str, *, armed: bool) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string ended it."""
        if not self._stops:
            return new, False
        text, seen = self._held + new, len(self._held)
        if armed:
            # The one that ends first wins, so the result does not depend on where tokens divide the text.
            # Not `find`: it can take quadratic time on a long stop string that nearly matches.
            for end in range(seen + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    self.matched = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                    self._held = ""
                    return text[: end if self._include else end - len(self.matched)], True
        safe = self._first_open_match(text)
        self._held = text[safe:]
        return text[:safe], False

    def _first_open_match(self, text: str) -> int:
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
