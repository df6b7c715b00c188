"""An API server's view of the deployment, and the admission of requests to it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from starlette.requests import Request
from starlette.types import Send

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.relay.dispatcher import RelayDispatcher
from fastdeploy_dp.gateway.reply import Reply
from fastdeploy_dp.gateway.tally import Tally
from fastdeploy_dp.gateway.tokens.dispatcher import TokenDispatcher
from fastdeploy_dp.gateway.tokens.exchange import StreamedExchange, WholeExchange
from fastdeploy_dp.gateway.tokens.grammar_check import GrammarCheck
from fastdeploy_dp.gateway.tokens.schema import ChatRequest, CompletionRequest, validate
from fastdeploy_dp.gateway.tokens.served_model import AnyRequest, ServedModel
from fastdeploy_dp.ipc.control import GatewayHeartbeat, Membership, SetAdapter
from fastdeploy_dp.ipc.counters import Column

INLINE_BODY_BYTES = 8 << 10  # larger bodies are parsed and tokenized in a thread


class Gateway:
    def __init__(
        self, cfg: Config, tally: Tally, own_rank: int | None, tell_launcher: Callable[[SetAdapter], None]
    ) -> None:
        self.cfg = cfg
        self.tally = tally
        self.dispatcher = (RelayDispatcher if cfg.is_external else TokenDispatcher)(cfg, tally, own_rank)
        self.membership = Membership(-1, "starting", [], [], [], {}, None)
        self.models: dict[str, ServedModel] = {}
        self.launcher_heard = time.monotonic()
        self.watchers: list[Callable[[Membership], None]] = []  # called with each new membership
        self._tell_launcher = tell_launcher
        self._changed = asyncio.Event()
        self._exchanges: set[Reply] = set()
        self._grammars = GrammarCheck()
        self._open_requests = 0
        self._models_in_use: Counter[str] = Counter()

    async def follow(self, membership: Membership) -> None:
        self.launcher_heard = time.monotonic()
        if membership.version == self.membership.version:
            return
        self.models = {
            version: self.models.get(version) or await asyncio.to_thread(ServedModel, version, Path(folder))
            for version, folder in membership.models.items()
            if not self.cfg.is_external
        }
        announcements = [member.announcement for member in membership.members if member.announcement]
        for version, model in self.models.items():
            lengths = (a.max_model_len for a in announcements if a.model_version == version)
            model.max_len = min(lengths, default=model.max_len)
        self.membership = membership
        self.dispatcher.follow(membership)
        for watcher in self.watchers:
            watcher(membership)
        self._changed.set()
        self._changed = asyncio.Event()

    @property
    def names(self) -> list[str]:
        """All that a request's `model` may say, adapters included."""
        announced = (name for link in self.dispatcher.links.values() for name in link.announcement.models)
        return list(
            filter(None, dict.fromkeys([*self.membership.names, *announced, *self.membership.adapters.calls]))
        )

    @property
    def tasks(self) -> set[str]:
        """What the ready ranks can do."""
        return {task for link in self.dispatcher.links.values() for task in link.announcement.tasks}

    @property
    def max_model_len(self) -> int | None:
        announced = [link.announcement.max_model_len for link in self.dispatcher.links.values()]
        return min(announced or [model.max_len for model in self.models.values()], default=0) or None

    def pulse(self) -> GatewayHeartbeat:
        busy = [rank for rank, link in self.dispatcher.links.items() if link.jobs or link.lent]
        return GatewayHeartbeat(
            self.membership.version, self._open_requests, busy, sorted(+self._models_in_use)
        )

    def shut_down(self) -> None:
        for exchange in list(self._exchanges):
            exchange.on_failure(ApiError(503, "the deployment stopped before this answer was complete"))

    def check_serving(self) -> None:
        if self.membership.stage != "serving":
            raise ApiError(503, f"the deployment is {self.membership.stage}", code=self.membership.stage)

    def check_name(self, name: str) -> None:
        if name not in self.membership.names and name not in self.names:
            message = f"model: {name!r:.200} is not served here; use {self.membership.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")

    async def generate(self, http: Request, send: Send, kind: type[ChatRequest | CompletionRequest]) -> None:
        """Sends the whole response, or raises ApiError before any of it."""
        body = await read_body(http, self.cfg.max_body_bytes)
        arrived, inline = time.monotonic(), len(body) <= INLINE_BODY_BYTES
        with self.admission() as held:

            def parse() -> AnyRequest:
                return validate(parse_object(body), kind)

            request = parse() if inline else await asyncio.to_thread(parse)
            name = request.model or self.membership.names[0]
            self.check_name(name)
            self._admit_choices(request, held)
            version = await self.hold_model(arrived, held)
            model = self.models[version]
            prepared = model.prepare(request) if inline else await asyncio.to_thread(model.prepare, request)
            await self._grammars.check(prepared[0][1].grammar)

            exchange = (StreamedExchange if request.stream else WholeExchange)(
                self.dispatcher, model, name, request, prepared, arrived
            )
            self.track(exchange, held)
            await exchange.run(http.scope, http.receive, send)

    @contextmanager
    def admission(self) -> Iterator[ExitStack]:
        """Counts a request as open, and yields the stack of what it holds. Raises ApiError."""
        self.check_serving()
        with ExitStack() as held:
            self._open_requests += 1
            held.callback(self._close_request)
            self._admit(1, held)
            yield held

    def track(self, exchange: Reply, held: ExitStack) -> None:
        """So that a shutdown can end it."""
        self._exchanges.add(exchange)
        held.callback(self._exchanges.discard, exchange)

    async def set_adapter(self, change: SetAdapter) -> None:
        """Returns when the launcher has published it."""
        self._tell_launcher(change)
        deadline = time.monotonic() + self.cfg.stall_timeout
        while self.membership.adapters.calls.get(change.name) != change.call:
            await self._next_membership(deadline, "the launcher has not taken the change; see /live")

    def _close_request(self) -> None:
        self._open_requests -= 1

    def _admit_choices(self, request: AnyRequest, held: ExitStack) -> None:
        count = request.n * (len(request.prompts()) if isinstance(request, CompletionRequest) else 1)
        if count > (limit := self.cfg.max_concurrency):
            raise bad_field(
                "n", f"the request makes {count} sequences; split it into parts of at most {limit}"
            )
        self._admit(count - 1, held)

    def _admit(self, sequences: int, held: ExitStack) -> None:
        if sequences and not self.tally.reserve(Column.OPEN, sequences, self.cfg.max_concurrency):
            self.tally.server.add(Column.REJECTED)
            message = f"the deployment holds its limit of {self.cfg.max_concurrency} sequences; retry shortly"
            raise ApiError(429, message, code="overloaded")
        held.callback(self.tally.server.add, Column.OPEN, -sequences)

    async def hold_model(self, arrived: float, held: ExitStack) -> str:
        """The version that is to answer. There are two only while a rolling restart changes the model."""
        while not (version := self.membership.awaited_model or self.dispatcher.least_busy_model()):
            deadline = arrived + self.cfg.failover_timeout
            await self._next_membership(deadline, "no rank is ready while the model changes; see /status")
        self._models_in_use[version] += 1
        held.callback(self._models_in_use.subtract, [version])
        return version

    async def _next_membership(self, deadline: float, too_late: str) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise ApiError(503, too_late)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), left)
