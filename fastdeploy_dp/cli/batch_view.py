"""A batch job's progress on standard error, and its summary."""

import asyncio
import sys
import time
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from fastdeploy_dp.client.batch.job import BatchCounts
from fastdeploy_dp.procs.logs import printable

LOG_INTERVAL = 10.0
_REDRAW_INTERVAL = 0.5


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


async def show_progress(counts: BatchCounts) -> None:
    """Runs until cancelled. Shows a progress bar on a terminal, and otherwise prints a line at intervals."""
    began, done_before = time.monotonic(), counts.done
    console = Console(stderr=True)

    def line() -> str:
        return progress_line(counts, counts.done - done_before, time.monotonic() - began)

    while not console.is_interactive:
        say(line())
        await asyncio.sleep(LOG_INTERVAL)
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            live.update(Group(Text(line()), ProgressBar(counts.total, counts.done)), refresh=True)
            await asyncio.sleep(_REDRAW_INTERVAL)


def progress_line(counts: BatchCounts, new_rows: int, seconds: float) -> str:
    """The rate and the time left are based on `new_rows`, the rows that this run wrote in `seconds`."""
    line = f"{counts.done:,} of {counts.total:,} done, {counts.failed:,} failed"
    if not new_rows:
        return line
    left = (counts.total - counts.done) * seconds / new_rows
    return f"{line}; {_rates(counts, new_rows, seconds)}; {_duration(left)} left"


def print_summary(counts: BatchCounts, output: Path, new_rows: int, seconds: float) -> None:
    lines = [
        f"{counts.succeeded:,} of {counts.total:,} succeeded, {counts.failed:,} failed, "
        f"{counts.cut_off:,} cut off at max_tokens; see {output}"
    ]
    if counts.from_earlier_runs:
        lines.append(f"Kept from earlier runs: {counts.from_earlier_runs:,}")
    if new_rows:
        lines.append(f"Sent now: {new_rows:,} in {_duration(seconds)}; {_rates(counts, new_rows, seconds)}")
    lines += [f"- {cause}" for cause in counts.first_failures]
    if unshown := counts.failed - len(counts.first_failures):
        lines.append(f"- and {unshown:,} more")
    if counts.failed:
        lines.append("To try the failed rows again, add --retry-failed")
    if counts.done < counts.total:
        lines.append(f"Stopped with {counts.total - counts.done:,} to do; run the command again to resume")
    print(*map(printable, lines), sep="\n")


def _rates(counts: BatchCounts, new_rows: int, seconds: float) -> str:
    rate = new_rows / seconds
    requests = f"{rate:,.1f} requests/s" if rate >= 1 else f"{rate * 60:.1f} requests/min"
    return f"{requests}, {counts.new_output_tokens / seconds:,.0f} output tokens/s"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
