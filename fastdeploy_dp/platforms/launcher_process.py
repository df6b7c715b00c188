"""Runs a launcher as a child process, so that the calling program keeps its signals and its main thread.

The child is this module: python -m fastdeploy_dp.platforms.launcher_process PARENT_PID PIPE < CONFIG_JSON
It writes its reports to the descriptor PIPE, one JSON object per line.
"""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from fastdeploy_dp.client.admin import LauncherClient, LauncherGone, urls_of
from fastdeploy_dp.client.concurrency import run_blocking
from fastdeploy_dp.config.credentials import is_loopback
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError, UserError, error_from
from fastdeploy_dp.host import survey
from fastdeploy_dp.ipc.control import CONTROL_SOCKET, Description, Failed, to_line
from fastdeploy_dp.procs.interpreter import python_command
from fastdeploy_dp.procs.logs import TAIL_LINES, LogReader, log_path

STOP_TIMEOUT = 30.0  # seconds between the end of the drain and SIGKILL
_PR_SET_PDEATHSIG = 1


class LogLine(msgspec.Struct, frozen=True, tag=True):
    text: str  # as `serve` would print it
    log: str | None = "launcher"  # or "rank 3" or "api 0"; None for the banner
    level: int = logging.INFO


class Serving(msgspec.Struct, frozen=True, tag=True):
    run_folder: str


Report = LogLine | Serving | Failed
_decode_report = msgspec.json.Decoder(Report).decode


def _to_stderr(line: LogLine) -> None:
    print(line.text, file=sys.stderr, flush=True)


class LauncherProcess:
    """One run of a deployment. It ends when this process ends, even if this process is killed.

    Every method may be called from any thread, and from inside a running event loop. `on_output` is called in
    a background thread. `env` is added to the environment that the launcher inherits.
    """

    def __init__(
        self,
        cfg: Config,
        on_output: Callable[[LogLine], None] = _to_stderr,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.cfg = cfg
        self._on_output = on_output
        self._env = env or {}
        # These two are set once `start` has returned. A worker node has no URLs.
        self.urls: list[str] = []
        self.log_dir: Path | None = None
        self.exit_code: int | None = None  # None while it runs; -N if signal N killed it
        self._process: psutil.Popen | None = None  # psutil never signals a pid that has been reused
        self._client: LauncherClient | None = None  # set once it serves
        self._failed: Failed | None = None
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._spawning = threading.Lock()
        self._is_stopped = False
        self._settled = threading.Event()  # set once it serves or has exited
        self._ended = threading.Event()
        self._owner = os.getpid()

    def __enter__(self) -> "LauncherProcess":
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=kind is None)

    def start(self) -> "LauncherProcess":
        """Returns once the deployment serves. On StartupError or ConfigError, nothing is left running."""
        try:
            threading.Thread(target=self._run, name="launcher", daemon=True).start()
            self._settled.wait()  # the launcher enforces the startup timeout
            try:
                description = self.describe()
            except LauncherGone:
                self.wait(STOP_TIMEOUT)
                raise self.failure() from None
        except BaseException:
            self.stop(drain=False)
            raise
        self.urls, self.log_dir = urls_of(description), Path(description.log_dir)
        return self

    def stop(self, drain: bool = True) -> None:
        """Returns once the launcher has exited. With `drain`, open requests get `drain_timeout` first."""
        if os.getpid() != self._owner:
            return  # we are a fork of the owner, and must not stop its launcher
        with self._spawning:
            self._is_stopped = True
        try:
            # SIGTERM drains, and SIGINT stops at once. During startup, use SIGTERM: there is nothing to
            # drain, and SIGINT has no handler yet, so it would print a traceback.
            number = signal.SIGINT if self._client and not drain else signal.SIGTERM
            self._signal_and_wait(number, STOP_TIMEOUT + self.cfg.drain_timeout * drain)
        finally:
            self._signal_and_wait(signal.SIGKILL, STOP_TIMEOUT)

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit code, or None if it still runs after `timeout` seconds."""
        self._ended.wait(timeout)
        return self.exit_code

    def failure(self) -> UserError:
        """Why the launcher exited: its own error message, or else its exit code and last lines."""
        if self._failed:
            return error_from(self._failed.exit_code, self._failed.message, StartupError)
        code = self.exit_code or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return StartupError(f"the launcher {how}. End of its output:" + "\n  ".join(["", *self._tail]))

    def describe(self) -> Description:
        """The deployment's current ranks and ports. Raises OperationError."""
        if not self._client:
            raise LauncherGone("the deployment has not started")
        return run_blocking(self._client.describe())

    def _signal_and_wait(self, number: int, timeout: float) -> None:
        if self._process:
            with suppress(psutil.NoSuchProcess):
                self._process.send_signal(number)
            self.wait(timeout)

    def _run(self) -> None:
        """Lasts as long as the launcher, whose parent-death signal fires when this thread ends."""
        try:
            ours, theirs = os.pipe()
            with open(ours, "rb") as reports:
                with open(theirs, "wb"):
                    process = self._spawn(theirs)
                for line in reports:
                    if line.endswith(b"\n"):  # a killed launcher may leave half a line
                        self._on_report(_decode_report(line))
            self.exit_code = int(process.wait() or 0)  # None if this program ignores SIGCHLD
        except Exception as error:
            self._failed, self.exit_code = Failed(f"cannot run a launcher: {error}"), 1
        finally:
            self._ended.set()
            self._settled.set()

    def _spawn(self, pipe: int) -> psutil.Popen:
        command, env = python_command(__name__, {**os.environ, **self._env})
        with self._spawning, open(os.memfd_create("config"), "r+b") as stdin:
            if self._is_stopped:
                raise StartupError("it was stopped before it began")
            stdin.write(msgspec.json.encode(self.cfg))
            stdin.seek(0)
            self._process = psutil.Popen(
                [*command, str(os.getpid()), str(pipe)],
                pass_fds=[pipe],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                env=env,
                start_new_session=True,  # Ctrl-C goes only to our program, which then stops the launcher
            )
            return self._process

    def _on_report(self, report: Report) -> None:
        match report:
            case LogLine():
                self._tail.append(report.text)
                with suppress(OSError, ValueError):  # if the output is closed, drop the line and keep serving
                    self._on_output(report)
            case Serving():
                self._client = LauncherClient(Path(report.run_folder, CONTROL_SOCKET))
                self._settled.set()
            case Failed():
                self._failed = report
                if self._client:  # otherwise `start` raises it
                    self._on_report(LogLine(f"error: {report.message}", level=logging.ERROR))


