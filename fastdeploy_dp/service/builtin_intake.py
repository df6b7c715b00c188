"""Passes requests from a rank's ZMQ socket to the built-in engine, and sends the engine's outputs back."""

import itertools
import time
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import zmq

from fastdeploy_dp.cache.tiers import TransferOutcome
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

if TYPE_CHECKING:
    from fastdeploy_dp.engine.engine import Engine
    from fastdeploy_dp.service.rank_experts import RankExperts

LOAD_INTERVAL = 0.1
MAX_MESSAGES_PER_STEP = 4096


class BuiltinIntake:
    """Each API server (a "peer") numbers its own requests, so two of them can use the same key.

    The intake therefore gives every request a new key for the engine, and translates it back in the outputs.
    """

    def __init__(self, engine: "Engine", socket: RouterSocket, experts: "RankExperts | None" = None) -> None:
        self._experts = experts
        self._engine = engine
        self._socket = socket
        self._new_engine_keys = itertools.count()
        self._engine_keys: dict[bytes, dict[int, int]] = {}  # by peer, then by the peer's key
        self._owners: dict[int, tuple[bytes, int]] = {}  # by engine key: the peer and the peer's key
        self._warmup_tokens = engine.load().prefill_tokens
        self._reported_load = Load()
        self._next_report = 0.0

    def load(self) -> Load:
        """The engine's load, without the prompt tokens of the warm-up request."""
        load = self._engine.load()
        rows = self._experts.rows_computed() if self._experts else ()
        tokens = load.prefill_tokens - self._warmup_tokens
        return msgspec.structs.replace(load, prefill_tokens=tokens, expert_rows=rows)

    def wait(self, seconds: float) -> None:
        """Returns early when a message or an expert call arrives, or a KV transfer ends."""
        wakeups = [self._engine.tiers.threads.wakeup] if self._engine.tiers else []
        calls = self._experts.exchange.wakeups if self._experts else []
        zmq.select([self._socket.raw, *wakeups, *calls], [], [], seconds)

    def receive(self) -> None:
        """Handles the messages that have arrived, without waiting for more."""
        for _ in range(MAX_MESSAGES_PER_STEP):
            if not (received := self._socket.receive()):
                return
            peer, message = received
            if message is None:  # the API server has just connected
                self._engine_keys.setdefault(peer, {})
                self._send(peer, Greeting(self.load(), self._engine.pool.cached_hashes.reported()))
            else:
                self._handle(peer, message)

    def _handle(self, peer: bytes, message: ToRank) -> None:
        engine_keys = self._engine_keys.setdefault(peer, {})
        if isinstance(message, Generate):
            self._add(peer, message)
        elif isinstance(message, Abort):
            self._abort(engine_keys.pop(message.key, None))
        elif isinstance(message, CheckTransfer) and self._engine.tiers:
            self._engine.tiers.check_peer(
                message.source, partial(self._on_transfer_checked, peer, message.source.token)
            )

    def _on_transfer_checked(self, peer: bytes, token: str, outcome: TransferOutcome) -> None:
        self._send(peer, TransferChecked(token, isinstance(outcome, str), str(outcome)))

    def _add(self, peer: bytes, request: Generate) -> None:
        engine_key = next(self._new_engine_keys)
        try:
            self._engine.add(engine_key, request)
        except ValueError as error:
            self._send(peer, Refusal(request.key, str(error)))
        else:
            self._engine_keys[peer][request.key] = engine_key
            self._owners[engine_key] = peer, request.key

    def _abort(self, engine_key: int | None) -> None:
        if engine_key is not None:
            del self._owners[engine_key]
            self._engine.abort(engine_key)

    def deliver(self, outputs: list[Output]) -> None:
        """Sends each API server its outputs in one message. When due, all get the load and cache changes."""
        batches: defaultdict[bytes, list[Output]] = defaultdict(list)
        for output in outputs:
            engine_key = output.key
            peer, output.key = self._owners[engine_key]
            batches[peer].append(output)
            if output.finish:
                del self._owners[engine_key], self._engine_keys[peer][output.key]
        load, now = self.load(), time.monotonic()
        stored, dropped = self._engine.pool.cached_hashes.take_changes()
        # While requests are open, report even an unchanged load: a failed send reveals a dead API server.
        due = now >= self._next_report if self._owners else load != self._reported_load
        due = due or bool(stored or dropped)
        if due:
            self._reported_load, self._next_report = load, now + LOAD_INTERVAL
        for peer in list(self._engine_keys if due else batches):
            self._send(peer, Step(batches[peer], load, stored, dropped))

    def _send(self, peer: bytes, message: FromRank) -> None:
        """If the API server is dead, aborts its requests."""
        if not self._socket.send(peer, message):
            for engine_key in self._engine_keys.pop(peer, {}).values():
                self._abort(engine_key)
