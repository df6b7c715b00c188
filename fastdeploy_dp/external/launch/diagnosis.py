"""Finds the cause of an engine's failure in its output, where a long shutdown often follows it."""

import re
import time
from collections import deque

from fastdeploy_dp.procs.logs import printable

RECENT_SECONDS = 60.0  # an older exception is one that the engine has survived
MAX_CHARACTERS = 300
_CLUE = re.compile(rb"Error|Exception|already in use|couldn't bind")
# A traceback's last line. vLLM puts a prefix such as `(EngineCore pid=7) ERROR [core.py:9] ` before it.
_EXCEPTION = re.compile(r"(?:^|[\])] )([\w.]*(?:Error|Exception)(?:: .*)?)$")
_PORT_TAKEN = re.compile("already in use|couldn't bind")  # the latter is llama-server's


class Diagnosis:
    def __init__(self) -> None:
        self.saw_taken_port = False
        self._exceptions: deque[tuple[float, str]] = deque(maxlen=100)  # with the time of each

    def read(self, line: bytes) -> None:
        if not _CLUE.search(line):
            return
        text = printable(line[:4096].decode(errors="replace").rstrip())
        self.saw_taken_port |= bool(_PORT_TAKEN.search(text))
        if "WARNING" not in text and (found := _EXCEPTION.search(text)):
            self._exceptions.append((time.monotonic(), found[1][:MAX_CHARACTERS]))

    def exceptions(self) -> list[str]:
        """At most three recent ones, in order. The first is usually the cause of the others."""
        oldest = time.monotonic() - RECENT_SECONDS
        distinct = list(dict.fromkeys(text for seen, text in self._exceptions if seen > oldest))
        return distinct[:2] + distinct[2:][-1:]
