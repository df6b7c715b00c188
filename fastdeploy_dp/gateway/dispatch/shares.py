"""Each key name's use of each model, over all API servers of the node, and whose turn follows from that.

The rule is the Virtual Token Counter (Sheng et al., 2024). A key name's *service* is the tokens that were
computed for it, divided by its weight, and the waiting name with the least service goes next. A name that
begins to wait is first raised to the level of the others, so time without requests earns no credit.
Flex requests have shares of their own, which come after all others.
"""

import math
from collections.abc import Collection, Mapping
from hashlib import blake2b
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.ipc.counters import ShareColumn

CLAIM_LIFETIME = 1.0  # seconds; the others do not wait for an API server that has frozen
# With too few places to divide, shares take turns. This is the lead in service at which a turn ends.
TURN_TOKENS = 2048
# Output is charged as it comes. Without an advance, places that come free together would all go to one name.
ADVANCE_TOKENS = 128
RETURN_SECONDS = 2.0  # after its last request has ended, a key name is expected to send another


class Share(NamedTuple):
    row: int  # of a model and a key name
    tier: int  # 1 for flex requests, else 0


class Claim(NamedTuple):
    """An API server's first waiting job. The lowest claim gets the next free place."""

    tier: int
    service: float
    priority: float
    arrived: float
    row: int

    def is_far_ahead_of(self, other: "Claim") -> bool:
        """If not, the other's server may fill further places. Strict turns would each cost a poll."""
        if self.row == other.row:
            return (self.tier, self.priority) < (other.tier, other.priority)
        return (self.tier, self.service + TURN_TOKENS) < (other.tier, other.service)


