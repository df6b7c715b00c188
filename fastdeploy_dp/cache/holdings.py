"""Which prefixes a rank holds, in any tier, and what API servers have not yet been told of that."""

from collections import Counter


class Holdings:
    def __init__(self) -> None:
        self._copies: Counter[bytes] = Counter()
        self._news: dict[bytes, bool] = {}

    def add(self, name: bytes) -> None:
        self._copies[name] += 1
        if self._copies[name] == 1:
            self._note(name, held=True)

    def remove(self, name: bytes) -> None:
        self._copies[name] -= 1
        if not self._copies[name]:
            del self._copies[name]
            self._note(name, held=False)

    def _note(self, name: bytes, *, held: bool) -> None:
        # A change that undoes an untold one is no news, which also bounds the list.
        if self._news.pop(name, None) is None:
            self._news[name] = held

    def everything(self) -> list[bytes]:
        """As API servers have been told so far, so that the next news applies to it."""
        told = [name for name in self._copies if name not in self._news]
        return told + [name for name, held in self._news.items() if not held]

    def take_news(self) -> tuple[list[bytes], list[bytes]]:
        """What was stored and what was dropped since the last call."""
        news, self._news = self._news, {}
        return [name for name in news if news[name]], [name for name in news if not news[name]]
