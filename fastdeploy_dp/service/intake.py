"""A rank's ZMQ socket: requests in from any API server, outputs back to the one that asked."""

import itertools
import logging
import time
from collections import defaultdict

import msgspec
import zmq

from fastdeploy_dp.engine.engine import Engine
from fastdeploy_dp.ipc.messages import (
    Abort,
    FromRank,
    Generate,
    Load,
    Output,
    Refusal,
    Step,
    decode_to_rank,
    encode,
)

LOAD_INTERVAL = 0.1
MAX_MESSAGES_PER_STEP = 4096

log = logging.getLogger(__name__)


class Intake:
    def __init__(self, engine: Engine, address: str, listener_fd: int | None) -> None:
        """Binds `address`, or accepts on `listener_fd` if someone else has bound it."""
        self._engine = engine
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        # At its high-water mark ZMQ would drop tokens. The bound is upstream: API servers admit a limited
        # number of sequences, and one that stops reading is killed by the launcher.
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.RCVHWM, 0)
        if listener_fd is not None:
            self._socket.setsockopt(zmq.USE_FD, listener_fd)
        self._socket.bind(address)
        self._numbers = itertools.count()
        self._numbers_of: dict[bytes, dict[int, int]] = {}  # per peer: its key to the engine's
        self._owners: dict[int, tuple[bytes, int]] = {}
        self._trial_tokens = engine.load().prefill_tokens
        self._reported = Load()
        self._next_report = 0.0

    def load(self) -> Load:
        """Counts only what clients asked for, not the trial before the rank was ready."""
        load = self._engine.load()
        return msgspec.structs.replace(load, prefill_tokens=load.prefill_tokens - self._trial_tokens)

    def receive(self, wait: float) -> None:
        """Hands the engine what has arrived, waiting up to `wait` seconds for the first message."""
        for count in range(MAX_MESSAGES_PER_STEP):
            if not self._socket.poll(0 if count else int(wait * 1000)):
                return
            peer, *frames = self._socket.recv_multipart()
            try:
                message = decode_to_rank(frames[-1])
            except msgspec.DecodeError as error:
                log.warning("dropped a malformed message: %s", error)
                continue
            numbers = self._numbers_of.setdefault(peer, {})
            if isinstance(message, Generate):
                self._add(peer, message)
            elif isinstance(message, Abort):
                self._abort(numbers.pop(message.key, None))
            else:
                self._send(peer, Step([], self.load()))

    def _add(self, peer: bytes, request: Generate) -> None:
        number = next(self._numbers)
        try:
            self._engine.add(number, request)
        except ValueError as error:
            self._send(peer, Refusal(request.key, str(error)))
        else:
            self._numbers_of[peer][request.key] = number
            self._owners[number] = peer, request.key

    def _abort(self, number: int | None) -> None:
        if number is not None:
            del self._owners[number]
            self._engine.abort(number)

    def deliver(self, outputs: list[Output]) -> None:
        """Sends each API server its outputs in one message, and the load to all if that is due."""
        batches: defaultdict[bytes, list[Output]] = defaultdict(list)
        for output in outputs:
            number = output.key
            peer, output.key = self._owners[number]
            batches[peer].append(output)
            if output.finish:
                del self._owners[number], self._numbers_of[peer][output.key]
        load, now = self.load(), time.monotonic()
        due = now >= self._next_report if self._engine.has_work else load != self._reported
        if due:
            self._reported, self._next_report = load, now + LOAD_INTERVAL
        for peer in list(self._numbers_of if due else batches):
            self._send(peer, Step(batches[peer], load))

    def _send(self, peer: bytes, message: FromRank) -> None:
        try:
            self._socket.send_multipart([peer, encode(message)])
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            # That API server is dead, and nobody is left to read its requests.
            for number in self._numbers_of.pop(peer).values():
                self._abort(number)

    def close(self) -> None:
        self._context.destroy(linger=0)
