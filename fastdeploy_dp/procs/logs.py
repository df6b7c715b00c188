"""A log file per process, also shown on the console with a prefix."""

import os
import queue
import re
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

MAX_FILE_BYTES = 16 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# With the characters that break a line or reverse its direction.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """One line that a terminal shows and does not act on: colours go, other controls become escapes."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], _COLOUR.sub("", text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def log_path(folder: Path, name: str) -> Path:
    return folder / f"{name.replace(' ', '-')}.log"


def rotated_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


class Console:
    """Writes from a thread, so that a reader who stops reading cannot stop the supervisor.

    When the queue is full, lines are dropped; the files still have them.
    """

    def __init__(self) -> None:
        self._lines: queue.Queue[tuple[int, bytes] | None] = queue.Queue(10_000)
        self._thread = threading.Thread(target=self._run, name="console", daemon=True)
        self._thread.start()

    def show(self, text: str, descriptor: int = 2) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait((descriptor, f"{printable_lines(text)}\n".encode(errors="replace")))

    def _run(self) -> None:
        while item := self._lines.get():
            descriptor, data = item
            with suppress(OSError):
                while data:
                    data = data[os.write(descriptor, data) :]

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put(None, timeout=1)
        self._thread.join(1)


class Log:
    """Keeps the file and one older one, each of at most MAX_FILE_BYTES."""

    def __init__(self, folder: Path, name: str, console: Console) -> None:
        self.path = log_path(folder, name)
        self.tail: deque[str] = deque(maxlen=20)
        self._name = name
        self._console = console

    def excerpt(self) -> str:
        """The last lines, for an error message."""
        return f"End of {self.path}:" + "".join(f"\n  {line}" for line in self.tail)

    def write(self, line: str | bytes) -> None:
        text = line.decode(errors="replace") if isinstance(line, bytes) else line
        text = printable(text.rstrip())
        self.tail.append(text)
        self._console.show(f"[{self._name}] {text}")
        # A full disk costs log lines, not the deployment.
        with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
            if file.tell() > MAX_FILE_BYTES:
                self.path.replace(rotated_path(self.path))
