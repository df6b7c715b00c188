"""The unit of supervision: ranks that start, fail and restart together. Normally just one."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass

from fastdeploy_dp.ipc.cluster import GroupPart
from fastdeploy_dp.ipc.control import RankState
from fastdeploy_dp.launcher.node import Node, cancel
from fastdeploy_dp.launcher.policy import WATCH_INTERVAL, backoff, strikes_after
from fastdeploy_dp.launcher.rank import Rank
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.span import Span

SIGNAL_POLL = 0.02


@dataclass(frozen=True)
class StartFailure:
    summary: str
    log_tail: str
    exit_code: int = 1


class _PartnerEnded(Exception):
    """Another node's part of the group has ended, so this one must."""

    def __init__(self, part: GroupPart) -> None:
        self.part = part


class Group:
    def __init__(
        self, node: Node, ranks: list[Rank], loading: asyncio.Semaphore, release: Release, span: Span | None
    ) -> None:
        self.span = span  # None unless other nodes hold ranks of it too
        self.ranks = ranks
        self.release = release
        self.start_failure: StartFailure | None = None  # of the latest start, if that failed
        self.task: asyncio.Task[None] | None = None
        self._node = node
        self._loading = loading
        self._port_claims = ExitStack()

    def __str__(self) -> str:
        first, last = self.ranks[0].plan.rank, self.ranks[-1].plan.rank
        return f"rank {first}" if first == last else f"ranks {first}-{last}"

    @property
    def state(self) -> RankState:
        return self.ranks[0].state

    @property
    def settled(self) -> bool:
        return self.state == "ready" or self.start_failure is not None

    def advance(self, state: RankState) -> None:
        for rank in self.ranks:
            rank.advance(state)

    def start(self, release: Release) -> None:
        """Keeps the group running until `stop`."""
        self.release = release
        self.start_failure = None
        self.task = self._node.start_task(self._supervise())

    async def stop(self) -> None:
        await cancel(self.task)
        self.advance("restarting")
        if self.span:
            self.span.end(None)
        await self._end_processes()

    async def _supervise(self) -> None:
        cfg = self.release.rank_cfg
        strikes = 0
        while True:
            try:
                strikes = await self._live(strikes)
            except _PartnerEnded as ended:
                self._follow(ended.part)
                continue
            if self.span:
                self.span.end(self.start_failure.summary if self.start_failure else None)
            if strikes < cfg.crash_budget:
                await asyncio.sleep(backoff(strikes))
                continue
            if self.state != "failed":
                self._node.log.write(f"{self} failed; trying again every {cfg.retry_interval:g} s")
                self.advance("failed")
            await asyncio.sleep(cfg.retry_interval)

    def _follow(self, part: GroupPart) -> None:
        """The node that is at fault counts the strikes and backs off, and this one waits for it."""
        assert self.span
        self._node.log.write(f"restarting {self} with the rest of the group, on node {part.node_rank}")
        self.span.end(None)
        if self.state != "failed":
            self.advance("restarting")
        if part.failure:
            self.start_failure = StartFailure(f"node {part.node_rank}: {part.failure}", "")

    async def _live(self, strikes: int) -> int:
        """One life, from spawn until nothing of it is left. Returns the strikes after it."""
        cfg = self.release.rank_cfg
        if survivor := await self._end_processes():
            return self._wedged(survivor)
        if self.span:
            self._enter_phase("waiting for its group's other nodes")
            self.span.offer()
            await self._node.until(self.span.try_start)
        async with self._loading:
            plans = self.release.for_one_life([rank.plan for rank in self.ranks], self._port_claims)
            for rank in self.ranks:
                rank.spawn(self.release, plans)
            fault = await self._await_ready(cfg.startup_timeout)
        if fault is None and self.span:
            fault = await self._await_other_parts(self.span)
        uptime = None
        if fault is None:
            self.start_failure = None
            self.advance("ready")
            since = time.monotonic()
            fault = await self._await_fault(cfg.stall_timeout)
            uptime = time.monotonic() - since

        culprit, cause = fault
        killed = bool(culprit.child and culprit.child.killed)
        culprit.crashes += 1
        culprit.last_error = cause
        if self.state != "failed":
            self.advance("restarting")  # at once: API servers move its requests while it is cleared away
        survivor = await self._end_processes()
        if culprit.last_words:
            culprit.last_error = f"{cause}: {culprit.last_words.message}"
        summary = f"rank {culprit.plan.rank} {culprit.last_error}"
        self._node.log.write(summary)
        if uptime is None:
            code = culprit.last_words.exit_code if culprit.last_words else 1
            self.start_failure = StartFailure(summary, f"\n{culprit.log.excerpt()}", code)
        self._node.changed()
        if survivor:
            return self._wedged(survivor)
        return strikes_after(strikes, uptime=uptime, has_served=culprit.beat.has_served, killed=killed)

    def _enter_phase(self, phase: str) -> None:
        for rank in self.ranks:
            rank.phase = phase

    def _dead(self) -> Rank | None:
        """Raises _PartnerEnded first: that may be what ours died of."""
        if self.span and (part := self.span.ended_part):
            raise _PartnerEnded(part)
        return next((rank for rank in self.ranks if rank.ending), None)

    async def _await_other_parts(self, span: Span) -> tuple[Rank, str] | None:
        """Their own launchers keep their deadlines."""
        self._enter_phase("waiting for its group's other nodes")
        span.finish_loading()
        await self._node.until(lambda: self._dead() or span.all_loaded)
        return (dead, f"{dead.ending} while {dead.phase}") if (dead := self._dead()) else None

    async def _await_ready(self, timeout: float) -> tuple[Rank, str] | None:
        deadline = time.monotonic() + timeout
        while not (dead := self._dead()):
            late = next((rank for rank in self.ranks if not rank.has_signalled), None)
            if late is None:
                return None
            if time.monotonic() > deadline:
                remedy = f"raise --startup-timeout if {late.log.path} shows progress"
                return late, f"was still {late.phase} after {timeout:g} s; {remedy}"
            await asyncio.sleep(SIGNAL_POLL)
        return dead, f"{dead.ending} while {dead.phase}"

    async def _await_fault(self, stall_timeout: float) -> tuple[Rank, str]:
        while not (dead := self._dead()):
            for rank in self.ranks:
                if rank.silence.look(time.monotonic()) > stall_timeout:
                    return rank, f"made no progress for {stall_timeout:g} s (--stall-timeout)"
            await self._node.until(self._dead, WATCH_INTERVAL)
        return dead, str(dead.ending)

    async def _end_processes(self) -> Rank | None:
        """Returns a rank of which something survives."""
        ended = await asyncio.gather(*(rank.stop() for rank in self.ranks))
        self._port_claims.close()
        return next((rank for rank, gone in zip(self.ranks, ended, strict=True) if not gone), None)

    def _wedged(self, rank: Rank) -> int:
        """No replacement may start on a device that the old process still holds."""
        pid, devices = rank.child and rank.child.pid, ",".join(rank.plan.devices)
        rank.last_error = (
            f"has a process (pid {pid} or its child) that survives SIGKILL; reset device {devices}"
        )
        self.start_failure = StartFailure(f"rank {rank.plan.rank} {rank.last_error}", "")
        self._node.log.write(self.start_failure.summary)
        return self.release.rank_cfg.crash_budget
