"""Runs an engine's server as a child of its rank, reads its output, and removes what it leaves behind."""

import asyncio
import logging
import os
import re
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import PortTaken, StartupError
from fastdeploy_dp.external.launch import EngineCommand
from fastdeploy_dp.procs.child import describe_exit
from fastdeploy_dp.procs.interpreter import without_own_path
from fastdeploy_dp.procs.keeper import notes_path, remove_noted
from fastdeploy_dp.procs.lines import LineReader
from fastdeploy_dp.procs.logs import TAIL_LINES, printable
from fastdeploy_dp.procs.orphans import RUN_MARK

STOP_GRACE = 1.2  # seconds from SIGTERM to SIGKILL; less than the launcher gives the rank itself
SHARED_MEMORY = "/dev/shm"
# The engines of a group, and all that they start, have the same value in this variable.
GROUP_MARK = "FASTDEPLOY_DP_GROUP"
# The programs that do the work of gcc, clang and nvcc, which engines run to build a kernel at its first use.
_COMPILERS = re.compile(r"cc1|cc1plus|lto1|clang(\+\+)?(-\d+)?|cicc|ptxas")

MAX_LINE_BYTES = 1 << 16
MAX_BACKLOG_LINES = 10_000
LINES_PER_FLUSH = 500  # far fewer than the logging queue holds
CLOSE_TIMEOUT = 5.0

RECENT_SECONDS = 60.0  # an older exception is one that the engine has survived
MAX_CHARACTERS = 300
_CLUE = re.compile(rb"Error|Exception|already in use|couldn't bind")
# A traceback's last line. vLLM puts a prefix such as `(EngineCore pid=7) ERROR [core.py:9] ` before it.
_EXCEPTION = re.compile(r"(?:^|[\])] )([\w.]*(?:Error|Exception)(?:: .*)?)$")
_PORT_TAKEN = re.compile("already in use|couldn't bind")  # the latter is llama-server's

log = logging.getLogger(__name__)