class Shares:
    def __init__(self, array: NDArray[np.float64], server: int) -> None:
        self._array, self._server = array, server
        self._own: memoryview[float] = array[server].data  # quicker than numpy
        self._rows: dict[tuple[int, str | None], int] = {}  # by the model's key and the key name
        self._rows_of_model: dict[int, list[int]] = {}
        self._weights = np.ones(array.shape[1])
        self._claimed: dict[int, Share] = {}  # by model

    def follow(self, models: Collection[int], names: Collection[str], weights: Mapping[str, float]) -> None:
        """A row is never reused. All servers hand rows out in the same order, and so agree without a lock."""
        ids = self._array[:, :-1, 0, ShareColumn.ID].max(axis=0)
        for pair in product(sorted(models), [None, *sorted(names)]):
            if pair not in self._rows:
                own_id = int.from_bytes(blake2b(repr(pair).encode(), digest_size=6).digest(), "big")
                usable = np.flatnonzero((ids == own_id) | (ids == 0))
                self._rows[pair] = row = int(usable[0]) if usable.size else len(ids)  # one for all the rest
                ids[row : row + 1] = self._own[row, 0, ShareColumn.ID] = own_id
                self._rows_of_model[pair[0]] = sorted({row, *self._rows_of_model.get(pair[0], ())})
            self._weights[self._rows[pair]] = weights.get(pair[1] or "", 1)

    def of(self, model: int, key_name: str | None, *, is_flex: bool) -> Share:
        return Share(self._rows.get((model, key_name), len(self._weights) - 1), int(is_flex))

    def add(self, share: Share, column: ShareColumn, amount: float = 1) -> None:
        self._own[share.row, share.tier, column] += amount

    def charge(self, share: Share, tokens: int) -> None:
        self.add(share, ShareColumn.SERVICE, tokens / self._weights[share.row])

    def service(self, share: Share) -> float:
        """With ADVANCE_TOKENS for each job that runs."""
        running = sum(self._array[:, share.row, share.tier, ShareColumn.RUNNING].tolist())
        return self._charged(share) + running * ADVANCE_TOKENS / float(self._weights[share.row])

    def _charged(self, share: Share) -> float:
        return float(sum(self._array[:, share.row, share.tier, ShareColumn.SERVICE].tolist()))

    def begin_wait(self, model: int, share: Share) -> None:
        rows = self._rows_of_model.get(model, ())
        if len(rows) > 1 and not self._array[:, share.row, share.tier, ShareColumn.WAITING].any():
            totals = self._array[:, rows, share.tier].sum(axis=0)
            service, is_waiting = totals[:, ShareColumn.SERVICE], totals[:, ShareColumn.WAITING] > 0
            level = service[is_waiting].min() if is_waiting.any() else service.max()
            self.add(share, ShareColumn.SERVICE, max(level - 1 - self._charged(share), 0))  # 1 wins a tie
        self.add(share, ShareColumn.WAITING)

    def end_wait(self, share: Share, seconds: float) -> None:
        self.add(share, ShareColumn.WAITING, -1)
        self.add(share, ShareColumn.WAITS)
        self.add(share, ShareColumn.WAIT_SECONDS, seconds)

    def end_run(self, share: Share, now: float) -> None:
        self.add(share, ShareColumn.RUNNING, -1)
        self._own[share.row, share.tier, ShareColumn.ENDED_AT] = now

    def places_to_keep(self, model: int, share: Share, now: float) -> float:
        """How many places of a batch this share must leave free, for shares that have no request waiting.

        It is 1 if such a share has just left, and is likely to return. While one still runs it is 0, so that
        no request waits in the engine to take its place. Otherwise there is no limit.
        """
        rows = [row for row in self._rows_of_model.get(model, ()) if row != share.row or share.tier]
        others = self._array[:, rows, 0].max(axis=0)
        others = others[others[:, ShareColumn.WAITING] == 0]
        is_running = others[:, ShareColumn.RUNNING] > 0
        if (others[~is_running, ShareColumn.ENDED_AT] > max(now - RETURN_SECONDS, 0)).any():
            return 1
        return 0 if is_running.any() else -math.inf

    def waiting_for(self, model: int) -> float:
        return float(self._array[..., ShareColumn.WAITING][:, self._rows_of_model.get(model, [])].sum())

    def has_waiting(self, key_name: str | None) -> bool:
        rows = [row for (_, name), row in self._rows.items() if name == key_name]
        return bool(self._array[:, rows, :, ShareColumn.WAITING].any())

    def totals_by_name(self) -> dict[str | None, NDArray[np.float64]]:
        totals, by_row = dict[str | None, NDArray[np.float64]](), self._array.sum(axis=(0, 2))
        for (_, name), row in self._rows.items():
            totals[name] = by_row[row] + totals.get(name, 0)
        return totals

    # Taking turns with the other API servers.

    def publish(self, model: int, claim: Claim | None, now: float) -> None:
        if earlier := self._claimed.pop(model, None):
            self._own[earlier.row, earlier.tier, ShareColumn.CLAIMED_AT] = 0
        if claim:
            self._claimed[model] = row, tier = Share(claim.row, claim.tier)
            self._own[row, tier, ShareColumn.CLAIM_PRIORITY] = claim.priority
            self._own[row, tier, ShareColumn.CLAIM_ARRIVED] = claim.arrived
            self._own[row, tier, ShareColumn.CLAIMED_AT] = now

    def lowest_claim_of_others(self, model: int, now: float) -> Claim | None:
        rows, claims = self._rows_of_model.get(model, []), []
        is_fresh = self._array[..., ShareColumn.CLAIMED_AT][:, rows] > max(now - CLAIM_LIFETIME, 0)
        for server, index, tier in np.argwhere(is_fresh).tolist() if is_fresh.any() else ():
            if server != self._server:
                cells = self._array[server, rows[index], tier]
                service = self.service(Share(rows[index], tier))
                order = cells[ShareColumn.CLAIM_PRIORITY], cells[ShareColumn.CLAIM_ARRIVED]
                claims.append(Claim(tier, service, *order, rows[index]))
        return min(claims, default=None)

    # Pausing.

    def must_yield(self, model: int, claim: Claim, in_engines: int, *, is_overdue: bool) -> list[Share]:
        """The shares that owe a place to this claim, the one that is furthest over its share first.

        Unless the claim `is_overdue`, only those that hold over twice as much as it then would, by weight.
        `in_engines` is the number of the claimant's jobs that a rank has been given, but has not begun.
        """
        if claim.tier or not (rows := self._rows_of_model.get(model)):
            return []
        totals = self._array[:, rows].sum(axis=0)
        held = self._array[:, claim.row, 0, ShareColumn.RUNNING].sum()
        if held == totals[..., ShareColumn.RUNNING].sum():  # nobody else runs, as is usual
            return []
        held -= in_engines
        would_hold, owing = (held + 1) / self._weights[claim.row], []
        for index, tier in np.argwhere(totals[..., ShareColumn.RUNNING]).tolist():
            running, weight = totals[index, tier, ShareColumn.RUNNING], self._weights[rows[index]]
            lead = self.service(Share(rows[index], tier)) - claim.service
            is_far_over = running / weight > 2 * would_hold or (running > 1 and not held)
            is_over = (running - 1) / weight >= would_hold or (lead > TURN_TOKENS and not held)
            if tier or (rows[index] != claim.row and lead > 0 and (is_far_over or (is_over and is_overdue))):
                owing.append((tier, running / weight, rows[index]))
        return [Share(row, tier) for tier, _, row in sorted(owing, reverse=True)]
