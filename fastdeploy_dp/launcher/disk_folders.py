"""Gives a deployment its private folders on disk: one for logs, and one for what must outlive a restart.

The state folder is named after the host and the port, so the next start there finds it again. With `--port 0`
no start is the successor of another, and the folder is temporary. Links in the run folder lead to it: API
servers follow one to the stored responses. Keepers follow the other to remove a temporary folder.
"""

import fcntl
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.ipc.response_store import LIFETIME_HOURS
from fastdeploy_dp.ipc.run_folder import HeldFolder, sweep_abandoned
from fastdeploy_dp.procs.keeper import DISK_LINK, TEMPORARY_LINK

KEPT_RUNS = 20
_OUR_LOGS = re.compile(r"(launcher|rank-\d+|api-\d+)\.log(\.1)?")


def _home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "fastdeploy_dp"


def lasting_folders() -> Path:
    return _home() / "deployments"


def claim_log_folder(named: str | None, suffix: str) -> HeldFolder:
    """One that no other running deployment writes to. Raises StartupError."""
    own_name = f"run-{time.strftime('%Y%m%d-%H%M%S')}-{suffix}"
    folder = Path(named).expanduser().absolute() if named else _home() / own_name
    try:
        while not (held := _lock(folder)):
            folder /= own_name
        (folder / "launcher.log").touch(0o600)
        for path in folder.iterdir():  # a folder that the user named may be shared, and hold earlier logs
            if _OUR_LOGS.fullmatch(path.name) and path.is_file():
                with suppress(PermissionError):  # a mounted volume may have no modes
                    path.chmod(0o600)
    except OSError as error:
        raise StartupError(f"cannot write logs to {folder}: {error.strerror}; set --log-dir") from None
    for old in () if named else sorted(_home().glob("run-*"))[:-KEPT_RUNS]:
        with suppress(OSError):
            if unused := _lock(old):
                shutil.rmtree(old, ignore_errors=True)
                unused.release()
    return held


def claim_state_folder(name: str | None, run_folder: Path, warn: Callable[[str], None]) -> HeldFolder | None:
    """A temporary one without a `name`. Also removes what other deployments have left and no longer need."""
    if name:
        try:
            folder = _claim_lasting(lasting_folders(), name)
            (run_folder / DISK_LINK).symlink_to(folder.path)
            return folder
        except OSError as error:
            warn(
                f"cannot write to {lasting_folders()} ({error.strerror}), so stored responses and "
                "changes by commands will not outlive a restart; set XDG_STATE_HOME"
            )
    # /var/tmp comes first, because /tmp is often in memory.
    usual = "/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp"
    root, prefix = Path(os.environ.get("TMPDIR") or usual).absolute(), f"fastdeploy-dp-store-{os.getuid()}-"
    path = root / (prefix + run_folder.name.rpartition("-")[2])
    try:
        list(sweep_abandoned(root.glob(f"{prefix}*")))
        for link in (TEMPORARY_LINK, DISK_LINK):
            (run_folder / link).symlink_to(path)
        return HeldFolder(path)
    except OSError as error:
        warn(f"responses cannot be stored in {root} ({error.strerror}); set TMPDIR to a writable folder")
        return None


def _claim_lasting(root: Path, name: str) -> HeldFolder:
    """Launchers that share a name, such as two worker nodes on one host, take the first free number."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    paths = (root / (f"{name}.{number}" if number else name) for number in itertools.count())
    held = next(filter(None, map(_lock, paths)))
    for other in root.iterdir():
        with suppress(OSError):
            _drop_expired_responses(other)
    return held


def _lock(path: Path) -> HeldFolder | None:
    """None if a running launcher has it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # a network file system may have no such locks
    return HeldFolder(path, descriptor, is_temporary=False)


def _drop_expired_responses(path: Path) -> None:
    touched = max(each.stat().st_mtime for each in (path, *path.iterdir()))
    # The time of a folder lags its last write by up to an hour.
    if time.time() - touched > (LIFETIME_HOURS + 1) * 3600 and (held := _lock(path)):
        try:
            shutil.rmtree(path / "responses", ignore_errors=True)
            path.rmdir()  # unless it holds a saved spec
        finally:
            held.release()
