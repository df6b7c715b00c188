"""Runs a launcher as a child process, so that the calling program keeps its signals and its main thread.

The child is this module: python -m fastdeploy_dp.platforms.launcher_process PARENT_PID ERROR_FD < CONFIG_JSON
"""

import asyncio
import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from fastdeploy_dp.client.admin import LauncherClient, LauncherGone, urls_of
from fastdeploy_dp.client.concurrency import run_blocking
from fastdeploy_dp.config.credentials import is_loopback
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError, UserError, error_from
from fastdeploy_dp.host.survey import survey
from fastdeploy_dp.ipc.control import CONTROL_SOCKET, Description
from fastdeploy_dp.ipc.run_folder import own_folders
from fastdeploy_dp.procs.interpreter import python_command
from fastdeploy_dp.procs.lines import LineReader
from fastdeploy_dp.procs.logs import LogReader, log_path

STOP_TIMEOUT = 30.0  # seconds between the end of the drain and SIGKILL
_POLL_INTERVAL = 0.05
_PR_SET_PDEATHSIG = 1


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class LauncherProcess:
    """One run of a deployment. It ends when this process ends, even if this process is killed.

    Every method may be called from any thread, and from inside a running event loop. `on_output` is called in
    a background thread with each line that the launcher prints. `env` is added to the environment that the
    launcher inherits.
    """

    def __init__(
        self,
        cfg: Config,
        on_output: Callable[[str], None] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.cfg = cfg
        self._env = env or {}
        # These three are set once `start` has returned. A worker node has no URLs.
        self.urls: list[str] = []
        self.log_dir: Path | None = None
        self.pid: int | None = None
        self.exit_code: int | None = None  # None while it runs; -N if signal N killed it
        self._on_output = on_output or _to_stderr
        self._tail: deque[str] = deque(maxlen=20)
        self._fatal_error = ""
        self._signals: deque[int] = deque()
        self._serving = False
        self._settled = threading.Event()  # set once it serves or has exited
        self._ended = threading.Event()
        self._owner = os.getpid()
        # The parent-death signal fires when the thread that started the child ends, so this thread lives as
        # long as the launcher.
        self._thread = threading.Thread(target=self._run, name="launcher", daemon=True)

    @property
    def url(self) -> str:
        return self.urls[0]

    def __enter__(self) -> "LauncherProcess":
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=kind is None)

    def start(self) -> "LauncherProcess":
        """Returns once the deployment serves. On StartupError or ConfigError, nothing is left running."""
        try:
            self._thread.start()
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
        # SIGTERM drains, and SIGINT stops at once. During startup, use SIGTERM: there is nothing to drain,
        # and SIGINT has no handler yet, so it would print a traceback.
        self._signals.append(signal.SIGINT if self._serving and not drain else signal.SIGTERM)
        if self._thread.ident is None:
            return
        try:
            self.wait(STOP_TIMEOUT + self.cfg.drain_timeout * drain)
        finally:
            self._signals.append(signal.SIGKILL)
            self.wait(STOP_TIMEOUT)

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit code, or None if it still runs after `timeout` seconds."""
        self._ended.wait(timeout)
        return self.exit_code

    def failure(self) -> UserError:
        """Why the launcher exited: its own error message, or else its exit code and last lines."""
        if self._fatal_error:
            return error_from(self.exit_code, self._fatal_error, StartupError)
        code = self.exit_code or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return StartupError(f"the launcher {how}. End of its output:" + "\n  ".join(["", *self._tail]))

    def describe(self) -> Description:
        """The deployment's current ranks and ports. Raises OperationError."""
        return run_blocking(LauncherClient(self._run_folder() / CONTROL_SOCKET).describe())

    def _run_folder(self) -> Path:
        """Finds the launcher's run folder among its open file descriptors."""
        folders = set(own_folders())
        with suppress(OSError):
            for descriptor in Path(f"/proc/{self.pid}/fd").iterdir() if self.exit_code is None else ():
                with suppress(OSError):
                    if (target := descriptor.readlink()) in folders:
                        return target
        raise LauncherGone("the deployment has stopped; see its launcher's log")

    def _run(self) -> None:
        try:
            self.exit_code = asyncio.run(self._watch())
        except Exception as error:
            self._fatal_error = f"cannot run a launcher: {error}"
            self.exit_code = 1
        finally:
            self._ended.set()
            self._settled.set()

    async def _watch(self) -> int:
        if self._signals:  # `stop` came first, from another thread, and has not waited for a launcher
            raise StartupError("it was stopped before it began")
        # The launcher reports readiness with systemd's sd_notify protocol, so we listen as systemd would.
        name = f"fastdeploy-dp-{secrets.token_hex(8)}"
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifications,
            open(os.memfd_create("error"), encoding="utf-8") as error,
        ):
            notifications.bind(f"\0{name}")
            with self._spawn(f"@{name}", error.fileno()) as process:
                assert process.stdout
                self.pid = process.pid
                asyncio.get_running_loop().add_reader(
                    notifications, lambda: self._on_notification(notifications.recv(4096))
                )
                output = LineReader(process.stdout.fileno(), self._on_line)
                while process.poll() is None:
                    while self._signals:
                        process.send_signal(self._signals.popleft())
                    await asyncio.sleep(_POLL_INTERVAL)
                output.finish()
            error.seek(0)
            self._fatal_error = error.read()
        if self._fatal_error and self._serving:  # otherwise `start` raises it
            self._on_line(f"error: {self._fatal_error}".encode())
        return process.returncode

    def _spawn(self, notify_socket: str, error_fd: int) -> "subprocess.Popen[bytes]":
        env = {**os.environ, **self._env, "NOTIFY_SOCKET": notify_socket}
        command, env = python_command(__name__, env)
        with open(os.memfd_create("config"), "r+b") as stdin:
            stdin.write(msgspec.json.encode(self.cfg))
            stdin.seek(0)
            return subprocess.Popen(
                [*command, str(os.getpid()), str(error_fd)],
                pass_fds=[error_fd],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,  # Ctrl-C goes only to our program, which then stops the launcher
            )

    def _on_notification(self, assignments: bytes) -> None:
        if b"READY=1" in assignments.splitlines():
            self._serving = True
            self._settled.set()

    def _on_line(self, raw: bytes) -> None:
        line = raw.decode(errors="replace")
        self._tail.append(line)
        with suppress(OSError, ValueError):  # if the output is closed, drop the line and keep serving
            self._on_output(line)


