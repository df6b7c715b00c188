"""Gives a deployment a log folder that no other running one writes to, and no other user reads."""

import fcntl
import os
import re
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from fastdeploy_dp.errors import StartupError

KEPT_RUNS = 20
_OUR_LOGS = re.compile(r"(launcher|rank-\d+|api-\d+)\.log(\.1)?")


def claim_log_folder(named: str | None, suffix: str, resources: ExitStack) -> tuple[Path, int]:
    """Also returns the descriptor that holds its lock."""
    runs = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fastdeploy_dp"
    own_name = f"run-{time.strftime('%Y%m%d-%H%M%S')}-{suffix}"
    folder = Path(named).expanduser().absolute() if named else runs / own_name
    try:
        while (lock := _lock(folder, resources)) is None:
            folder /= own_name
        (folder / "launcher.log").touch(0o600)
        for path in folder.iterdir():  # a folder that the user named may be shared, and hold earlier logs
            if _OUR_LOGS.fullmatch(path.name) and path.is_file():
                with suppress(PermissionError):  # a mounted volume may have no modes
                    path.chmod(0o600)
    except OSError as error:
        raise StartupError(f"cannot write logs to {folder}: {error.strerror}; set --log-dir") from None
    if not named:
        for old in sorted(runs.glob("run-*"))[:-KEPT_RUNS]:
            with suppress(OSError), ExitStack() as held:
                if _lock(old, held) is not None:
                    shutil.rmtree(old)
    return folder, lock


def _lock(folder: Path, resources: ExitStack) -> int | None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    resources.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    except OSError:
        pass  # a network file system may have no such locks
    return descriptor
