"""The head's record of the worker nodes, and of the planned ranks that no worker runs now."""

import itertools
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fastdeploy_dp.config.plan import free_numbers
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.ipc.cluster import GroupSpec, NodeLayout, WorkerReport
from fastdeploy_dp.ipc.control import Member

_REMEMBERED_NOTICES = 256


def label_of(report: WorkerReport) -> str:
    return f"node {report.layout.node_rank}" if report.layout.nnodes > 1 else f"launcher {report.name}"


def unreachable_error(address: str) -> str:
    return (
        f"cannot be reached from the head at {address.removeprefix('tcp://')}; check its --advertise-host, "
        "and open the ports that --dry-run lists"
    )


class AddressProbe(Struct, frozen=True):
    """A firewall may let a worker report and yet hide its ranks, where requests would hang."""

    result: Literal["unknown", "reachable", "unreachable"] = "unknown"
    checked_at: float = 0.0
    under_way: bool = False


class WorkerNode(Struct):
    report: WorkerReport  # the latest
    last_heard: float
    # The worker numbers its ranks and groups by itself. These give the deployment's number for each.
    rank_numbers: dict[int, int] = {}
    group_numbers: dict[int, int] = {}
    predecessors: dict[int, Member] = {}  # the ranks that an earlier launcher ran under these numbers
    probes: dict[str, AddressProbe] = {}  # by the address of a rank
    group_specs: dict[int, GroupSpec] = {}  # edits that it has yet to hear of, by its own numbers
    reports: int = 0
    rivals: dict[str, int] = {}  # launchers that claim the same ranks, and `reports` when each first did

    @property
    def label(self) -> str:
        return label_of(self.report)

    @property
    def addresses(self) -> list[str]:
        return [m.announcement.address for m in self.report.membership.members if m.announcement]

    def probe(self, address: str) -> AddressProbe:
        return self.probes.get(address, AddressProbe())

    @property
    def is_probed(self) -> bool:
        return all(probe.result != "unknown" for probe in self.probes.values())

    def update(self, report: WorkerReport) -> None:
        self.report = report
        self.probes = {address: self.probe(address) for address in self.addresses}
        heard = {group.group: group.spec.edit for group in report.groups}
        self.group_specs = {
            n: spec for n, spec in self.group_specs.items() if spec.edit > heard.get(n, spec.edit)
        }

    def members(self) -> list[Member]:
        """Its ranks, as the head's API servers are to see them."""
        return [self._translated(m) for m in self.report.membership.members if m.rank in self.rank_numbers]

    def _translated(self, member: Member) -> Member:
        if earlier := self.predecessors.get(member.rank):
            member = replace(
                member,
                restarts=earlier.restarts + member.restarts,
                earlier_prefill_tokens=earlier.earlier_prefill_tokens + member.earlier_prefill_tokens,
            )
        member = replace(member, rank=self.rank_numbers[member.rank], group=self.group_numbers[member.group])
        if member.announcement:
            address = member.announcement.address
            if (result := self.probe(address).result) != "reachable":
                error = unreachable_error(address) if result == "unreachable" else member.last_error
                return replace(member, state="starting", announcement=None, last_error=error)
        if self.report.membership.stage == "draining" and member.state == "ready":
            return replace(member, state="draining")
        return member


class Vacancy(Struct):
    """A planned rank whose launcher is not connected."""

    member: Member
    last_heard: float  # from its launcher
    last_worker: str | None = None  # the name of the launcher that ran it
    predecessor: Member | None = None  # what that launcher had in `predecessors`


