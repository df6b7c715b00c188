"""The old launcher's side of an upgrade: check the new version, wait for a quiet moment, and execute it."""

import asyncio
import os
import shutil
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.launcher.controller import Controller
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.holdings import Holdings
from fastdeploy_dp.launcher.processes import Processes
from fastdeploy_dp.launcher.upgrade.handover import STOP_SIGNALS, Handover, HeldDescriptors
from fastdeploy_dp.procs.interpreter import ROOT
from fastdeploy_dp.procs.package_files import PackageFiles

CHECK_TIMEOUT = 120.0
QUIET_TIMEOUT = 120.0
POLL_INTERVAL = 0.02
_TRAMPOLINE = "fastdeploy_dp/launcher/upgrade/trampoline.py"


class Upgrader:
    def __init__(
        self,
        controller: Controller,
        now: Callable[[], float],
        holdings: Holdings,
        processes: Processes,
        report: Callable[[str], None],
        code: PackageFiles,
        earlier: Handover | None,
    ) -> None:
        self._controller = controller
        self._now = now
        self._holdings = holdings
        self._processes = processes
        self._report = report
        self._code = code
        self._own_root = holdings.run_folder.path / f"code-{code.version}"
        self._installed_root = Path(earlier.installed_root) if earlier else ROOT
        self._previous_root = Path(earlier.previous_root) if earlier else ROOT
        self._arguments = earlier.arguments if earlier else sys.orig_argv[1:]

    async def hand_over(self, *, back: bool) -> Failed | None:
        """Returns only if it fails or has nothing to do. Nothing has changed then."""
        target = self._previous_root if back else self._installed_root
        try:
            await asyncio.to_thread(self._save_own_code, self._versions_in_use(), target)
            if not back:
                self._report("checking the installed version")
                version = await self._check(target)
                if version == self._code.version:
                    return None
                self._report(f"handing over to {version}")
            await self._wait_for_a_quiet_moment()
            self._execute(self._handover(), target)
        except (OperationError, OSError) as error:
            return Failed(f"{self._code.version} goes on, because {error}")

    def _versions_in_use(self) -> set[str | None]:
        membership = self._controller.fleet.next_membership()
        return {m.code_version for m in membership.members} | {s.version for s in membership.api_servers}

    def _save_own_code(self, in_use: set[str | None], target: Path) -> None:
        """The installation may have overwritten our files, and we need them if we are to resume."""
        for folder in self._holdings.run_folder.path.glob("code-*"):
            if folder not in (ROOT, target) and folder.name.removeprefix("code-") not in in_use:
                shutil.rmtree(folder)
        if self._own_root != ROOT:
            self._code.write(self._own_root)

    async def _check(self, root: Path) -> str:
        output: deque[bytes] = deque([b"it printed nothing"], maxlen=1)
        state = msgspec.json.encode(self._handover())
        lines: list[bytes] = []
        checking = self._processes.run_to_end(
            f"{__package__}.check", state, lines.append, output.append, root
        )
        try:
            ending = await asyncio.wait_for(checking, CHECK_TIMEOUT)
        except asyncio.TimeoutError:
            raise OperationError(f"the installed version did not start in {CHECK_TIMEOUT:g} s") from None
        if not lines:
            raise OperationError(f"the installed version {ending}: {output[-1].decode(errors='replace')}")
        return lines[0].decode()

    async def _wait_for_a_quiet_moment(self) -> None:
        """Tasks do not survive the exec, so none may be under way."""
        deadline = self._now() + QUIET_TIMEOUT
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            activity = _activity(self._controller.fleet)
            if not activity:
                return
            if self._now() > deadline:
                raise OperationError(f"{activity}; try again when that has ended")

    def _handover(self) -> Handover:
        fleet = self._controller.fleet
        return Handover(
            PROTOCOL_VERSION,
            fleet.state,
            self._now(),
            HeldDescriptors.of(self._holdings),
            self._processes.table(),
            str(self._installed_root),
            str(self._own_root),
            self._arguments,
        )

    def _execute(self, handover: Handover, target: Path) -> NoReturn:
        """Raises OSError."""
        with open(os.memfd_create("handover"), "wb") as file:
            file.write(msgspec.json.encode(handover))
            file.flush()
            for descriptor in {file.fileno(), *handover.descriptors}:
                os.set_inheritable(descriptor, True)
            handlers = _hold_stop_signals()
            try:
                self._holdings.logs.flush()
                arguments = [self._own_root / _TRAMPOLINE, file.fileno(), target, self._own_root]
                os.execv(sys.executable, [sys.executable, *map(str, arguments), *self._arguments])
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _hold_stop_signals() -> dict[signal.Signals, signal.Handlers | Callable[..., object] | int | None]:
    """Keeps them pending for the next program. One that lands on another thread is passed to this one."""
    main = threading.get_ident()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    caught = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    return {each: signal.signal(each, lambda number, _: signal.pthread_kill(main, number)) for each in caught}


def _activity(fleet: Fleet) -> str | None:
    observed = fleet.state
    processes = [
        *filter(None, (rank.process for rank in observed.slots.values())),
        *observed.api_processes.values(),
    ]
    phases: set[str] = {status.phase for status in observed.groups.values()}
    phases |= {status.phase for status in observed.api_servers.values()}
    if observed.stop or observed.is_stopping:
        return "the deployment is stopping"
    if any(model.builds for model in observed.models.values()):
        return "a model is being fetched"
    if "stopping" in phases or any(each.exit and not (each.gone or each.unkillable) for each in processes):
        return "a process is being stopped"
    if any(each.announcement and not (each.signalled or each.exit) for each in processes):
        return "a rank is getting ready"
    if any(
        probe.under_way for worker in observed.registry.workers.values() for probe in worker.probes.values()
    ):
        return "a worker node's rank is being probed"
    return None
