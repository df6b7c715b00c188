"""The head's record of launchers that have joined it, and of the planned ranks that none of them runs."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.ipc.cluster import NodeLayout, WorkerReport
from fastdeploy_dp.ipc.control import Command, Member
from fastdeploy_dp.launcher.policy import Silence


def label_of(report: WorkerReport) -> str:
    return f"node {report.layout.node_rank}" if report.layout.nnodes > 1 else f"launcher {report.name}"


@dataclass
class Guest:
    report: WorkerReport  # in its own numbering
    earlier: dict[int, Member]  # the last that was known of ranks that it took over
    numbers: dict[int, int] = field(default_factory=dict)  # its rank to ours
    merged_at: int = 0  # the version of our membership that first held this report
    silence: Silence = field(default_factory=lambda: Silence(time.monotonic()))
    reports: int = 0
    rivals: dict[str, int] = field(default_factory=dict)  # who wants its ranks, and since which report
    errands: dict[str, Command] = field(default_factory=dict)
    obstacles: dict[str, str | None] = field(default_factory=dict)  # by address, once tried: why it is shut

    def __str__(self) -> str:
        return label_of(self.report)

    @property
    def addresses(self) -> set[str]:
        return {m.announcement.address for m in self.report.membership.members if m.announcement}

    def members(self) -> list[Member]:
        own = [member for member in self.report.membership.members if member.rank in self.numbers]
        # Unless its groups are planned, each goes by the number of its first rank.
        groups = {m.group: m.group if self.report.layout.numbers else self.numbers[m.rank] for m in own[::-1]}
        return [replace(self._as_seen(m), rank=self.numbers[m.rank], group=groups[m.group]) for m in own]

    def _as_seen(self, member: Member) -> Member:
        if earlier := self.earlier.get(member.rank):
            member = replace(
                member,
                restarts=earlier.restarts + member.restarts,
                earlier_prefill_tokens=earlier.earlier_prefill_tokens + member.earlier_prefill_tokens,
            )
        if (
            member.announcement
            and (obstacle := self.obstacles.get(member.announcement.address, "")) is not None
        ):
            return replace(
                member, state="starting", announcement=None, last_error=obstacle or member.last_error
            )
        if self.report.membership.stage == "draining" and member.state == "ready":
            return replace(member, state="draining")
        return member


@dataclass
class Vacancy:
    member: Member
    heard: float  # when its launcher last was
    holder: Guest | None = None  # the one that ran it last


class Roster:
    def __init__(self, cfg: Config, layout: NodeLayout, *, joined: bool) -> None:
        self.guests: dict[str, Guest] = {}
        self._planned_ranks = layout.planned_ranks
        expected = set(range(0 if joined else layout.planned_ranks)) - set(layout.numbers or ())
        self.vacancies = {n: Vacancy(_expected(n, cfg, layout), time.monotonic()) for n in sorted(expected)}

    def members(self, own_ranks: int) -> list[Member]:
        self._number_ranks(max(own_ranks, self._planned_ranks))
        present = [member for guest in self.guests.values() for member in guest.members()]
        return sorted(
            [*present, *(vacancy.member for vacancy in self.vacancies.values())], key=lambda m: m.rank
        )

    def holder_of(self, numbers: Iterable[int]) -> Guest | None:
        wanted = set(numbers)
        return next(
            (g for g in self.guests.values() if wanted.intersection(g.report.layout.numbers or ())), None
        )

    def find(self, number: int) -> tuple[Guest, int] | None:
        """The launcher that runs our rank of this number, and its own number for it."""
        pairs = ((guest, own, ours) for guest in self.guests.values() for own, ours in guest.numbers.items())
        return next(((guest, own) for guest, own, ours in pairs if ours == number), None)

    def admit(self, report: WorkerReport) -> Guest:
        earlier = {}
        for number in report.layout.numbers or ():
            vacancy = self.vacancies.pop(number)
            if vacancy.holder and vacancy.holder.report.name != report.name:
                earlier[number] = replace(vacancy.member, restarts=vacancy.member.restarts + 1)
            elif vacancy.holder and number in vacancy.holder.earlier:
                earlier[number] = vacancy.holder.earlier[number]
        guest = self.guests[report.name] = Guest(report, earlier)
        guest.numbers = {number: number for number in report.layout.numbers or ()}
        return guest

    def remove(self, guest: Guest) -> None:
        del self.guests[guest.report.name]
        for member in guest.members() if guest.report.layout.numbers else ():
            down = replace(member, state="restarting", pid=None, announcement=None)
            self.vacancies[member.rank] = Vacancy(down, time.monotonic(), guest)

    def explain(self, report: WorkerReport, why: str) -> None:
        """Notes why that launcher's ranks are missing, if they are planned."""
        for number in self.vacancies.keys() & set(report.layout.numbers or ()):
            vacancy = self.vacancies[number]
            vacancy.member = replace(vacancy.member, last_error=f"is on {label_of(report)}, which {why}")

    def _number_ranks(self, first: int) -> None:
        """Ranks outside the plan come last, and keep their number for as long as they can."""
        guests = [guest for guest in self.guests.values() if not guest.report.layout.numbers]
        for guest in guests:
            present = {member.rank for member in guest.report.membership.members}
            guest.numbers = {rank: n for rank, n in guest.numbers.items() if rank in present and n >= first}
        taken = {number for guest in guests for number in guest.numbers.values()}
        free = itertools.filterfalse(taken.__contains__, range(first, MAX_RANKS))
        for guest in guests:
            new = [m.rank for m in guest.report.membership.members if m.rank not in guest.numbers]
            guest.numbers.update(zip(new, free, strict=False))


def _expected(rank: int, cfg: Config, layout: NodeLayout) -> Member:
    """What can be said of a rank before its launcher has been heard."""
    node = rank * layout.nnodes // layout.planned_ranks
    owner = f"node {node}" if layout.nnodes > 1 else "a launcher"
    return Member(
        rank=rank,
        role=("prefill" if rank < cfg.prefill.dp else "decode") if cfg.prefill else cfg.splitwise_role,
        state="starting",
        devices=(),
        group=rank // layout.group_size,
        pid=None,
        restarts=0,
        crashes=0,
        last_error=f"waits for {owner} to join",
        announcement=None,
        node_id="",
        earlier_prefill_tokens=0,
    )
