"""Injects faults into a running deployment under load, and measures what its clients see."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from fastdeploy_dp.client.admin.control import LauncherClient, ProgressCallback, urls_of
from fastdeploy_dp.client.drill.comparison import ClientImpact, DrillRequest, DrillResponse, compare_responses
from fastdeploy_dp.client.drill.load import SteadyLoad, make_requests, record_references
from fastdeploy_dp.client.stream_client import StreamClient
from fastdeploy_dp.errors import OperationError, UserError
from fastdeploy_dp.ipc.control import Description, InjectFault, Member, RollingRestart

_POLL_INTERVAL = 0.05
# Seconds added to the deployment's own timeouts, for the restart backoff and for cleaning up a dead rank.
_GRACE = 30.0


@dataclass(frozen=True)
class DrillRound:
    """The result of one fault, from its injection until the streams that it affected have ended.

    The field names are keys of `drill --json`.
    """

    fault: str
    seen: ClientImpact
    seconds_to_full_strength: float | None  # until all ranks were ready again
    problem: str | None  # why the deployment did not recover


@dataclass(frozen=True)
class DrillReport:
    rounds: list[DrillRound]
    total: ClientImpact

    def passed(self, *, allow_changed_texts: bool = False) -> bool:
        total = self.total
        changed = total.changed_texts and not allow_changed_texts
        not_recovered = any(each.problem for each in self.rounds)
        return not (total.failed or total.tokens_lost or total.tokens_repeated or changed or not_recovered)


def _ready_ranks(description: Description) -> dict[int, Member]:
    return {member.rank: member for member in description.membership.members if member.state == "ready"}


def has_one_ready_group(description: Description) -> bool:
    """If so, requests have to wait whenever a rank is down, because no other group can take them."""
    return len({member.group for member in _ready_ranks(description).values()}) == 1


def _recovery_timeout(description: Description) -> float:
    return description.stall_timeout + description.startup_timeout + _GRACE


class Drill:
    """A deployment under load. Create one with `under_load`, and pass each fault to `measure`."""

    def __init__(
        self,
        launcher: LauncherClient,
        client: StreamClient,
        load: SteadyLoad,
        references: dict[DrillRequest, DrillResponse],
    ) -> None:
        self._launcher = launcher
        self._client = client
        self._load = load
        self._references = references
        self._responses: list[DrillResponse] = []
        self._rounds: list[DrillRound] = []

    async def measure(self, fault: str, inject_and_recover: Callable[[], Awaitable[object]]) -> DrillRound:
        """Runs one round.

        `inject_and_recover` must cause the fault, and return once the deployment has recovered. If it raises
        a UserError, that becomes the round's `problem`.
        """
        start, seconds, problem = time.monotonic(), None, None
        try:
            await inject_and_recover()
            seconds = time.monotonic() - start
        except UserError as error:
            problem = str(error)
        responses = await self._load.collect()
        self._responses += responses
        impact = compare_responses(self._references, responses)
        self._rounds.append(DrillRound(fault, impact, seconds, problem))
        return self._rounds[-1]

    async def finish(self) -> DrillReport:
        """Ends the load. The total includes the streams that ended after the last round."""
        self._responses += await self._load.finish()
        return DrillReport(self._rounds, compare_responses(self._references, self._responses))

    async def busy_rank(self) -> int:
        """The ready rank with the most of our streams. Raises OperationError if none has any."""
        deadline = time.monotonic() + _GRACE
        while time.monotonic() < deadline:
            ready = _ready_ranks(await self._launcher.describe())
            for rank, _ in self._client.open_streams.most_common():
                if rank in ready:
                    return rank
            await asyncio.sleep(_POLL_INTERVAL)
        raise OperationError(f"no rank began a stream in {_GRACE:g} s; see `status`")

    async def inject_fault(self, how: Literal["kill", "freeze"]) -> None:
        """Kills or freezes a busy rank, and waits until it is replaced. Raises OperationError."""
        before = await self._launcher.describe()
        rank = await self.busy_rank()
        await self._launcher.run(InjectFault(rank, how))
        await self._wait_until_replaced(before, {rank})

    async def rolling_restart(self, say: ProgressCallback | None = None) -> None:
        """Restarts all ranks in turn, with force if there is only one group. Raises OperationError."""
        before = await self._launcher.describe()
        await self._launcher.run(RollingRestart(force=has_one_ready_group(before)), say)
        await self._wait_until_replaced(before, set(_ready_ranks(before)))

    async def _wait_until_replaced(self, before: Description, replaced: set[int]) -> None:
        # A killed or frozen rank is listed as ready until the launcher notices, so wait for a new pid too.
        old_pids = {member.pid for member in before.membership.members if member.rank in replaced}
        wanted = _ready_ranks(before).keys() | replaced
        timeout = _recovery_timeout(before)
        deadline = time.monotonic() + timeout
        while True:
            members = (await self._launcher.describe()).membership.members
            late = [m for m in members if m.rank in wanted and (m.state != "ready" or m.pid in old_pids)]
            if not late:
                return
            if failed := next((member for member in late if member.state == "failed"), None):
                raise OperationError(f"rank {failed.rank} did not come back: {failed.last_error}")
            if time.monotonic() > deadline:
                raise OperationError(f"rank {late[0].rank} was not replaced in {timeout:g} s")
            await asyncio.sleep(_POLL_INTERVAL)


@asynccontextmanager
async def under_load(
    launcher: LauncherClient, *, streams: int, max_tokens: int, api_key: str | None = None
) -> AsyncIterator[Drill]:
    """Records reference responses, then keeps `streams` requests running. Raises OperationError."""
    description = await launcher.describe()
    membership = description.membership
    if membership.stage != "serving" or not _ready_ranks(description):
        raise OperationError(
            f"a drill needs a serving deployment with a ready rank, but this one is {membership.stage} "
            f"with {len(_ready_ranks(description))} ready; see `status`"
        )
    # Leave half of the context for the prompt.
    limits = [member.announcement.max_model_len // 2 for member in membership.members if member.announcement]
    requests = make_requests(min([max_tokens, *limits]))
    urls, timeout = urls_of(description), _recovery_timeout(description)
    async with StreamClient(urls, membership.names[0], api_key=api_key, token_timeout=timeout) as client:
        references = await record_references(client, requests, concurrency=streams)
        async with SteadyLoad(client, requests, streams) as load:
            yield Drill(launcher, client, load, references)


async def run_drill(
    launcher: LauncherClient,
    say: ProgressCallback,
    *,
    streams: int,
    max_tokens: int,
    api_key: str | None = None,
) -> DrillReport:
    """Kills a rank, freezes one, and does a rolling restart. It waits for recovery after each."""
    stall_timeout = (await launcher.describe()).stall_timeout
    say("recording reference responses")
    async with under_load(launcher, streams=streams, max_tokens=max_tokens, api_key=api_key) as drill:
        steps: list[tuple[str, str, Callable[[], Awaitable[object]]]] = [
            ("none", f"running {streams} streams without a fault", drill.busy_rank),
            ("kill", "killing a busy rank", lambda: drill.inject_fault("kill")),
            (
                "freeze",
                f"freezing a busy rank; it is replaced after {stall_timeout:g} s (--stall-timeout)",
                lambda: drill.inject_fault("freeze"),
            ),
            ("rolling restart", "restarting all ranks in turn", lambda: drill.rolling_restart(say)),
        ]
        for fault, announcement, step in steps:
            say(announcement)
            if (await drill.measure(fault, step)).problem:
                break  # inject no more faults into a deployment that has not recovered
        return await drill.finish()
