"""How soon a process that has failed is started again."""

HEALTHY_UPTIME = 10.0
PORT_TRIES = 3  # starts, each with other ports, before a taken port counts as a failed start


def failures_after(failures: int, *, uptime: float | None, has_served: bool, killed: bool) -> int:
    """The number of consecutive failures once a process has died. `uptime` is None if it was never ready.

    The count returns to zero if the process had answered a request or stayed up for 10 s. It also does if a
    ready process got SIGKILL, which comes from outside and says nothing about its ability to run.
    """
    counts = uptime is None or (uptime < HEALTHY_UPTIME and not has_served and not killed)
    return failures + 1 if counts else 0


def backoff(failures: int) -> float:
    """Seconds to wait: none at first, then 0.5, doubling up to 10."""
    return min(0.25 * 2.0 ** min(failures, 8), 10.0) if failures else 0.0
