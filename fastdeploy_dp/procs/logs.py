"""Logs. Children write to the launcher, which keeps a rotating file for each and shows all on the console.

Logging never blocks: in each process, records go through a bounded queue to a thread that writes them.
"""

import json
import logging
import os
import queue
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import datetime, timezone
from functools import partial
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from typing import BinaryIO

MAX_FILE_BYTES = 16 << 20
TAIL_LINES = 20
MAX_QUEUED_RECORDS = 10_000
FLUSH_TIMEOUT = 1.0
FIELDS_MARK = "\x1e"  # begins an API server's line that is a JSON object of log fields, as in RFC 7464


class BackgroundHandler(QueueHandler):
    """Passes records to `handlers` in a thread. While the queue is full, it drops records and counts them.

    The next record that fits is preceded by one that says how many are missing.
    """

    def __init__(self, *handlers: logging.Handler) -> None:
        self._records: queue.Queue[logging.LogRecord] = queue.Queue(MAX_QUEUED_RECORDS)
        super().__init__(self._records)
        self._dropped = 0
        QueueListener(self._records, *handlers).start()

    def enqueue(self, record: logging.LogRecord) -> None:
        try:
            if self._dropped:
                notice = f"dropped {self._dropped} log lines, because they could not be written in time"
                self._records.put_nowait(logging.makeLogRecord({**vars(record), "msg": notice}))
                self._dropped = 0
            self._records.put_nowait(record)
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        """Waits for the queue to empty, but not for long: the reader may never come back."""
        deadline = time.monotonic() + FLUSH_TIMEOUT
        while self._records.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.002)


class ConsoleHandler(logging.Handler):
    """Writes to standard error, or to the record's `descriptor`.

    StreamHandler would hold two locks while a full pipe blocks it, and Python needs both in order to exit.
    """

    def handle(self, record: logging.LogRecord) -> bool:
        data = f"{self.format(record)}\n".encode(errors="replace")
        with suppress(OSError):
            while data:
                data = data[os.write(getattr(record, "descriptor", 2), data) :]
        return True


def log_to_launcher() -> None:
    """Sets up logging in a child process, whose standard error is a pipe that the launcher may stop reading.

    Call `logging.shutdown()` before `os._exit`, or the last lines may be lost.
    """
    logging.basicConfig(format="%(message)s", handlers=[BackgroundHandler(ConsoleHandler())])
    logging.getLogger("fastdeploy_dp").setLevel(logging.INFO)


# The launcher's side.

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


class _LogFiles(logging.Handler):
    """Writes each record to the file that is named after its logger, and keeps one older file of each.

    It opens the file for each line, so one that someone has moved or deleted comes back. The files are
    private to the user, since an engine's error may quote a prompt.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        path, line = log_path(self._folder, record.name), f"{record.msg}\n".encode(errors="replace")
        with suppress(OSError):  # a full disk costs log lines, and nothing else
            if path.is_file() and path.stat().st_size + len(line) > MAX_FILE_BYTES:
                path.replace(rotated_path(path))
            with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(line)


def _as_json(name: str, fields: str) -> str:
    """`fields` is a JSON object. It is joined as text, since parsing would cost time for each request."""
    start = {"time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"), "source": name}
    return f"{json.dumps(start)[:-1]}, {fields[1:]}"


class LogWriter:
    """The files and the console each have a queue, so a stuck terminal does not hold up the files.

    The records for `console` have their log's name and a level. Those of `print` have no name.
    """

    def __init__(
        self, folder: Path, log_format: str = "text", console: logging.Handler | None = None
    ) -> None:
        self.log_format = log_format
        self._folder = folder
        self._files = BackgroundHandler(_LogFiles(folder))
        self._console = BackgroundHandler(console or ConsoleHandler())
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
        level = logging.WARNING if name == "launcher" and text.startswith("warning: ") else logging.INFO
        self._console.handle(logging.makeLogRecord({"name": name, "levelno": level, "msg": on_console}))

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


class LogReader:
    """Follows a log. It keeps its file open, so that no line is lost when that rotates. Raises OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def new_lines(self) -> Iterator[bytes]:
        """The complete lines written since the previous call. The first call includes the rotated file."""
        with ExitStack() as opened:
            # Look for newer files first. Once one exists, the current file no longer grows, so reading that
            # to its end afterwards misses nothing.
            newer = self._newer_files(opened)
            yield from self._read_to_end()
            for file in newer:
                self.close()
                self._file = os.fdopen(os.dup(file.fileno()), "rb")
                yield from self._read_to_end()

    def _newer_files(self, opened: ExitStack) -> list[BinaryIO]:
        """Opens the files that are newer than the current one, and returns them oldest first.

        They are opened newest first, because in the other order a rotation in between could hide one.
        """
        current = os.fstat(self._file.fileno()) if self._file else None
        found: dict[int, BinaryIO] = {}
        for path in (self._path, rotated_path(self._path)):
            with suppress(FileNotFoundError):
                file = opened.enter_context(path.open("rb"))
                status = os.fstat(file.fileno())
                if current and (status.st_ino == current.st_ino or status.st_mtime_ns < current.st_mtime_ns):
                    break
                found[status.st_ino] = file
        return list(reversed(found.values()))

    def _read_to_end(self) -> Iterator[bytes]:
        if not (file := self._file):
            return
        if os.fstat(file.fileno()).st_size < file.tell():  # the file was truncated
            file.seek(0)
        while (line := file.readline()).endswith(b"\n"):
            yield line[:-1]
        file.seek(-len(line), os.SEEK_CUR)

    def close(self) -> None:
        if self._file:
            self._file.close()
