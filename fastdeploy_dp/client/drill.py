"""Injects faults into a running deployment under load, and measures what its clients see."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, get_args

from fastdeploy_dp.client.admin import LauncherClient, ProgressCallback, urls_for_requests
from fastdeploy_dp.client.drill_streams import (
    CHAT_TOKENS_FACTOR,
    ClientImpact,
    DrillRequest,
    DrillResponse,
    Kind,
    SteadyLoad,
    compare_responses,
    make_chat_requests,
    make_requests,
    record_references,
)
from fastdeploy_dp.client.streams import StreamClient
from fastdeploy_dp.errors import OperationError, UserError
from fastdeploy_dp.experts.placement import lost_without
from fastdeploy_dp.ipc.control import Description, InjectFault, Member, RollingRestart

_POLL_INTERVAL = 0.05
# Seconds added to the deployment's own timeouts, for the restart backoff and for cleaning up a dead rank.
_GRACE = 30.0
_WAIT_FOR_ALL_KINDS = 5.0  # seconds; after that, a fault hits the rank that has the most kinds of stream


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
class KindReport:
    """The result for one kind of stream, over all faults. The field names are keys of `drill --json`."""

    kind: Kind
    failover: list[str]  # the values of its streams' header x-dp-failover
    interrupted: int  # streams whose rank was killed or frozen after their first output
    seen: ClientImpact


@dataclass(frozen=True)
class DrillReport:
    rounds: list[DrillRound]
    total: ClientImpact
    kinds: list[KindReport] = field(default_factory=list)
    skipped_kinds: dict[Kind, str] = field(default_factory=dict)  # with the reason

    def passed(self, *, allow_changed_texts: bool = False) -> bool:
        total = self.total
        changed = total.changed_texts and not allow_changed_texts
        not_recovered = any(each.problem for each in self.rounds)
        return not (total.failed or total.tokens_lost or total.tokens_repeated or changed or not_recovered)


def _ready_ranks(description: Description) -> dict[int, Member]:
    """Those of the first model, which is the one that a drill tests."""
    membership = description.membership
    model = membership.served[0].key if membership.served else 0
    return {m.rank: m for m in membership.members if m.state == "ready" and m.model == model}


def has_no_backup(description: Description) -> bool:
    """Whether requests wait while a rank is down, as with one group or with one copy of an expert."""
    ready = list(_ready_ranks(description).values())
    return _ready_groups(description) == 1 or any(lost_without([member], ready) for member in ready)


def _ready_groups(description: Description) -> int:
    return len({member.group for member in _ready_ranks(description).values()})


def _recovery_timeout(description: Description) -> float:
    return description.stall_timeout + description.startup_timeout + _GRACE


class Drill:
    """A deployment under load. Create one with `under_load`, and pass each fault to `measure`."""

    def __init__(
        self,
        launcher: LauncherClient,
        load: SteadyLoad,
        references: dict[DrillRequest, DrillResponse],
        skipped_kinds: dict[Kind, str],
        *,
        keeps_seeds: bool,
    ) -> None:
        self._launcher = launcher
        self._load = load
        self._compare = partial(compare_responses, references, keeps_seeds=keeps_seeds)
        self._skipped_kinds = skipped_kinds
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
        impact = self._compare(responses)
        self._rounds.append(DrillRound(fault, impact, seconds, problem))
        return self._rounds[-1]

    async def finish(self) -> DrillReport:
        """Ends the load. The total includes the streams that ended after the last round."""
        self._responses += await self._load.finish()
        kinds = [self._report_kind(kind) for kind in self._load.kinds]
        return DrillReport(self._rounds, self._compare(self._responses), kinds, self._skipped_kinds)

    def _report_kind(self, kind: Kind) -> KindReport:
        responses = [response for response in self._responses if response.request.kind == kind]
        failover = sorted({response.failover for response in responses if response.failover})
        interrupted = sum(response.was_interrupted for response in responses)
        return KindReport(kind, failover, interrupted, self._compare(responses))

    async def busy_rank(self) -> int:
        """The ready rank with the most kinds of our streams. Raises OperationError if none has any."""
        start = time.monotonic()
        while (waited := time.monotonic() - start) < _GRACE:
            ready = _ready_ranks(await self._launcher.describe())
            busy = [
                (len(set(kinds)), len(kinds), rank)
                for rank, kinds in self._load.kinds_by_rank().items()
                if rank in ready
            ]
            if busy and (max(busy)[0] == len(self._load.kinds) or waited > _WAIT_FOR_ALL_KINDS):
                return max(busy)[-1]
            await asyncio.sleep(_POLL_INTERVAL)
        raise OperationError(f"no rank began a stream in {_GRACE:g} s; see `status`")

    async def inject_fault(self, how: Literal["kill", "freeze"], *, groups: int = 1) -> None:
        """Kills or freezes a busy rank, and one of each of `groups` - 1 other groups at the same time.

        Waits until they are replaced. Raises OperationError.
        """
        before = await self._launcher.describe()
        busy, ready = await self.busy_rank(), _ready_ranks(await self._launcher.describe())
        by_group = {member.group: rank for rank, member in ready.items()}
        others = [rank for group, rank in by_group.items() if busy not in ready or group != ready[busy].group]
        ranks = [busy, *others[: groups - 1]]
        await asyncio.gather(*(self._harm(rank, how) for rank in ranks))
        await self._wait_until_replaced(before, set(ranks))

    async def _harm(self, rank: int, how: Literal["kill", "freeze"]) -> None:
        await self._launcher.run(InjectFault(rank, how))
        self._load.note_fault(rank)

    async def rolling_restart(self, say: ProgressCallback | None = None, *, with_kill: bool = False) -> None:
        """Restarts all ranks in turn, with force if some rank has no backup. Raises OperationError.

        `with_kill` kills the last group's rank while the first group is down.
        """
        before = await self._launcher.describe()
        restart = RollingRestart(force=has_no_backup(before), name=before.membership.served[0].names[0])
        rolling = asyncio.create_task(self._launcher.run(restart, say))
        try:
            if with_kill:
                await self._kill_during(rolling, before)
            await rolling
        finally:
            rolling.cancel()
        await self._wait_until_replaced(before, set(_ready_ranks(before)))

    async def _kill_during(self, rolling: "asyncio.Task[str]", before: Description) -> None:
        while not rolling.done():
            ready = _ready_ranks(await self._launcher.describe())
            if ready and len(ready) < len(_ready_ranks(before)):
                return await self._harm(max(ready), "kill")
            await asyncio.sleep(_POLL_INTERVAL)
        await rolling
        raise OperationError("the rolling restart ended before a rank could be killed; run the drill again")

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
    launcher: LauncherClient,
    *,
    streams: int,
    max_tokens: int,
    api_key: str | None = None,
    kinds: Collection[Kind] = get_args(Kind),
) -> AsyncIterator[Drill]:
    """Records reference responses, then keeps `streams` requests running. Raises OperationError.

    They are of those `kinds` that the model can answer.
    """
    description = await launcher.describe()
    membership = description.membership
    if membership.stage != "serving" or not _ready_ranks(description):
        raise OperationError(
            f"a drill needs a serving deployment with a ready rank, but this one is {membership.stage} "
            f"with {len(_ready_ranks(description))} ready; see `status`"
        )
    # Leave half of the context for the prompt.
    announcements = [
        member.announcement for member in _ready_ranks(description).values() if member.announcement
    ]
    limits = [each.max_model_len // 2 for each in announcements if each.max_model_len]
    requests = make_requests(min([max_tokens, *limits]))
    requests += make_chat_requests(min([CHAT_TOKENS_FACTOR * max_tokens, *limits]))
    requests = [request for request in requests if request.kind in kinds]
    urls, timeout = urls_for_requests(description), _recovery_timeout(description)
    async with StreamClient(
        urls,
        membership.served[0].names[0],
        api_key=api_key,
        token_timeout=timeout,
        fingerprint=description.fingerprint,
    ) as client:
        references, skipped = await record_references(client, requests, concurrency=streams)
        async with SteadyLoad(client, list(references), streams) as load:
            # Only the built-in engine, whose KV blocks we know, resumes a seed's random numbers.
            yield Drill(
                launcher, load, references, skipped, keeps_seeds=all(a.kv_blocks for a in announcements)
            )


async def run_drill(
    launcher: LauncherClient,
    say: ProgressCallback,
    *,
    streams: int,
    max_tokens: int,
    api_key: str | None = None,
    overlap: bool = True,
) -> DrillReport:
    """Kills a rank, freezes one, and does a rolling restart. It waits for recovery after each.

    With `overlap` and several groups, it goes on with faults that overlap.
    """
    description = await launcher.describe()
    stall_timeout, groups = description.stall_timeout, _ready_groups(description)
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
        if overlap and groups > 2:
            steps.append(
                ("kill two", "killing two ranks at once", partial(drill.inject_fault, "kill", groups=2))
            )
        if overlap and groups > 1:
            steps += [
                ("kill all", "killing all ranks at once", partial(drill.inject_fault, "kill", groups=groups)),
                (
                    "kill in rolling restart",
                    "restarting all ranks in turn, and killing one meanwhile",
                    partial(drill.rolling_restart, say, with_kill=True),
                ),
            ]
        for fault, announcement, step in steps:
            say(announcement)
            if (await drill.measure(fault, step)).problem:
                break  # inject no more faults into a deployment that has not recovered
        return await drill.finish()
