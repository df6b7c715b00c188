"""The recent events in /status, worked out by comparing each membership with the one before."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from fastdeploy_dp.ipc.control import Member, Membership

KEPT_EVENTS = 100

Level = Literal["info", "error"]
News = tuple[Level, str]


class StatusEvent(msgspec.Struct):
    time: float  # Unix time
    level: Level
    rank: int | None
    text: str  # of a rank: what follows "rank N"


class EventLog:
    """A busy API server may skip memberships, so a restart is detected from the counts and not the states."""

    def __init__(self, first: Membership) -> None:
        self.recent: deque[StatusEvent] = deque(maxlen=KEPT_EVENTS)  # oldest first
        self._last = first
        if any(server.restarts for server in first.api_servers):
            self._add(
                None, [("error", "this API server was restarted; see `logs launcher` for what came before")]
            )

    def follow(self, new: Membership) -> None:
        old, self._last = self._last, new
        earlier = {member.rank: member for member in old.members}
        for member in new.members:
            if before := earlier.pop(member.rank, None):
                self._amend(before, member)
                self._add(member.rank, _rank_news(before, member))
            elif old.stage == "serving":
                self._add(member.rank, [("info", f"joined on {member.node_id} and is {member.state}")])
        for gone in earlier.values():
            lost: News = "error", f"was lost with its launcher {gone.node_id}"
            self._add(gone.rank, [lost if gone.state == "ready" else ("info", "left")])
        self._add(None, _deployment_news(old, new))

    def _add(self, rank: int | None, news: Iterable[News]) -> None:
        self.recent.extend(StatusEvent(time.time(), level, rank, text) for level, text in news)

    def _amend(self, old: Member, new: Member) -> None:
        """A crash is published at once. The rank's own error message follows when its process is gone."""
        if new.crashes != old.crashes or not new.last_error or new.last_error == old.last_error:
            return
        last = next((event for event in reversed(self.recent) if event.rank == new.rank), None)
        if last and last.text == old.last_error and new.last_error.startswith(last.text):
            last.text = new.last_error
        else:
            self._add(new.rank, [("error", new.last_error)])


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
    before_by_key = {model.key: model for model in old.served}
    for model in new.served:
        if not (earlier := before_by_key.pop(model.key, None)):
            yield "info", f"the model {model.names[0]} was added"
        elif model.error and not earlier.error:
            yield "error", f"{model.names[0]} cannot serve: {model.error}"
        elif model.names[0] != earlier.names[0] and new.stage == old.stage:
            yield "info", f"the model is now {model.names[0]}"
    for model in before_by_key.values():
        yield "info", f"the model {model.names[0]} was removed"
    for index, (before, server) in enumerate(zip(old.api_servers, new.api_servers, strict=False)):
        if server.restarts > before.restarts:
            yield "error", f"API server {index} was restarted; `logs launcher` has the cause"
