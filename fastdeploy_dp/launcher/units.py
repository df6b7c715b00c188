"""Finds the ranks and groups that an operation names, on any launcher, and whether they can be spared."""

from collections.abc import Collection
from dataclasses import dataclass

from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.group import Group
from fastdeploy_dp.launcher.guests import Guest
from fastdeploy_dp.launcher.rank import Rank


@dataclass(frozen=True)
class Unit:
    """A group, wherever its ranks are."""

    number: int
    ranks: list[int]
    own: Group | None
    elsewhere: list[tuple[Guest, int]]  # each other launcher, and its number for one of the ranks

    def __str__(self) -> str:
        return f"rank {self.ranks[0]}" if len(self.ranks) == 1 else f"ranks {self.ranks[0]}-{self.ranks[-1]}"


class Units:
    def __init__(self, fleet: Fleet, *, joined: bool) -> None:
        self._fleet = fleet
        self._joined = joined

    def within_reach(self) -> list[Unit]:
        """Those of which some part is within reach."""
        ranks: dict[int, list[int]] = {}
        for member in self._fleet.members:
            ranks.setdefault(member.group, []).append(member.rank)
        own = {group.ranks[0].plan.group: group for group in self._fleet.groups}
        units = []
        for number, members in ranks.items():
            places = {
                place[0].report.name: place for place in filter(None, map(self._fleet.roster.find, members))
            }
            if places or number in own:
                units.append(Unit(number, members, own.get(number), list(places.values())))
        return units

    def of_rank(self, rank: int) -> Unit:
        if not self._fleet.roster.find(rank):
            self.own_rank(rank)
        return next(unit for unit in self.within_reach() if rank in unit.ranks)

    def own_rank(self, number: int) -> tuple[Group, Rank]:
        for group in self._fleet.groups:
            for rank in group.ranks:
                if rank.plan.rank == number:
                    return group, rank
        if vacancy := self._fleet.roster.vacancies.get(number):
            raise OperationError(f"rank {number} {vacancy.member.last_error}; start its launcher")
        numbers = [member.rank for member in self._fleet.members]
        there = f"ranks are {numbers[0]} to {numbers[-1]}" if numbers else "no launcher has joined"
        elsewhere = " here; run this on the head for the others" if self._joined else ""
        raise OperationError(f"there is no rank {number}; {there}{elsewhere}")

    def ready(self) -> set[int]:
        return {member.group for member in self._fleet.members if member.state == "ready"}

    def check_cover(self, leaving: Collection[int], force: bool) -> None:
        ready = self.ready()
        if ready and ready <= set(leaving) and not force and not self._fleet.from_head.has_cover:
            last = next(unit for unit in self.within_reach() if unit.number == max(ready))
            raise OperationError(
                f"no other rank is ready to cover for {last}, so requests would have to wait; "
                "scale up first, or pass --force"
            )
