"""Tells the kernel's out-of-memory killer from other senders of SIGKILL."""

import re
from pathlib import Path

_STATISTICS = Path("/proc/vmstat")


class OomKills:
    def __init__(self) -> None:
        self._seen = _count()

    def has_news(self) -> bool:
        """Whether the kernel has killed any process on this host since the previous call."""
        earlier, self._seen = self._seen, _count()
        return self._seen > earlier


def _count() -> int:
    found = _STATISTICS.exists() and re.search(r"^oom_kill (\d+)", _STATISTICS.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
