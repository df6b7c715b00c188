"""A launcher as a child of this process, for programs whose signals and main thread are their own."""

import asyncio
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from fastdeploy_dp.client.admin.control import LauncherClient, LauncherGone, urls_of
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError, UserError, error_from
from fastdeploy_dp.ipc.control import CONTROL_SOCKET, Description
from fastdeploy_dp.ipc.run_folder import own_folders
from fastdeploy_dp.procs.interpreter import python_command
from fastdeploy_dp.procs.lines import LineReader

STOP_TIMEOUT = 30.0  # after the drain, and before SIGKILL
_POLL_INTERVAL = 0.05
_ERROR_PREFIX = "error: "


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class LauncherProcess:
    """One run of a deployment. It ends with this process, however that ends.

    Any thread may call any method, also inside a running event loop. `on_output` gets each line that the
    launcher prints, in a thread of its own. `env` adds to the variables that it inherits.
    """

    def __init__(
        self,
        cfg: Config,
        on_output: Callable[[str], None] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.cfg = cfg
        self._env = env or {}
        # These three are known once `start` has returned. A launcher that joins a head has no URL.
        self.urls: list[str] = []
        self.log_dir: Path | None = None
        self.pid: int | None = None
        self.exit_code: int | None = None  # None while it runs; negative for a signal
        self._on_output = on_output or _to_stderr
        self._tail: deque[str] = deque(maxlen=20)
        self._fatal_error: deque[str] = deque(maxlen=200)
        self._signals: deque[int] = deque()
        self._serving = False
        self._settled = threading.Event()  # serving or ended
        self._ended = threading.Event()
        self._owner = os.getpid()
        # The kernel ties a child to the thread that made it, so this one lives as long as the launcher.
        self._thread = threading.Thread(target=self._run, name="launcher", daemon=True)

    @property
    def url(self) -> str:
        return self.urls[0]

    def __enter__(self) -> "LauncherProcess":
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=kind is None)

    def start(self) -> "LauncherProcess":
        """Returns when it serves. Raises StartupError or ConfigError, and then nothing is left running."""
        try:
            self._thread.start()
            self._settled.wait()  # the launcher has the deadlines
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
        """Returns when it has ended. With `drain`, open requests first get `drain_timeout` to finish."""
        if os.getpid() != self._owner:
            return  # a forked copy, unwinding
        # While it starts there is nothing to drain, and no handler yet that would make SIGINT quiet.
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
        """Why it ended, in its own words."""
        if self._fatal_error:
            return error_from(
                self.exit_code, "\n".join(self._fatal_error).removeprefix(_ERROR_PREFIX), StartupError
            )
        code = self.exit_code or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return StartupError(f"the launcher {how}. End of its output:" + "\n  ".join(["", *self._tail]))

    def describe(self) -> Description:
        """Its ranks and ports as they are now. Raises OperationError."""
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may have a loop already
            return thread.submit(
                asyncio.run, LauncherClient(self._run_folder() / CONTROL_SOCKET).describe()
            ).result()

    def _run_folder(self) -> Path:
        """The one that it holds open."""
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
            self._fatal_error.append(f"cannot run a launcher: {error}")
            self.exit_code = 1
        finally:
            self._ended.set()
            self._settled.set()

    async def _watch(self) -> int:
        # It says that it serves as it would to systemd.
        name = f"fastdeploy-dp-{secrets.token_hex(8)}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifications:
            notifications.bind(f"\0{name}")
            with self._spawn(f"@{name}") as process:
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
        return process.returncode

    def _spawn(self, notify_socket: str) -> "subprocess.Popen[bytes]":
        env = {**os.environ, **self._env, "NOTIFY_SOCKET": notify_socket}
        command, env = python_command(f"{__package__}.launcher_child", env)
        with open(os.memfd_create("config"), "r+b") as stdin:
            stdin.write(msgspec.json.encode(self.cfg))
            stdin.seek(0)
            return subprocess.Popen(
                [*command, str(os.getpid())],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,  # Ctrl-C reaches our program alone, which decides
            )

    def _on_notification(self, assignments: bytes) -> None:
        if b"READY=1" in assignments.splitlines():
            self._serving = True
            self._settled.set()

    def _on_line(self, raw: bytes) -> None:
        line = raw.decode(errors="replace")
        if self._fatal_error or line.startswith(_ERROR_PREFIX):
            self._fatal_error.append(line)
            if not self._serving:
                return  # `start` raises it
        self._tail.append(line)
        with suppress(OSError, ValueError):  # a closed output costs lines, not the deployment
            self._on_output(line)
