"""Formats the output of `status`, as a table or as JSON."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.console import Console, Group
from rich.text import Text

from fastdeploy_dp.cli.tables import make_table
from fastdeploy_dp.client.admin.control import urls_of
from fastdeploy_dp.client.admin.snapshot import StatusSnapshot
from fastdeploy_dp.experts.placement import fullest_set, name_experts
from fastdeploy_dp.ipc.control import Member
from fastdeploy_dp.procs.logs import printable

HEADINGS = ("rank", "role", "devices", "state", "load", "tokens/s", "cache hits", "restarts", "last error")
_COLOURS = {"ready": "green", "failed": "red"}
_OTHER_LINES = 8  # screen lines that are needed for everything but the table's rows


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
        *(_expert_warnings(membership.members) if not description.is_worker else ()),
        "",
    ]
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
