"""A deployment's ranks at one moment, from the launcher's socket and the ledger, so without the API key."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.client.admin.control import LauncherClient
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.ipc.control import Description, Member
from fastdeploy_dp.ipc.counters import Column, read_totals, token_counts
from fastdeploy_dp.ipc.messages import Load

_PLAIN_FIELDS = ("rank", "role", "state", "pid", "devices", "group", "node_id", "restarts", "last_error")


@dataclass(frozen=True)
class StatusSnapshot:
    description: Description
    totals: NDArray[np.float64] | None  # None at a launcher that has joined a head, where they are counted
    taken: float

    @classmethod
    async def take(cls, launcher: LauncherClient) -> "StatusSnapshot":
        return cls(
            await launcher.describe(), read_totals(launcher.socket.parent, MAX_RANKS), time.monotonic()
        )

    def ranks(self, earlier: "StatusSnapshot | None" = None) -> list[dict[str, Any]]:
        """What cannot be known here is None. Rates are those since `earlier`."""
        return [
            {name: getattr(member, name) for name in _PLAIN_FIELDS}
            | self._load(member)
            | self._tokens(member.rank, earlier)
            for member in self.description.membership.members
        ]

    def _load(self, member: Member) -> dict[str, int | None]:
        load = self.description.loads.get(member.rank)
        if load is None:  # a joined launcher's rank, of which the head knows what it has been sent
            sent = None if self.totals is None else int(self.totals[member.rank, Column.OPEN])
            return {"load": sent, "running": None, "waiting": None, "kv_blocks_used": None}
        if member.state not in ("ready", "draining"):
            load = Load()  # the last report is of a process that has gone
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