def replica_log_path(replica: int, log_dir: object) -> str:
    return str(log_path(Path(str(log_dir)), f"rank {replica}"))


def read_tail(path: str, lines: int) -> str:
    with closing(LogReader(Path(path))) as reader:
        return "".join(f"{line.decode(errors='replace')}\n" for line in deque(reader.new_lines(), lines))


def _serve(parent: int, error_fd: int) -> None:
    """The child's side. If the launcher fails, this writes its message to `error_fd`."""
    from fastdeploy_dp.launcher import start  # only the child needs the serving stack

    # Die with the parent; the keepers then kill everything else. This uses a parent-death signal, because the
    # parent's forked children would hold a lifeline pipe open.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)  # the parent died before the signal was set up
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block SIGINT, and a child inherits that
    try:
        cfg = msgspec.json.decode(sys.stdin.buffer.read(), type=Config)
        if cfg.api_key_file and not cfg.api_key:
            raise ConfigError(
                "this program is itself a client of the deployment, so give it a key in FD_DP_API_KEY"
            )
        if cfg.ssl_certfile:
            if not is_loopback(cfg.host):
                raise ConfigError(
                    f"only `serve` and `sagemaker` use TLS, so {cfg.host} would be served without it; "
                    "use one of those, or listen on 127.0.0.1"
                )
            cfg = replace(cfg, ssl_certfile=None, ssl_keyfile=None, ssl_ca_certs=None, ssl_cert_reqs=0)
        host = survey(accelerators=cfg.may_use_accelerators)
        plan = make_plan(cfg, host)
        if plan.notice:
            print(f"warning: {plan.notice}", file=sys.stderr)
        start.serve(cfg, host, plan)
    except UserError as error:
        os.write(error_fd, str(error).encode(errors="replace"))
        sys.exit(error.exit_code)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
