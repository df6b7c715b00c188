"""The keeper: a small process between a parent and one child. If either dies, it kills the child's tree.

The child cannot be relied on for that, because it may be frozen, or its descendants may have called setsid.
The keeper runs as a script with only the standard library, which keeps it to a few megabytes:

    keeper.py LIFELINE_FD RUN_FOLDER COMMAND...

The lifeline is a socket to the parent. The keeper writes the lines `pid N` and `exit CODE` to it, and sends
each byte that it reads from it to the child as a signal number. End of file means that the parent is dead.

The child may list files in the keeper's notes file (see `notes_path`). The keeper removes those files after
the whole tree has exited.
"""

import ctypes
import os
import select
import signal
import sys
import time
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
DISK_LINK = "disk"  # in the run folder; it leads to the deployment's folder on disk, if there is one
TEMPORARY_LINK = "temporary"  # leads there too, if that folder is to end with the deployment


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *(ctypes.c_ulong(n) for n in (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Makes this process, not init, the new parent of any descendant whose parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def own_children() -> list[int]:
    """The pids of our direct children. They are safe to signal: a pid is not reused until we reap it."""
    children = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(entry))
    return children


def notes_path(run_folder: object, keeper: int | str) -> str:
    """The file that lists what the keeper with this pid must remove after its child's tree has exited."""
    return f"{run_folder}/keeper-{keeper}.notes"


def remove_noted(notes: str) -> None:
    """Removes the files in `notes`. Each line is `INODE PATH`, so a newer file at the same path is kept."""
    for line in notes.splitlines():
        inode, _, path = line.partition(" ")
        with suppress(OSError):
            if str(os.lstat(path).st_ino) != inode:
                continue
            if os.path.isdir(path):
                _remove_folder(path)
            else:
                os.unlink(path)


def _remove_folder(path: str) -> None:
    import shutil  # imported late, because it costs a megabyte in every keeper

    shutil.rmtree(path, ignore_errors=True)


def _spawn(command: list[str]) -> int:
    keeper = os.getpid()
    child = os.fork()
    if child == 0:
        try:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == keeper:
                os.execvp(command[0], command)
        except OSError as error:
            print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127)
    return child


def _report(lifeline: int, line: str) -> None:
    with suppress(OSError):
        os.write(lifeline, f"{line}\n".encode())


def _read_signals(lifeline: int) -> bytes | None:
    """The signal numbers that the parent has sent, or None if the parent is dead."""
    try:
        return os.read(lifeline, 4096) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None


def _is_parent_dead(lifeline: int) -> bool:
    while signals := _read_signals(lifeline):
        pass
    return signals is None


def _watch(child: int, lifeline: int, wakeup: int) -> None:
    """Forwards signals to the child, and returns when the child or the parent has died."""
    while (signals := _read_signals(lifeline)) is not None:
        for number in signals:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                _report(lifeline, f"exit {os.waitstatus_to_exitcode(ended[1])}")
                return
        if wakeup in select.select([lifeline, wakeup], [], [])[0]:
            os.read(wakeup, 4096)


def _kill_tree() -> None:
    """Kills our children until none is left. As a subreaper, we inherit their children in each round."""
    pause = 0.002
    with suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in own_children():
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(pause)
            pause = min(pause * 1.5, 0.5)


def main(lifeline: int, run_folder: str, command: list[str]) -> None:
    adopt_orphans()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # wake up to clean up, even if we were frozen
    os.set_inheritable(lifeline, False)
    os.set_blocking(lifeline, False)
    wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    # Read the link now and keep the notes file open, because another keeper may remove the run folder.
    disk_folder = os.path.realpath(f"{run_folder}/{TEMPORARY_LINK}")
    try:
        notes = open(notes_path(run_folder, os.getpid()), "w+")  # noqa: SIM115
    except FileNotFoundError:
        if _is_parent_dead(lifeline):  # since we were started, and the other keepers have cleaned up
            return
        raise
    with notes:
        child = _spawn(command)
        _report(lifeline, f"pid {child}")
        _watch(child, lifeline, wakeup)
        _kill_tree()
        remove_noted(notes.read())
    with suppress(OSError):
        os.unlink(notes.name)
    if _is_parent_dead(lifeline):  # it cannot remove its folders, so we do
        _remove_folder(disk_folder)
        _remove_folder(run_folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
