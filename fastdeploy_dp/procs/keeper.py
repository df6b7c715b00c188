"""Stands between a parent and one child, and ends the child's whole tree when either dies.

A frozen child, or one whose children call setsid, cannot be trusted to clean up; this process can.
Run as a script with the standard library only, which keeps it to a few megabytes:

    keeper.py LIFELINE_FD RUN_FOLDER COMMAND...

On the lifeline it reports `pid N` and `exit CODE`, and each byte that it reads is a signal for the child.
The child may list files in the keeper's notes, to be removed when its tree has ended.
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


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *(ctypes.c_ulong(n) for n in (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Makes this process, not init, the new parent of any descendant whose parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def own_children() -> list[int]:
    """These pids are safe to signal: none can be reused until this process has waited for it."""
    children = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(entry))
    return children


def notes_path(run_folder: object, keeper: int | str) -> str:
    return f"{run_folder}/keeper-{keeper}.notes"


def remove_noted(notes: str) -> None:
    """Each line has an inode and a path, so a newer file of the same name is spared."""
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
    import shutil  # late, since it costs a megabyte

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


def _orders(lifeline: int) -> bytes | None:
    """The signals that the parent has asked for; None once it is dead."""
    try:
        return os.read(lifeline, 4096) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None


def _watch(child: int, lifeline: int, wakeup: int) -> None:
    """Returns when the child or the parent has died."""
    while (orders := _orders(lifeline)) is not None:
        for number in orders:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                _report(lifeline, f"exit {os.waitstatus_to_exitcode(ended[1])}")
                return
        if wakeup in select.select([lifeline, wakeup], [], [])[0]:
            os.read(wakeup, 4096)


def _end_tree() -> None:
    """Each round orphans the next generation, which then becomes ours."""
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
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # a keeper that was frozen too must wake to do its work
    os.set_inheritable(lifeline, False)
    os.set_blocking(lifeline, False)
    wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    # Held open, since another keeper may remove the run folder first.
    with open(notes_path(run_folder, os.getpid()), "w+") as notes:
        child = _spawn(command)
        _report(lifeline, f"pid {child}")
        _watch(child, lifeline, wakeup)
        _end_tree()
        remove_noted(notes.read())
    with suppress(OSError):
        os.unlink(notes.name)
    while orders := _orders(lifeline):
        pass
    if orders is None:
        _remove_folder(run_folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
