"""Gives a deployment a private folder on disk, for what is too large for its run folder in shared memory.

A link in the run folder leads to it. That is how API servers find it, and how keepers remove it if the
launcher is killed.
"""

import os
from collections.abc import Callable
from pathlib import Path

from fastdeploy_dp.ipc.run_folder import HeldFolder, sweep_abandoned
from fastdeploy_dp.procs.keeper import DISK_LINK


def claim_disk_folder(run_folder: Path, suffix: str, warn: Callable[[str], None]) -> HeldFolder | None:
    """Also removes the folders that dead deployments have left."""
    # /var/tmp comes first, because /tmp is often in memory.
    usual = "/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp"
    root, prefix = Path(os.environ.get("TMPDIR") or usual).absolute(), f"fastdeploy-dp-store-{os.getuid()}-"
    try:
        list(sweep_abandoned(root.glob(f"{prefix}*")))
        (run_folder / DISK_LINK).symlink_to(root / f"{prefix}{suffix}")
        return HeldFolder(root / f"{prefix}{suffix}")
    except OSError as error:
        warn(f"responses cannot be stored in {root} ({error.strerror}); set TMPDIR to a writable folder")
        return None
