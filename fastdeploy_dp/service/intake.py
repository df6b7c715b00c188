"""A rank's ZMQ socket: requests in from any API server, outputs back to the one that asked."""

import itertools
import time
from collections import defaultdict
from functools import partial

import msgspec
import zmq

from fastdeploy_dp.cache.transfer_threads import TransferOutcome
from fastdeploy_dp.engine.engine import Engine
from fastdeploy_dp.ipc.messages import (
    Abort,
    CheckTransfer,
    FromRank,
    Generate,
    Greeting,
    Load,
    Output,
    Refusal,
    Step,
    ToRank,
    TransferChecked,
)
from fastdeploy_dp.service.router_socket import RouterSocket

LOAD_INTERVAL = 0.1
MAX_MESSAGES_PER_STEP = 4096


class Intake:
    def __init__(self, engine: Engine, socket: RouterSocket) -> None:
        self._engine = engine
        self._socket = socket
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

    def wait(self, seconds: float) -> None:
        """Returns early when a message arrives or a transfer ends."""
        wakeups = [self._engine.tiers.threads.wakeup] if self._engine.tiers else []
        zmq.select([self._socket.raw, *wakeups], [], [], seconds)

    def receive(self) -> None:
        """Hands the engine what has arrived."""
        for _ in range(MAX_MESSAGES_PER_STEP):
            if not (received := self._socket.receive()):
                return
            peer, message = received
            if message is None:
                self._numbers_of.setdefault(peer, {})
                self._send(peer, Greeting(self.load(), self._engine.pool.cached_hashes.reported()))
            else:
                self._handle(peer, message)

    def _handle(self, peer: bytes, message: ToRank) -> None:
        numbers = self._numbers_of.setdefault(peer, {})
        if isinstance(message, Generate):
            self._add(peer, message)
        elif isinstance(message, Abort):
            self._abort(numbers.pop(message.key, None))
        elif isinstance(message, CheckTransfer) and self._engine.tiers:
            self._engine.tiers.check_peer(message.source, partial(self._tried, peer, message.source.token))

    def _tried(self, peer: bytes, token: str, outcome: TransferOutcome) -> None:
        self._send(peer, TransferChecked(token, isinstance(outcome, str), str(outcome)))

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
        """Sends each API server its outputs in one message, and all of them any news that is due."""
        batches: defaultdict[bytes, list[Output]] = defaultdict(list)
        for output in outputs:
            number = output.key
            peer, output.key = self._owners[number]
            batches[peer].append(output)
            if output.finish:
                del self._owners[number], self._numbers_of[peer][output.key]
        load, now = self.load(), time.monotonic()
        stored, dropped = self._engine.pool.cached_hashes.take_changes()
        # Reporting while there is work, changed or not, is also how a dead API server is noticed.
        due = now >= self._next_report if self._owners else load != self._reported
        due = due or bool(stored or dropped)
        if due:
            self._reported, self._next_report = load, now + LOAD_INTERVAL
        for peer in list(self._numbers_of if due else batches):
            self._send(peer, Step(batches[peer], load, stored, dropped))

    def _send(self, peer: bytes, message: FromRank) -> None:
        if not self._socket.send(peer, message):
            for number in self._numbers_of.pop(peer, {}).values():
                self._abort(number)
