"""The new launcher's side of an upgrade. Older versions call `take_over`, so keep its signature."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fastdeploy_dp.errors import UserError
from fastdeploy_dp.ipc.control import Done, Failed
from fastdeploy_dp.launcher.events import HandOverEnded
from fastdeploy_dp.launcher.reconcile import reconcile
from fastdeploy_dp.launcher.supervisor import Supervisor, catch_stop_signals
from fastdeploy_dp.launcher.upgrade.handover import STOP_SIGNALS, Handover
from fastdeploy_dp.procs.logs import LogWriter
from fastdeploy_dp.procs.package_files import PackageFiles


def take_over(state: bytes, commit: Callable[[], None], problem: str | None) -> int:
    """Runs the launcher, and returns its exit code. Until it calls `commit`, the old version can resume.

    `problem` is set if this is the old version, and says why the new one could not take over.
    """
    try:
        asyncio.run(_run(msgspec.json.decode(state, type=Handover), commit, problem))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return 0


async def _run(handover: Handover, commit: Callable[[], None], problem: str | None) -> None:
    """Nothing before `commit` may read from a child, or remove a file."""
    desired, observed, code = handover.desired, handover.observed, PackageFiles.read()
    desired.node = replace(desired.node, version=code.version)
    desired.settings_version += 1  # so that the first thing to happen is a new membership
    reconcile(desired, observed, handover.now)
    holdings = handover.held.restore(
        LogWriter(Path(desired.node.cfg.log_dir or ""), desired.node.cfg.log_format)
    )
    supervisor = Supervisor(holdings, desired, observed, code, handover)
    stop_signals = catch_stop_signals()
    commit()

    try:
        for descriptor in handover.descriptors:
            os.set_inheritable(descriptor, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if handover.operator is not None:
            await supervisor.control.adopt(handover.command_id, handover.operator)
        supervisor.log(f"version {code.version} has taken over")
        failed = Failed(
            f"{code.version} has resumed, because the installed version could not take over: {problem}"
        )
        supervisor.post(HandOverEnded(failed if problem else Done("")))
        await supervisor.run(stop_signals)
    finally:
        holdings.release()
