"""The new launcher's side of an upgrade. Older versions call `take_over`, so keep its signature."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from fastdeploy_dp.errors import UserError
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher.events import HandOverEnded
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
    state, code = handover.state, PackageFiles.read()
    holdings = handover.held.restore(LogWriter(Path(state.cfg.log_dir or ""), state.cfg.log_format))
    supervisor = Supervisor(holdings, state, code, handover)
    stop_signals = catch_stop_signals()
    commit()

    try:
        for descriptor in handover.descriptors:
            os.set_inheritable(descriptor, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        supervisor.log(f"version {code.version} has taken over")
        failed = Failed(
            f"{code.version} has resumed, because the installed version could not take over: {problem}"
        )
        supervisor.post(HandOverEnded(code.version, failed if problem else None))
        await supervisor.run(stop_signals)
    finally:
        holdings.release()