class EngineProcess:
    """`stop` ends the engine and its descendants. If the rank is killed first, the rank's keeper does."""

    def __init__(self, command: EngineCommand, plan: RankPlan, scratch: Path, *, log_output: bool) -> None:
        """Starts the engine. Raises StartupError.

        With `log_output`, its output goes through our logging. Otherwise it inherits our output streams.
        """
        self._shared_files = SharedFiles(scratch)
        self._tree: set[psutil.Process] = set()
        self._port = plan.engine_port
        self._diagnosis = Diagnosis()
        self._compilers: dict[int, float] = {}  # their CPU seconds, by pid
        self._group = str(plan.group_port or plan.engine_port)  # no other group on this host has that port
        self._has_started = self._is_stopped = False
        for path, text in command.files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        env = {
            name: value for name, value in without_own_path(os.environ).items() if name not in command.unset
        }
        # The engine inherits our CPU affinity, so pin this thread while it starts the engine. Then undo that,
        # so that the rank's own work can run on any free core.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, map(int, plan.devices) if plan.pinned else own_cores)
        try:
            self._process = subprocess.Popen(
                command.command,
                env=env | command.env | {GROUP_MARK: self._group},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if log_output else None,
                stderr=subprocess.STDOUT if log_output else None,
            )
        except OSError as error:
            raise StartupError(
                f"cannot run {command.command[0]}: {error.strerror}; check --engine-bin"
            ) from None
        finally:
            os.sched_setaffinity(0, own_cores)
        self.pid = self._process.pid
        self._output = EngineOutput(self._process.stdout, self._diagnosis) if self._process.stdout else None

    @property
    def exit_description(self) -> str | None:
        """How it ended, or None while it runs. Even code 0 is a failure: some failed starts end with it."""
        return None if (code := self._process.poll()) is None else describe_exit(code)

    @property
    def was_killed(self) -> bool:
        return self._process.poll() == -signal.SIGKILL

    def cpu_seconds(self) -> float:
        try:
            return sum(psutil.Process(self.pid).cpu_times()[:2])
        except psutil.Error:
            return 0.0

    def is_compiling(self) -> bool:
        """Whether a compiler has worked for its group since the previous call. All members wait for that."""
        earlier, self._compilers = self._compilers, {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if _COMPILERS.fullmatch(process.name()) and process.environ().get(GROUP_MARK) == self._group:
                    self._compilers[process.pid] = sum(process.cpu_times()[:2])
        return bool(self._compilers.items() - earlier.items())

    def track_resources(self, *, force: bool) -> None:
        """Records its descendants and their files in /dev/shm, which cannot be found once it has died.

        The search is slow, so without `force` it is made only if the contents of /dev/shm have changed.
        The first call with `force` marks the end of its start.
        """
        if (self._shared_files.has_news() or force) and not self.exit_description:
            with suppress(psutil.Error):
                own = psutil.Process(self.pid)
                self._tree = {p for p in self._tree if p.is_running()} | {own, *own.children(recursive=True)}
                self._shared_files.note(self._tree, may_be_borrowed=self._has_started)
        self._has_started |= force

    async def explain(self, error: StartupError, *, while_starting: bool) -> StartupError:
        """Stops the engine, and returns the error with the cause that its output shows."""
        is_port_taken = while_starting and self._stranger_has_port()
        if while_starting:  # no request waits, so let it finish saying why
            await self._wait_for_exit()
        await self.stop()
        message = str(error)
        if exceptions := self._diagnosis.exceptions():
            if not while_starting:  # their text may quote a prompt, and every key can read this in /status
                exceptions = list(dict.fromkeys(text.partition(":")[0] for text in exceptions))
            message += f"; the engine raised {' | then '.join(exceptions)}"
        if is_port_taken or (while_starting and self._diagnosis.saw_taken_port):
            return PortTaken(f"{message}; another program seems to have taken one of its ports")
        return StartupError(message)

    def _stranger_has_port(self) -> bool:
        self.track_resources(force=True)
        own = {process.pid for process in self._tree}
        with suppress(psutil.Error):
            listeners = (each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
            return any(
                each.laddr and each.laddr.port == self._port and each.pid not in own for each in listeners
            )
        return False

    async def _wait_for_exit(self) -> None:
        deadline = time.monotonic() + STOP_GRACE
        while not self.exit_description and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self.track_resources(force=True)
        self._process.send_signal(signal.SIGTERM)
        await self._wait_for_exit()
        for process in self._tree:
            with suppress(psutil.Error):
                process.kill()  # psutil checks the start time, so this cannot hit a reused pid
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_GRACE)
        self._shared_files.remove()
        if self._output:
            await self._output.close()


class Diagnosis:
    """Finds the cause of a failure in the output, where a long shutdown often follows it."""

    def __init__(self) -> None:
        self.saw_taken_port = False
        self._exceptions: deque[tuple[float, str]] = deque(maxlen=100)  # with the time of each

    def read(self, line: bytes) -> None:
        if not _CLUE.search(line):
            return
        text = printable(line[:4096].decode(errors="replace").rstrip())
        self.saw_taken_port |= bool(_PORT_TAKEN.search(text))
        if "WARNING" not in text and (found := _EXCEPTION.search(text)):
            self._exceptions.append((time.monotonic(), found[1][:MAX_CHARACTERS]))

    def exceptions(self) -> list[str]:
        """At most three recent ones, in order. The first is usually the cause of the others."""
        oldest = time.monotonic() - RECENT_SECONDS
        distinct = list(dict.fromkeys(text for seen, text in self._exceptions if seen > oldest))
        return distinct[:2] + distinct[2:][-1:]


class EngineOutput:
    """Logs the lines from `pipe`, so that the engine never waits for the launcher to read, as after Ctrl-Z.

    The logging queue drops the newest lines when it is full, but it is the last lines that explain why an
    engine failed. So a burst waits in a backlog here, which drops the oldest lines when it is full, and goes
    to the logging queue only as fast as the launcher reads.
    """

    def __init__(self, pipe: IO[bytes], diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._pipe = pipe
        self._backlog: deque[bytes] = deque(maxlen=MAX_BACKLOG_LINES)
        self._dropped = self._logged = 0
        self._logging: asyncio.Task[None] | None = None
        self._reader = LineReader(pipe.fileno(), self._on_line, limit=MAX_LINE_BYTES)

    def _on_line(self, line: bytes) -> None:
        self._diagnosis.read(line)
        self._dropped += len(self._backlog) == MAX_BACKLOG_LINES
        self._backlog.append(line)
        if self._logging is None or self._logging.done():
            self._logging = asyncio.create_task(self._log_backlog())

    async def _log_backlog(self) -> None:
        while self._backlog:
            if self._dropped:
                log.warning(
                    "dropped %d lines of the engine's output, because they could not be written in time",
                    self._dropped,
                )
                self._dropped = 0
            log.info("%s", self._backlog.popleft().decode(errors="replace"))
            self._logged += 1
            if self._logged % LINES_PER_FLUSH == 0:
                await asyncio.to_thread(_flush_log)

    async def close(self) -> None:
        """Call this once the engine has ended. It waits, with a deadline, until the last line is written."""
        self._reader.finish()
        self._pipe.close()
        if self._logging:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._logging, CLOSE_TIMEOUT)
        # If time ran out, skip ahead to the lines that an error message would quote.
        while len(self._backlog) > TAIL_LINES:
            self._backlog.popleft()
            self._dropped += 1
        await self._log_backlog()
        _flush_log()


def _flush_log() -> None:
    """Waits until the logging queue is empty, for at most the queue's own FLUSH_TIMEOUT."""
    for handler in logging.getLogger().handlers:
        handler.flush()


class SharedFiles:
    """A file belongs to the engine if it appeared after this object, and the engine maps or binds it.

    Once it serves, it may also map another engine's files. FastDeploy's prefill servers do that with a decode
    server's KV handles, which are written only once. So a file that a process outside the engine maps is then
    left alone. That cannot be asked earlier: the members of a group map each other's files as they start.

    The list also goes to our keeper's notes file, so the files are removed even if this process is killed.
    """

    def __init__(self, scratch: Path) -> None:
        """Also creates the folder `scratch`, which is removed along with the engine's files."""
        self._known = self._listed = _listing()
        self._notes = ""
        run_folder = os.environ.get(RUN_MARK)
        keeper_notes = Path(notes_path(run_folder, os.getppid())) if run_folder else None
        self._keeper_notes = keeper_notes if keeper_notes and keeper_notes.exists() else None
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        self._add(str(scratch))

    def has_news(self) -> bool:
        """Whether files have appeared in /dev/shm, or gone from it, since the last `note`."""
        return _listing() != self._listed

    def note(self, processes: Collection[psutil.Process], *, may_be_borrowed: bool) -> None:
        """Records the new files that any of `processes` uses."""
        self._listed = _listing()
        if new := self._listed - self._known:
            used = new.intersection(path for process in processes for path in _paths_used_by(process))
            self._known = self._known | used
            if used and may_be_borrowed:
                others = set(psutil.pids()) - {process.pid for process in processes}
                used.difference_update(*map(_mapped_paths, others))
            for path in used:
                self._add(path)

    def _add(self, path: str) -> None:
        with suppress(OSError):
            line = f"{os.lstat(path).st_ino} {path}\n"
            self._notes += line
            if self._keeper_notes:
                with self._keeper_notes.open("a") as notes:
                    notes.write(line)

    def remove(self) -> None:
        remove_noted(self._notes)


def _listing() -> set[str]:
    try:
        return {f"{SHARED_MEMORY}/{name}" for name in os.listdir(SHARED_MEMORY) if name.isprintable()}
    except OSError:
        return set()


def _paths_used_by(process: psutil.Process) -> list[str]:
    try:
        return _mapped_paths(process.pid) + [str(each.laddr) for each in process.net_connections("unix")]
    except (OSError, psutil.Error):
        return []


def _mapped_paths(pid: int) -> list[str]:
    """psutil's memory_maps is slow, because it makes the kernel count the pages of each mapping."""
    try:
        return re.findall(f"{SHARED_MEMORY}/.*", Path(f"/proc/{pid}/maps").read_text(errors="replace"))
    except OSError:
        return []
