"""The recent events in /status, worked out by comparing each membership with the one before."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec.structs import replace

from fastdeploy_dp.ipc.control import Member, Membership, StatusEvent

KEPT_EVENTS = 100

News = tuple[Literal["info", "error"], str]


def add_news(history: list[StatusEvent], old: Membership, new: Membership, unix_time: float) -> None:
    """A worker node's reports may skip a state, so a restart is detected from the counts."""

    def add(rank: int | None, news: Iterable[News]) -> None:
        history.extend(StatusEvent(unix_time, level, rank, text) for level, text in news)

    earlier = {member.rank: member for member in old.members}
    for member in new.members:
        if before := earlier.pop(member.rank, None):
            add(member.rank, [*_later_error(history, before, member), *_rank_news(before, member)])
        elif old.stage == "serving":
            add(member.rank, [("info", f"joined on {member.node_id} and is {member.state}")])
    for gone in earlier.values():
        lost: News = "error", f"was lost with its launcher {gone.node_id}"
        add(gone.rank, [lost if gone.state == "ready" else ("info", "left")])
    add(None, _deployment_news(old, new))
    del history[:-KEPT_EVENTS]


def _later_error(history: list[StatusEvent], old: Member, new: Member) -> Iterator[News]:
    """A crash is published at once. The rank's own message follows, and is added to the same event."""
    if new.crashes != old.crashes or not new.last_error or new.last_error == old.last_error:
        return
    last = max((index for index, event in enumerate(history) if event.rank == new.rank), default=None)
    if (
        last is not None
        and history[last].text == old.last_error
        and new.last_error.startswith(history[last].text)
    ):
        history[last] = replace(history[last], text=new.last_error)
    else:
        yield "error", new.last_error


def _rank_news(old: Member, new: Member) -> Iterator[News]:
    crashed = new.crashes > old.crashes
    if crashed:
        yield "error", new.last_error or "crashed"
    if new.role != old.role:
        yield "info", f"is now a {new.role} rank"
    if new.state == "ready" and (old.state != "ready" or new.restarts > old.restarts):
        yield "info", "is ready again" if new.restarts else "is ready"
    elif new.state != old.state:
        if new.state == "failed":
            yield "error", "has failed too often, and is now tried at long intervals"
        elif new.state == "waiting":
            yield "error", f"is {new.phase}"
        elif new.state != "restarting":
            yield "info", "is paused" if new.is_paused else f"is {new.state}"
        elif not crashed:
            yield "info", "stopped as planned" if old.state == "draining" else "is restarting"


def _deployment_news(old: Membership, new: Membership) -> Iterator[News]:
    if new.stage != old.stage:
        yield "info", f"the deployment is {new.stage}"
    if new.launcher_version != old.launcher_version:
        yield "info", f"the launcher went from version {old.launcher_version} to {new.launcher_version}"
    elif new.controller_pid != old.controller_pid:
        yield "error", "the controller was restarted; `logs launcher` has the cause"
    before_by_key = {model.key: model for model in old.served}
    for model in new.served:
        if not (earlier := before_by_key.pop(model.key, None)):
            yield "info", f"the model {model.names[0]} was added"
        elif model.names[0] != earlier.names[0] and new.stage == old.stage:
            yield "info", f"the model is now {model.names[0]}"
        if model.error and not (earlier and earlier.error):
            yield "error", f"{model.names[0]} cannot serve: {model.error}"
    for model in before_by_key.values():
        yield "info", f"the model {model.names[0]} was removed"
    for index, (before, server) in enumerate(zip(old.api_servers, new.api_servers, strict=False)):
        if server.restarts > before.restarts:
            yield "error", f"API server {index} was restarted; `logs launcher` has the cause"
