"""Logging that never blocks: records go through a bounded queue to a thread that writes them."""

import logging
import os
import queue
import time
from contextlib import suppress
from logging.handlers import QueueHandler, QueueListener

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
