"""All that a launcher holds besides its children. It keeps these through an upgrade."""

import socket
from dataclasses import dataclass

from fastdeploy_dp.ipc.run_folder import HeldFolder
from fastdeploy_dp.launcher.cluster.discovery import HeadAddress
from fastdeploy_dp.launcher.preflight import Listeners
from fastdeploy_dp.launcher.run_folder_guard import RunFolderGuard
from fastdeploy_dp.procs.logs import LogWriter


@dataclass(frozen=True)
class Holdings:
    suffix: str  # of the run folder
    logs: LogWriter
    log_lock: int  # a descriptor
    run_folder: HeldFolder
    disk_folder: HeldFolder | None
    guard: RunFolderGuard
    listeners: Listeners
    control: socket.socket
    head: HeadAddress | None

    def release(self) -> None:
        self.guard.close()
        if self.disk_folder:
            self.disk_folder.release()
        self.logs.flush()  # `logs -f` stops reading when the run folder goes
        self.run_folder.release()
