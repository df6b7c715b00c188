"""The data behind the `status` command.

It comes from the control socket and the counters in shared memory, so it needs no API key.
"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.client.admin.control import LauncherClient
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.ipc.control import Description, Member
from fastdeploy_dp.ipc.counters import Column, health_of, read_totals, token_counts
from fastdeploy_dp.ipc.messages import Load

_PLAIN_FIELDS = ("rank", "role", "state", "pid", "devices", "group", "node_id", "restarts", "last_error")


@dataclass(frozen=True)
class StatusSnapshot:
    """The state and the counters of a deployment's ranks at one moment."""

    description: Description
    # Counters by rank and column. None on a node without API servers, since it is they that count.
    totals: NDArray[np.float64] | None
    taken: float  # on the monotonic clock

    @classmethod
    async def take(cls, launcher: LauncherClient) -> "StatusSnapshot":
        return cls(
            await launcher.describe(), read_totals(launcher.socket.parent, MAX_RANKS), time.monotonic()
        )

    def ranks(self, earlier: "StatusSnapshot | None" = None) -> list[dict[str, Any]]:
        """One dict per rank, with None for unknown values. Rates are measured since `earlier`."""
        names = {model.key: model.names[0] for model in self.description.membership.served}
        rows = self.description.cluster_numbers
        return [
            {name: getattr(member, name) for name in _PLAIN_FIELDS}
            | {"model": names.get(member.model), "version": member.code_version, "paused": member.is_paused}
            | {
                "health": None
                if self.totals is None
                else health_of(self.totals[rows.get(member.rank, member.rank)])
            }
            | {"experts": len(member.experts.ids) if member.experts else None}
            | self._load(member)
            | self._tokens(rows.get(member.rank, member.rank), earlier)
            for member in self.description.membership.members
        ]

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
