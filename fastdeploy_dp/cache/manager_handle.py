"""The rank's side of its cache manager: starts it, replaces it when it dies, and sends it commands."""

import logging
import os
import socket
import subprocess
import threading
from contextlib import suppress

import msgspec

from fastdeploy_dp.cache.messages import (
    PEER_TIMEOUT,
    CopyBlocks,
    ManagerReply,
    ManagerRequest,
    ManagerSetup,
    TransferError,
)
from fastdeploy_dp.procs.interpreter import python_command

RESTART_PAUSE = 0.2
SLOWEST_BYTES_PER_SECOND = 10e6

log = logging.getLogger(__name__)


class CacheManagerHandle:
    """Its methods may be called from any thread.

    The rank keeps the manager's listening sockets open, so a replacement is reached at the same addresses.
    """

    def __init__(self, setup: ManagerSetup, commands: socket.socket) -> None:
        self.incarnation = 0  # goes up when a manager dies
        self._setup = setup
        self._address = commands.getsockname()
        self._closing = threading.Event()
        self._process_changed = threading.Condition()
        self._process = self._spawn()
        self._watcher = threading.Thread(target=self._keep_running, name="cache-manager", daemon=True)
        self._watcher.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def _spawn(self) -> "subprocess.Popen[bytes]":
        setup = msgspec.structs.replace(self._setup, incarnation=self.incarnation)
        command, env = python_command("fastdeploy_dp.cache.manager", os.environ)
        inherited = [fd for fd in (setup.memory_fd, setup.commands_fd, setup.data_fd) if fd is not None]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, pass_fds=inherited, bufsize=0)
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(setup) + b"\n")
        return process

    def _keep_running(self) -> None:
        while True:
            with self._process as process:  # closes the pipe to its standard input afterwards
                code = process.wait()
            with self._process_changed:
                self.incarnation += 1
                self._process_changed.notify_all()
                if self._closing.wait(RESTART_PAUSE):
                    return
                log.warning("the cache manager ended with code %d; starting another", code)
                self._process = self._spawn()

    def call(self, command: CopyBlocks) -> ManagerReply:
        """Raises TransferError.

        A manager that does not answer in time is killed. So once this call has returned or raised, no
        manager touches the command's blocks any more.
        """
        incarnation = self.incarnation
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as incoming:
                size = len(command.sources) * command.length
                connection.settimeout(2 * PEER_TIMEOUT + size / SLOWEST_BYTES_PER_SECOND)
                connection.connect(self._address)
                connection.sendall(msgspec.msgpack.encode(ManagerRequest(incarnation, command)))
                connection.shutdown(socket.SHUT_WR)
                result = msgspec.msgpack.decode(incoming.read(), type=ManagerReply)
        except (OSError, msgspec.DecodeError):
            self._kill_and_wait(incarnation)
            raise TransferError("the cache manager died or froze") from None
        if result.error:
            raise TransferError(result.error)
        return result

    def _kill_and_wait(self, incarnation: int) -> None:
        with self._process_changed:
            if self.incarnation == incarnation:
                self._process.kill()
                self._process_changed.wait_for(
                    lambda: self.incarnation > incarnation or self._closing.is_set()
                )

    def close(self) -> None:
        self._closing.set()
        with self._process_changed:
            self._process.kill()
        self._watcher.join(PEER_TIMEOUT)
