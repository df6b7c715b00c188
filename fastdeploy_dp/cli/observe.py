"""The `status` and `logs` commands, which inspect a running deployment."""

import asyncio
import json
import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from fastdeploy_dp.cli.operate import add_url, chosen_launcher
from fastdeploy_dp.cli.parser import Parser, say
from fastdeploy_dp.cli.tables import make_console, make_table
from fastdeploy_dp.client.admin import LauncherClient, find_owner, urls_of
from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.experts.placement import fullest_set, name_experts
from fastdeploy_dp.ipc.control import Description, Member, ServedModel
from fastdeploy_dp.ipc.counters import NO_RANK, Column, health_of, read_totals, token_counts
from fastdeploy_dp.ipc.messages import Load
from fastdeploy_dp.ipc.run_folder import REPAIR_INTERVAL
from fastdeploy_dp.procs.logs import LogReader, log_path, printable

RATE_INTERVAL = 1.0
FOLLOW_INTERVAL = 0.2
HEADINGS = ("rank", "role", "devices", "state", "load", "tokens/s", "cache hits", "restarts", "last error")
_COLOURS = {"ready": "green", "failed": "red"}
_OTHER_LINES = 8  # screen lines that are needed for everything but the table's rows
_PLAIN_FIELDS = ("rank", "role", "pid", "devices", "group", "node_id", "restarts", "last_error")


@dataclass(frozen=True)
class StatusSnapshot:
    """The state and the counters of a deployment's ranks at one moment."""

    description: Description
    # Counters by rank and column. None on a node without API servers, since it is they that count.
    totals: NDArray[np.float64] | None
    taken: float  # on the monotonic clock

    @classmethod
    def take(cls, launcher: LauncherClient) -> "StatusSnapshot":
        description = asyncio.run(launcher.describe())
        return cls(description, read_totals(launcher.socket.parent, MAX_RANKS), time.monotonic())

    def ranks(self, earlier: "StatusSnapshot | None" = None) -> list[dict[str, Any]]:
        """One dict per rank, with None for unknown values. Rates are measured since `earlier`."""
        membership = self.description.membership
        names = {model.key: model.names[0] for model in membership.served}
        return [self._rank(member, names.get(member.model), earlier) for member in membership.members]

    def _rank(self, member: Member, model: str | None, earlier: "StatusSnapshot | None") -> dict[str, Any]:
        return {
            **{name: getattr(member, name) for name in _PLAIN_FIELDS},
            "model": model,
            "version": member.code_version,
            "state": member.shown_state,
            "phase": member.phase,
            "paused": member.is_paused and not member.lacks_weights,
            "weights": member.weights.name or None,
            "health": None if self.totals is None else health_of(self.totals[member.rank]),
            "experts": len(member.experts.ids) if member.experts else None,
            **self._load(member),
            **self._tokens(member.rank, earlier),
        }

    def _load(self, member: Member) -> dict[str, int | None]:
        load = self.description.loads.get(member.rank)
        if load is None:
            # A worker node's rank. The head knows only how many sequences it has open there.
            sent = None if self.totals is None else int(self.totals[member.rank, Column.OPEN])
            return {"load": sent, "running": None, "waiting": None, "kv_blocks_used": None}
        if member.state not in ("ready", "draining"):
            load = Load()  # the last report came from a process that has since exited
        parts = {"running": load.running, "waiting": load.waiting, "kv_blocks_used": load.kv_blocks_used}
        return {"load": load.running + load.waiting, **parts}

    def _tokens(self, rank: int, earlier: "StatusSnapshot | None") -> dict[str, float | None]:
        if self.totals is None:
            return dict.fromkeys([*token_counts(np.zeros(max(Column))), "tokens_per_second"])
        rate = None
        if earlier and earlier.totals is not None:
            tokens = (self.totals[rank] - earlier.totals[rank])[Column.GENERATED_TOKENS]
            rate = round(float(tokens) / (self.taken - earlier.taken), 1)
        return {**token_counts(self.totals[rank]), "tokens_per_second": rate}


def status(parser: Parser, argv: list[str]) -> int:
    add_url(parser)
    parser.switch_or_variable("json", "print JSON; with --watch, one line a second")
    parser.switch_or_variable("watch", "refresh every second until Ctrl-C")
    args = parser.read(argv)
    launcher, console = chosen_launcher(args), make_console()
    if args.json and not args.watch:
        print(as_json(StatusSnapshot.take(launcher), None, indent=2))
    elif not args.watch:
        console.print(as_text(*next(_snapshots(launcher)), console))
    elif args.json:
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
    now = StatusSnapshot.take(launcher)
    while True:
        time.sleep(RATE_INTERVAL)
        now, earlier = StatusSnapshot.take(launcher), now
        yield now, earlier


def as_json(now: StatusSnapshot, earlier: StatusSnapshot | None, indent: int | None) -> str:
    description, membership = now.description, now.description.membership
    document = {
        "pid": description.pid,
        "controller_pid": membership.controller_pid,
        "version": membership.launcher_version,
        "stage": membership.stage,
        "model": membership.served[0].names[0],
        "models": [{"names": model.names, "error": model.error} for model in membership.served],
        "urls": urls_of(description),
        "log_dir": description.log_dir,
        "ranks": now.ranks(earlier),
        "api_servers": msgspec.to_builtins(membership.api_servers),
    }
    return json.dumps(document, indent=indent)