def replica_log_path(replica: int, log_dir: object) -> str:
    return str(log_path(Path(str(log_dir)), f"rank {replica}"))


def read_tail(path: str, lines: int) -> str:
    with closing(LogReader(Path(path))) as reader:
        return "".join(f"{line.decode(errors='replace')}\n" for line in deque(reader.new_lines(), lines))


# The child's side.


class _Reporter(logging.Handler):
    """The launcher's console, and its other reports."""

    def __init__(self, pipe: int) -> None:
        super().__init__()
        self._pipe = pipe
        self._writing = threading.Lock()  # not the handler's own, which Python needs in order to exit

    def handle(self, record: logging.LogRecord) -> bool:
        self.send(LogLine(_encodable(record.getMessage()), record.name, record.levelno or logging.INFO))
        return True

    def on_serving(self, run_folder: Path) -> None:
        """Uses a thread, because a full pipe must not block the launcher's event loop."""
        threading.Thread(target=self.send, args=[Serving(str(run_folder))], daemon=True).start()

    def send(self, report: Report) -> None:
        data = to_line(report)
        with self._writing, suppress(BrokenPipeError):
            while data:
                data = data[os.write(self._pipe, data) :]


def _serve(parent: int, pipe: int) -> None:
    from fastdeploy_dp.launcher import start  # only the child needs the serving stack

    # Die with the parent; the keepers then kill everything else. This uses a parent-death signal, because the
    # parent's forked children would hold a lifeline pipe open.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)  # the parent died before the signal was set up
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block SIGINT, and a child inherits that
    reporter = _Reporter(pipe)
    try:
        cfg = _for_own_client(msgspec.json.decode(sys.stdin.buffer.read(), type=Config))
        host = survey(accelerators=cfg.may_use_accelerators)
        plan = make_plan(cfg, host)
        if plan.notice:
            reporter.send(LogLine(f"warning: {plan.notice}", level=logging.WARNING))
        start.serve(cfg, host, plan, console=reporter, on_serving=reporter.on_serving)
    except UserError as error:
        reporter.send(Failed(_encodable(str(error)), error.exit_code))
        sys.exit(error.exit_code)


def _for_own_client(cfg: Config) -> Config:
    """The calling program sends requests itself, so it needs a key and plain HTTP. Raises ConfigError."""
    if cfg.api_key_file and not cfg.api_key:
        raise ConfigError(
            "this program is itself a client of the deployment, so give it a key in FD_DP_API_KEY"
        )
    if not cfg.ssl_certfile:
        return cfg
    if not is_loopback(cfg.host):
        raise ConfigError(
            f"only `serve` and `sagemaker` use TLS, so {cfg.host} would be served without it; "
            "use one of those, or listen on 127.0.0.1"
        )
    return replace(cfg, ssl_certfile=None, ssl_keyfile=None, ssl_ca_certs=None, ssl_cert_reqs=0)


def _encodable(text: str) -> str:
    """A file name that is not UTF-8 leaves surrogates in a message, and JSON cannot hold those."""
    return text.encode(errors="replace").decode()


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
