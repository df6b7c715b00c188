"""The head's record of launchers that have joined it, and the global numbers of their ranks."""

import itertools
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.ipc.control import Member, Membership
from fastdeploy_dp.launcher.policy import Silence


@dataclass
class Guest:
    report: Membership  # in its own numbering
    numbers: dict[int, int] = field(default_factory=dict)  # its rank to ours
    roles: dict[int, str] = field(default_factory=dict)  # those that an operator has changed here
    merged_at: int = 0  # the version of our membership that first held this report
    silence: Silence = field(default_factory=lambda: Silence(time.monotonic()))

    def members(self) -> list[Member]:
        def as_ours(member: Member) -> Member:
            leaving = self.report.stage == "draining" and member.state == "ready"
            first_of_group = next(other.rank for other in self.report.members if other.group == member.group)
            return replace(
                member,
                rank=self.numbers[member.rank],
                group=self.numbers.get(first_of_group, member.group),
                role=self.roles.get(member.rank, member.role),
                state="draining" if leaving else member.state,
            )

        return [as_ours(member) for member in self.report.members if member.rank in self.numbers]


def number_ranks(guests: list[Guest], own_ranks: int) -> None:
    """The head's own ranks come first. Others keep their number for as long as they can."""
    for guest in guests:
        present = {member.rank for member in guest.report.members}
        guest.numbers = {rank: n for rank, n in guest.numbers.items() if rank in present and n >= own_ranks}
    taken = {number for guest in guests for number in guest.numbers.values()}
    free = itertools.filterfalse(taken.__contains__, range(own_ranks, MAX_RANKS))
    for guest in guests:
        new = [member.rank for member in guest.report.members if member.rank not in guest.numbers]
        guest.numbers.update(zip(new, free, strict=False))
