"""What a launcher passes to its successor. Sockets and locks are descriptors, which survive the exec."""

import signal
import socket
from functools import partial
from pathlib import Path

from msgspec import Struct

from fastdeploy_dp.ipc.run_folder import HeldFolder, folder_path
from fastdeploy_dp.launcher.cluster.discovery import HeadAddress
from fastdeploy_dp.launcher.holdings import Holdings
from fastdeploy_dp.launcher.preflight import Listeners
from fastdeploy_dp.launcher.processes import ProcessTable
from fastdeploy_dp.launcher.run_folder_guard import RunFolderGuard
from fastdeploy_dp.launcher.state import State
from fastdeploy_dp.procs.logs import LogWriter

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # blocked during the exec, so that none is lost


class HeldDescriptors(Struct, frozen=True):
    """`Holdings`, as numbers."""

    suffix: str
    disk_folder: tuple[str, bool] | None  # its path, and whether it is temporary
    head_address: str | None
    singles: dict[str, int]  # by the name of the lock or socket
    api: list[int]
    by_rank: list[int]
    guarded: dict[str, int]

    @staticmethod
    def of(holdings: Holdings) -> "HeldDescriptors":
        listeners, head, disk = holdings.listeners, holdings.head, holdings.disk_folder
        singles = {
            "run_folder": holdings.run_folder,
            "disk_folder": disk,
            "control": holdings.control,
            "probe": listeners.probe,
            "store": listeners.store,
            "head": head.listener if head else None,
        }
        return HeldDescriptors(
            holdings.suffix,
            (str(disk.path), disk.is_temporary) if disk else None,
            head.address if head else None,
            {name: each.fileno() for name, each in singles.items() if each} | {"log_lock": holdings.log_lock},
            [listener.fileno() for listener in listeners.api],
            [listener.fileno() for listener in listeners.by_rank],
            holdings.guard.descriptors,
        )

    def restore(self, logs: LogWriter) -> Holdings:
        singles, disk = self.singles, self.disk_folder
        named = {name: singles[name] for name in ("control", "probe", "store", "head") if name in singles}
        sockets = {
            number: socket.socket(fileno=number) for number in {*self.api, *self.by_rank, *named.values()}
        }
        by_name = {name: sockets[number] for name, number in named.items()}
        api, by_rank = [sockets[number] for number in self.api], [sockets[number] for number in self.by_rank]
        run_folder = HeldFolder(folder_path(self.suffix), singles["run_folder"])
        return Holdings(
            self.suffix,
            logs,
            singles["log_lock"],
            run_folder,
            HeldFolder(Path(disk[0]), singles["disk_folder"], is_temporary=disk[1]) if disk else None,
            RunFolderGuard(run_folder, partial(logs.write, "launcher"), self.guarded),
            Listeners(api, by_rank, by_name.get("probe"), by_name.get("store")),
            by_name["control"],
            HeadAddress(self.head_address, by_name.get("head")) if self.head_address else None,
        )


class Handover(Struct, frozen=True):
    protocol: int
    state: State
    now: float
    held: HeldDescriptors
    processes: ProcessTable
    installed_root: str  # the folder that holds the installed package
    previous_root: str  # the one that holds a copy of the version that is handing over
    arguments: list[str]  # of the first launcher, so that `ps` goes on showing them

    @property
    def descriptors(self) -> set[int]:
        held = self.held
        numbers = {*held.singles.values(), *held.api, *held.by_rank, *held.guarded.values()}
        for _, child in self.processes.children:
            numbers |= {child.lifeline, child.channel, child.output}
        return numbers