class Registry(Struct):
    workers: dict[str, WorkerNode] = {}  # by name
    vacancies: dict[int, Vacancy] = {}  # by rank number
    model_versions: tuple[str, ...] = ()  # for a head without ranks: those of the first worker
    notices: list[tuple[str, str]] = []  # what was logged about launchers that are kept out

    @staticmethod
    def expecting(cfg: Config, layout: NodeLayout, now: float) -> "Registry":
        elsewhere = sorted(set(range(layout.planned_ranks)) - set(layout.numbers or ()))
        return Registry(vacancies={rank: Vacancy(_expected(rank, cfg, layout), now) for rank in elsewhere})

    def members(self, versions: Collection[str]) -> list[Member]:
        """A rank whose model is not among `versions` has missed a rolling restart, and gets no request."""
        present = [
            replace(member, state="restarting", announcement=None)
            if member.announcement and member.announcement.model_version not in versions
            else member
            for worker in self.workers.values()
            for member in worker.members()
        ]
        return [*present, *(vacancy.member for vacancy in self.vacancies.values())]

    @property
    def has_probed_all(self) -> bool:
        return all(worker.is_probed for worker in self.workers.values())

    def prefix_for(self, node: str) -> str:
        """What a message about a rank on that node begins with. Empty for our own."""
        return f"{self.workers[node].label}: " if node in self.workers else ""

    def holder_of(self, numbers: Iterable[int]) -> WorkerNode | None:
        """The worker that runs any of these planned ranks."""
        wanted = set(numbers)
        return next((w for w in self.workers.values() if wanted & set(w.report.layout.numbers or ())), None)

    def admit(self, report: WorkerReport, now: float) -> WorkerNode:
        worker = self.workers[report.name] = WorkerNode(report, now)
        for number in report.layout.numbers or ():
            vacancy = self.vacancies.pop(number)
            if vacancy.last_worker not in (None, report.name):
                worker.predecessors[number] = replace(vacancy.member, restarts=vacancy.member.restarts + 1)
            elif vacancy.predecessor:
                worker.predecessors[number] = vacancy.predecessor
        return worker

    def remove(self, name: str, reason: str, now: float) -> None:
        worker = self.workers.pop(name)
        for member in worker.members() if worker.report.layout.numbers else ():
            down = replace(member, state="restarting", pid=None, announcement=None, id=None, phase=None)
            self.vacancies[member.rank] = Vacancy(down, now, name, worker.predecessors.get(member.rank))
        self.explain_absence(worker.report, reason)

    def explain_absence(self, report: WorkerReport, reason: str) -> bool:
        """Notes why that launcher's ranks are missing. Returns whether that is news, since reports repeat."""
        for number in self.vacancies.keys() & set(report.layout.numbers or ()):
            vacancy = self.vacancies[number]
            vacancy.member = replace(vacancy.member, last_error=f"is on {label_of(report)}, which {reason}")
        if is_news := (report.name, reason) not in self.notices:
            self.notices = [*self.notices[-_REMEMBERED_NOTICES:], (report.name, reason)]
        return is_news

    def number_ranks(self, worker: WorkerNode, in_use: list[Member], first: int) -> None:
        """Gives the worker's new ranks and groups free numbers. A rank keeps its number until it goes."""
        members = worker.report.membership.members
        if worker.report.layout.numbers:  # the plan has numbered them
            worker.rank_numbers = {member.rank: member.rank for member in members}
            worker.group_numbers = {member.group: member.group for member in members}
            return
        ranks = {m.rank: worker.rank_numbers[m.rank] for m in members if m.rank in worker.rank_numbers}
        groups = {m.group: worker.group_numbers[m.group] for m in members if m.group in worker.group_numbers}
        taken_ranks, taken_groups = {member.rank for member in in_use}, {member.group for member in in_use}
        for member in (member for member in members if member.rank not in ranks):
            number = worker.report.rank_numbers.get(member.rank)
            if number is None or number in taken_ranks or number < first:
                number = next(free_numbers(taken_ranks, first), None)
            if number is None:
                break
            ranks[member.rank] = number
            taken_ranks.add(number)
            if member.group not in groups:  # by preference, it takes the number of its first rank
                groups[member.group] = next(n for n in itertools.count(number) if n not in taken_groups)
                taken_groups.add(groups[member.group])
        worker.rank_numbers, worker.group_numbers = ranks, groups


def _expected(rank: int, cfg: Config, layout: NodeLayout) -> Member:
    """What can be said of a planned rank before its launcher has reported."""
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
