"""The rank's hold on its cache manager: keeps one running, and calls it."""

import logging
import os
import socket
import subprocess
import threading
from contextlib import suppress

import msgspec

from fastdeploy_dp.cache.commands import PEER_TIMEOUT, Call, Command, Result, Setup, TransferError
from fastdeploy_dp.procs.interpreter import python_command

RESTART_PAUSE = 0.2
SLOWEST_BYTES_PER_SECOND = 10e6

log = logging.getLogger(__name__)


class ManagerHandle:
    """Its methods may be called from any thread.

    `commands` and the data socket stay open here, so that their addresses outlive each process.
    """

    def __init__(self, setup: Setup, commands: socket.socket) -> None:
        self.life = 0  # goes up once a process has died, and with it the host tier's contents
        self._setup = setup
        self._address = commands.getsockname()
        self._closing = threading.Event()
        self._changing = threading.Condition()
        self._process = self._spawn()
        self._watcher = threading.Thread(target=self._keep_running, name="cache-manager", daemon=True)
        self._watcher.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def _spawn(self) -> "subprocess.Popen[bytes]":
        setup = msgspec.structs.replace(self._setup, life=self.life)
        command, env = python_command("fastdeploy_dp.cache.manager", os.environ)
        inherited = [fd for fd in (setup.memory_fd, setup.commands_fd, setup.data_fd) if fd is not None]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, pass_fds=inherited, bufsize=0)
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(setup) + b"\n")
        return process

    def _keep_running(self) -> None:
        while True:
            with self._process as process:  # closes its pipe afterwards
                code = process.wait()
            with self._changing:
                self.life += 1
                self._changing.notify_all()
                if self._closing.wait(RESTART_PAUSE):
                    return
                log.warning("the cache manager ended with code %d; starting another", code)
                self._process = self._spawn()

    def call(self, command: Command, life: int | None = None) -> str:
        """Returns the protocol used, or raises TransferError. Either way, the blocks are then left alone."""
        life = self.life if life is None else life
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as incoming:
                size = len(command.blocks) * self._setup.block_bytes
                connection.settimeout(2 * PEER_TIMEOUT + size / SLOWEST_BYTES_PER_SECOND)
                connection.connect(self._address)
                connection.sendall(msgspec.msgpack.encode(Call(life, command)))
                connection.shutdown(socket.SHUT_WR)
                result = msgspec.msgpack.decode(incoming.read(), type=Result)
        except (OSError, msgspec.DecodeError):
            self._end(life)
            raise TransferError("the cache manager died or froze") from None
        if result.error:
            raise TransferError(result.error)
        return result.protocol

    def _end(self, life: int) -> None:
        with self._changing:
            if self.life == life:
                self._process.kill()
                self._changing.wait_for(lambda: self.life > life or self._closing.is_set())

    def close(self) -> None:
        self._closing.set()
        with self._changing:
            self._process.kill()
        self._watcher.join(PEER_TIMEOUT)
