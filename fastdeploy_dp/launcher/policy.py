"""When to restart, and when to call a process stuck. Pure: the time comes in as a value."""

from dataclasses import dataclass

HEALTHY_UPTIME = 10.0
WATCH_INTERVAL = 0.25


def strikes_after(strikes: int, *, uptime: float | None, has_served: bool, killed: bool) -> int:
    """Lives in a row that came to nothing. `uptime` counts from ready; None if it never was.

    SIGKILL of a ready process comes from outside, and says nothing of its ability to run.
    """
    fruitless = uptime is None or (uptime < HEALTHY_UPTIME and not has_served and not killed)
    return strikes + 1 if fruitless else 0


def backoff(strikes: int) -> float:
    return min(0.25 * 2.0 ** min(strikes, 8), 10.0) if strikes else 0.0


@dataclass
class Silence:
    """How long a process has been watched without being heard.

    Time in which the watcher itself did not run is left out: after Ctrl-Z or a paused machine, the
    children's messages are only unread.
    """

    last_look: float
    seconds: float = 0.0

    def heard(self, now: float) -> None:
        self.last_look, self.seconds = now, 0.0

    def look(self, now: float) -> float:
        self.seconds += min(now - self.last_look, 2 * WATCH_INTERVAL)
        self.last_look = now
        return self.seconds
