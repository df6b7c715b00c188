"""The launcher's record of one rank, and of the process that currently is that rank."""

import time

import msgspec

from fastdeploy_dp.config.launch_spec import RankLaunchSpec
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.ipc.control import (
    Announcement,
    Failed,
    Member,
    RankHeartbeat,
    RankState,
    StartupPhase,
    decode_from_child,
)
from fastdeploy_dp.ipc.messages import Load
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.ipc.signal import IPCSignal
from fastdeploy_dp.launcher.node import STOP_GRACE, Node
from fastdeploy_dp.launcher.policy import Silence
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.procs.child import Child

NEXT: dict[RankState, set[RankState]] = {
    "starting": {"ready", "restarting", "failed"},
    "ready": {"draining", "restarting"},
    "draining": {"restarting"},
    "restarting": {"ready", "restarting", "failed"},
    "failed": {"ready", "restarting", "failed"},
}


class Rank:
    def __init__(self, node: Node, plan: RankPlan, ready_signal: IPCSignal) -> None:
        self.plan = plan
        self.log = node.open_log(f"rank {plan.rank}")
        self.state: RankState = "starting"
        self.child: Child | None = None
        self.crashes = 0
        self.last_error: str | None = None
        self._node = node
        self._ready_signal = ready_signal
        self._starts = self._epoch = 0
        self._earlier_prefill_tokens = 0
        self._forget_process()

    def _forget_process(self) -> None:
        self.phase = "starting Python"
        self.announcement: Announcement | None = None
        self.last_words: Failed | None = None
        self.beat = RankHeartbeat(Load(), has_served=False)
        self.silence = Silence(time.monotonic())

    def advance(self, state: RankState) -> None:
        if state not in NEXT[self.state]:
            raise RuntimeError(f"rank {self.plan.rank} cannot go from {self.state} to {state}")
        self.state = state
        self._node.changed()

    def spawn(self, release: Release, group: tuple[RankPlan, ...]) -> None:
        self._earlier_prefill_tokens += self.beat.load.prefill_tokens
        self._forget_process()
        self.log.excerpt()
        self._starts += 1
        self._epoch = next(self._node.epochs)
        node, plan = self._node, next(plan for plan in group if plan.rank == self.plan.rank)
        orders = RankLaunchSpec(
            PROTOCOL_VERSION,
            release.rank_cfg,
            plan,
            node.suffix,
            release.version,
            self._epoch,
            node.joined,
            group,
        )
        self.child = self._node.spawn(
            "fastdeploy_dp.service", msgspec.json.encode(orders), self._on_message, self.log
        )

    def _on_message(self, line: bytes) -> None:
        message = decode_from_child(line)
        self.silence.heard(time.monotonic())
        if isinstance(message, RankHeartbeat):
            self.beat = message
        elif isinstance(message, StartupPhase):
            self.phase = message.text
        elif isinstance(message, Announcement):
            self.announcement = message
        elif isinstance(message, Failed):
            self.last_words = message

    @property
    def has_signalled(self) -> bool:
        return bool(self._ready_signal.value[self.plan.local_rank]) and self.announcement is not None

    @property
    def ending(self) -> str | None:
        return self.child.ending if self.child else None

    async def stop(self) -> bool:
        """Ends the process and all it started. False if something survives SIGKILL."""
        self._ready_signal.value[self.plan.local_rank] = 0
        if self.child and not await self.child.stop(STOP_GRACE):
            return False
        self._ready_signal.value[self.plan.local_rank] = 0  # it may have signalled in its last moment
        for socket in folder_path(self._node.suffix).glob(f"rank-{self.plan.rank}-{self._epoch}.*"):
            socket.unlink()
        return True

    def member(self) -> Member:
        serving = self.state in ("ready", "draining")
        return Member(
            rank=self.plan.rank,
            role=self.plan.role,
            state=self.state,
            devices=self.plan.devices,
            group=self.plan.group,
            pid=self.child.live_pid if self.child else None,
            restarts=max(self._starts - 1, 0),
            crashes=self.crashes,
            last_error=self.last_error,
            announcement=self.announcement if serving else None,
            node_id=self.plan.node_id,
            earlier_prefill_tokens=self._earlier_prefill_tokens
            + (0 if serving else self.beat.load.prefill_tokens),
        )