def as_text(
    now: StatusSnapshot, earlier: StatusSnapshot, console: Console, *, one_screen: bool = False
) -> Group:
    description, membership, ranks = now.description, now.description.membership, now.ranks(earlier)
    urls = urls_of(description)
    place = f"at {' '.join(urls)}" if urls else "as a worker node; `status` on the head has the token counts"
    ready = sum(rank["state"] == "ready" for rank in ranks)
    has_several = len(membership.served) > 1
    subject = "the deployment" if has_several else membership.served[0].names[0]
    lines = [
        f"{subject} is {membership.stage} {place}",
        f"{ready} of {len(ranks)} ranks ready, launcher pid {description.pid}, logs in {description.log_dir}",
        *(f"{model.names[0]} cannot serve: {model.error}" for model in membership.served if model.error),
        *(line for model in membership.served for line in _weights_notes(model, membership.members)),
        *(_expert_warnings(membership.members) if not description.is_worker else ()),
        "",
    ]
    if now.totals is not None and (queued := int(now.totals[NO_RANK, Column.QUEUED])):
        lines.insert(2, f"{queued} sequence{'s wait' if queued > 1 else ' waits'} for a rank")
    if one_screen and len(ranks) > (max_rows := max(console.height - _OTHER_LINES, 1)):
        lines.insert(2, f"showing {max_rows}, those with problems first; leave out --watch to see all")
        ranks = sorted(ranks, key=lambda rank: (rank["state"] == "ready", not rank["last_error"]))[:max_rows]
    rows = [_cells(rank, rank["rank"] in description.loads) for rank in ranks]
    headings: tuple[str, ...] = HEADINGS
    if has_several:
        headings = (HEADINGS[0], "model", *HEADINGS[1:])
        rows = [[row[0], rank["model"], *row[1:]] for rank, row in zip(ranks, rows, strict=True)]
    if any(rank["experts"] for rank in ranks):
        headings = (*headings[:-1], "experts", headings[-1])
        rows = [[*row[:-1], rank["experts"] or "-", row[-1]] for rank, row in zip(ranks, rows, strict=True)]
    table, notes = make_table(headings, rows), []
    if console.measure(table, options=console.options.update_width(10_000)).maximum > console.width:
        # The table is too wide, so list the errors below it. Wrapped in a narrow column, they would be hard
        # to read and would push other ranks off the screen.
        table = make_table(headings[:-1], (row[:-1] for row in rows))
        notes = [f"rank {rank['rank']} {rank['last_error']}" for rank in ranks if rank["last_error"]]
    below = ["", "last errors:", *notes] if notes else []
    return Group(*map(_line, lines), table, *map(_line, below))


def _weights_notes(model: ServedModel, members: list[Member]) -> Iterator[str]:
    name, own = model.names[0], [member for member in members if member.model == model.key]
    if model.pause:
        yield f"{name} is paused, so requests wait"
    if model.canary_share:
        changed = ", ".join(str(member.rank) for member in own if member.release == model.trial)
        yield f"{name} has a canary on rank {changed}; run `promote` or `rollback`"
    elif updated := [each.name for each in model.weights.values() if not each.id.endswith("@")]:
        yield f"{name} has the weights {updated[-1]}"
    yield from (f"rank {member.rank} is {member.phase}" for member in own if member.lacks_weights)


def _expert_warnings(members: list[Member]) -> Iterator[str]:
    for model in dict.fromkeys(member.model for member in members):
        if found := fullest_set([member for member in members if member.model == model]):
            experts, copies = found
            if absent := [expert for expert, count in enumerate(copies) if not count]:
                yield f"no rank holds {name_experts(absent)}, so requests wait"
            if experts.replicas > 1 and (
                single := [expert for expert, count in enumerate(copies) if count == 1]
            ):
                yield f"only one rank holds {name_experts(single)}"


def _line(text: str) -> Text:
    return Text(printable(text))


def _cells(rank: dict[str, Any], is_own: bool) -> list[object]:
    prompt, rate = rank["prompt_tokens_total"], rank["tokens_per_second"]
    state = rank["state"] if rank["health"] in ("ok", None) else f"{rank['state']}, {rank['health']}"
    state = "paused" if rank["paused"] else state
    cells = [
        rank["rank"],
        rank["role"],
        ("" if is_own or not rank["node_id"] else f"{rank['node_id']}:") + _devices(rank["devices"]),
        Text(state, _COLOURS.get(state, "yellow")),
        f"{rank['load']} ({rank['waiting']} waiting)" if rank["waiting"] else rank["load"],
        None if rate is None else f"{rate:.0f}",
        f"{rank['cached_tokens_total'] / prompt:.0%}" if prompt else None,
        rank["restarts"],
        rank["last_error"],
    ]
    return ["-" if cell is None else cell for cell in cells]


def _devices(devices: tuple[str, ...]) -> str:
    """Shortens consecutive devices to a range like 0-47, because a CPU rank may have dozens of cores."""
    if len(devices) > 2 and devices[0].isdecimal():
        first = int(devices[0])
        if devices == tuple(map(str, range(first, first + len(devices)))):
            return f"{first}-{devices[-1]}"
    return ",".join(devices) or "-"


def logs(parser: Parser, argv: list[str]) -> int:
    parser.option("rank", str, "a rank's number, `launcher`, or `api-N` for API server N")
    parser.switch("-f --follow", "print new lines until Ctrl-C or until the launcher stops")
    count = values.or_words(values.integer(0, sys.maxsize), {"all": None}, "or all")
    parser.option("-n --lines", count, "show the last N lines, or `all` (default: 100)", default=100)
    add_url(parser)
    args = parser.read(argv)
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
        _show(deque(_read(reader, path), args.lines))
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
            node = printable(members[index].node_id)
            raise OperationError(f"rank {index} runs on the worker node {node}; run `logs` on that machine")
        launcher, description = owner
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
