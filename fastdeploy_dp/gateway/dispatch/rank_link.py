"""An API server's link to one incarnation of one rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from fastdeploy_dp.gateway.dispatch.counters import CounterRow
from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.ipc.control import Announcement, Member
from fastdeploy_dp.ipc.counters import HEALTH_COLUMNS, Health
from fastdeploy_dp.ipc.messages import FromRank, Load, ToRank

if TYPE_CHECKING:
    from fastdeploy_dp.gateway.dispatch.backend import Backend


class RankChannel(Protocol):
    def is_connected(self) -> bool: ...

    def send(self, message: ToRank) -> None: ...

    def close(self) -> None: ...


# Opens a channel to a rank's address, and calls the function with each message from there.
Connect = Callable[[str, Callable[[FromRank], None]], RankChannel]


@dataclass(slots=True, eq=False)
class RankLink:
    member: Member  # from the latest membership
    announcement: Announcement
    backend: "Backend"
    counters: CounterRow
    channel: RankChannel = field(init=False)
    jobs: dict[int, Job] = field(default_factory=dict)  # by the key of their attempt
    load: Load = field(default_factory=Load)
    has_greeted: bool = False
    last_step_at: float = 0.0  # when its latest tokens arrived
    last_connected: float = 0.0
    health: Health = "ok"
    health_reason: str = ""  # follows "it", as in "it fails a probe"

    def set_health(self, health: Health, reason: str = "") -> None:
        self.health, self.health_reason = health, reason
        for name, column in HEALTH_COLUMNS.items():
            self.counters.set(column, name == health)
        self.backend.pool.refresh()

    @property
    def rank(self) -> int:
        return self.member.rank

    @property
    def role(self) -> str:
        return self.member.role
