"""The launcher's side of logging: a rotating file for each process, and all of them on the console."""

import json
import logging
import os
import re
import time
from collections import defaultdict, deque
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache, partial
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

from fastdeploy_dp.procs.log_queue import FIELDS_MARK, BackgroundHandler, ConsoleHandler

MAX_FILE_BYTES = 16 << 20
TAIL_LINES = 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control characters, and the Unicode characters that break a line or reverse its direction.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Makes text safe for a terminal: removes colours, and writes other control characters as escapes."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], _COLOUR.sub("", text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def log_path(folder: Path, name: str) -> Path:
    return folder / f"{name.replace(' ', '-')}.log"


def rotated_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


class _LogFile(RotatingFileHandler):
    """Keeps the current file and one older one, each of at most MAX_FILE_BYTES."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=MAX_FILE_BYTES, backupCount=1, encoding="utf-8", delay=True)

    def _open(self) -> TextIOWrapper:
        """Private to the user, since an engine's error may quote a prompt."""
        return open(self.baseFilename, "a", encoding="utf-8", opener=partial(os.open, mode=0o600))

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        with suppress(OSError):
            self.close()  # the next line opens it again, so a file that someone moved or deleted comes back

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs log lines, and nothing else."""


class _FileByName(logging.Handler):
    """Writes each record to the file that is named after its logger."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._file = cache(lambda name: _LogFile(log_path(folder, name)))

    def handle(self, record: logging.LogRecord) -> bool:
        return bool(self._file(record.name).handle(record))


def _as_json(name: str, fields: str) -> str:
    """`fields` is a JSON object. It is joined as text, since parsing would cost time for each request."""
    start = {"time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"), "source": name}
    return f"{json.dumps(start)[:-1]}, {fields[1:]}"


class LogWriter:
    """The files and the console each have a queue, so a stuck terminal does not hold up the files."""

    def __init__(self, folder: Path, log_format: str = "text") -> None:
        self.log_format = log_format
        self._folder = folder
        self._files = BackgroundHandler(_FileByName(folder))
        self._console = BackgroundHandler(ConsoleHandler())
        self._tails: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=TAIL_LINES))

    def write(self, name: str, line: str | bytes) -> None:
        """`name` is that of a log: "launcher", "rank 3" or "api 0"."""
        text = line.decode(errors="replace") if isinstance(line, bytes) else line
        has_fields = name.startswith("api ") and text.startswith(FIELDS_MARK)
        text = printable(text[has_fields:].rstrip())
        self._tails[name].append(text)
        if self.log_format == "json":
            in_file = on_console = _as_json(name, text if has_fields else json.dumps({"message": text}))
        else:
            in_file, on_console = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", f"[{name}] {text}"
        self._files.handle(logging.makeLogRecord({"name": name, "msg": in_file}))
        self._console.handle(logging.makeLogRecord({"msg": on_console}))

    def print(self, text: str) -> None:
        """Writes to standard output only, in order with the log lines on standard error."""
        self._console.handle(logging.makeLogRecord({"msg": printable_lines(text), "descriptor": 1}))

    def take_tail(self, name: str) -> str:
        """The log's last lines since the previous call, for an error message."""
        lines = self._tails.pop(name, ())
        return f"End of {log_path(self._folder, name)}:" + "".join(f"\n  {line}" for line in lines)

    def flush(self) -> None:
        self._files.flush()
        self._console.flush()
