"""The `status` and `logs` commands, which inspect a running deployment."""

import asyncio
import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from rich.live import Live

from fastdeploy_dp.cli.operate import add_url, chosen_launcher, say
from fastdeploy_dp.cli.parser import Parser, add_switch, is_on, number
from fastdeploy_dp.cli.status_view import StatusSnapshot, as_json, as_text
from fastdeploy_dp.cli.tables import make_console
from fastdeploy_dp.client.admin import LauncherClient, find_owner
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.run_folder import REPAIR_INTERVAL
from fastdeploy_dp.procs.logs import LogReader, log_path, printable

RATE_INTERVAL = 1.0
FOLLOW_INTERVAL = 0.2


def status(parser: Parser, argv: list[str]) -> int:
    add_url(parser)
    add_switch(parser, "json", "print JSON; with --watch, one line a second")
    add_switch(parser, "watch", "refresh every second until Ctrl-C")
    args = parser.read(argv)
    wants_json, watch = is_on(args, "json"), is_on(args, "watch")
    launcher, console = chosen_launcher(args), make_console()
    if wants_json and not watch:
        print(as_json(asyncio.run(StatusSnapshot.take(launcher)), None, indent=2))
    elif not watch:
        console.print(as_text(*next(_snapshots(launcher)), console))
    elif wants_json:
        for now, earlier in _snapshots(launcher):
            print(as_json(now, earlier, indent=None), flush=True)
    elif console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for now, earlier in _snapshots(launcher):
                live.update(as_text(now, earlier, console, one_screen=True), refresh=True)
    else:
        for now, earlier in _snapshots(launcher):
            console.print(as_text(now, earlier, console), "")
    return 0


def _snapshots(launcher: LauncherClient) -> Iterator[tuple[StatusSnapshot, StatusSnapshot]]:
    """Yields (current, previous) snapshots forever. Raises OperationError when the launcher is gone."""
    now = asyncio.run(StatusSnapshot.take(launcher))
    while True:
        time.sleep(RATE_INTERVAL)
        now, earlier = asyncio.run(StatusSnapshot.take(launcher)), now
        yield now, earlier


def logs(parser: Parser, argv: list[str]) -> int:
    parser.add_argument(
        "rank", metavar="RANK", help="a rank's number, `launcher`, or `api-N` for API server N"
    )
    parser.add_argument(
        "-f", "--follow", action="store_true", help="print new lines until Ctrl-C or until the launcher stops"
    )
    parser.add_argument(
        "-n", "--lines", default="100", metavar="N", help="show the last N lines, or `all` (default: 100)"
    )
    add_url(parser)
    args = parser.read(argv)
    count = None if args.lines.lower() == "all" else number("--lines", args.lines, 0, sys.maxsize)
    if not (name := re.fullmatch(r"launcher|(api|rank)?-?([0-9]{1,9})|api", args.rank.strip().lower())):
        parser.error("RANK: expected a rank's number, launcher or api-N")
    kind = (name[1] or "rank") if name[2] else name[0]
    try:
        launcher = chosen_launcher(args)
    except OperationError as error:
        files = "You can also read the log files, in --log-dir or under ~/.local/state/fastdeploy_dp"
        raise OperationError(f"{error}. {files}") from None
    launcher, path = asyncio.run(_find_log(launcher, kind, int(name[2] or 0)))
    with closing(LogReader(path)) as reader:
        _show(deque(_read(reader, path), count))
        running = args.follow
        while running:
            time.sleep(FOLLOW_INTERVAL)
            # The launcher removes its run folder only after it has written its last line.
            running = _still_exists(launcher.socket.parent)
            _show(_read(reader, path))
    if args.follow:
        say("the launcher has stopped")
    return 0


def _still_exists(run_folder: Path) -> bool:
    """Gives a running launcher the time to make a deleted folder again."""
    if not run_folder.exists():
        time.sleep(4 * REPAIR_INTERVAL)
    return run_folder.exists()


async def _find_log(launcher: LauncherClient, kind: str, index: int) -> tuple[LauncherClient, Path]:
    """Returns the launcher that writes the log, which may be a worker node's, and the log's path."""
    description = await launcher.describe()
    members = {member.rank: member for member in description.membership.members}
    known = {"rank": members, "api": range(len(description.membership.api_servers)), "launcher": [0]}[kind]
    if index not in known:
        available = ", ".join(map(str, known)) or "none"
        raise OperationError(
            f"there is no {kind} {index}; this launcher has {available}. See `logs launcher`"
        )
    if kind == "rank" and index not in description.loads:
        if not members[index].node_id:
            raise OperationError(f"the worker node of rank {index} has not joined; run `logs` on its machine")
        if not (owner := await find_owner(members[index])):
            raise OperationError(
                f"rank {index} runs on the worker node {printable(members[index].node_id)}; "
                "run `logs` on that machine, with the number that `status` shows there"
            )
        launcher, description, index = owner
    return launcher, log_path(Path(description.log_dir), kind if kind == "launcher" else f"{kind} {index}")


def _read(reader: LogReader, path: Path) -> Iterator[bytes]:
    try:
        yield from reader.new_lines()
    except OSError as error:
        raise OperationError(f"cannot read {path}: {error.strerror}; check the log folder") from None


def _show(lines: Iterable[bytes]) -> None:
    for line in lines:
        sys.stdout.buffer.write(printable(line.decode(errors="replace")).encode() + b"\n")
    sys.stdout.buffer.flush()
