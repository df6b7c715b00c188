"""An API server's view of the deployment: its models, and the admission of requests to them.

`api_extension` hooks get this object. docs/compatibility.md lists what they may rely on.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import INLINE_BODY_BYTES
from fastdeploy_dp.gateway.dispatch.counters import SharedCounters
from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher
from fastdeploy_dp.gateway.dispatch.rank_link import Connect
from fastdeploy_dp.gateway.http.request import ModelHandler, ModelRequest
from fastdeploy_dp.gateway.http.response import PendingResponse
from fastdeploy_dp.gateway.json_limits import MAX_ARRAY_ITEMS
from fastdeploy_dp.gateway.protocols.requests import MAX_TOKENIZED
from fastdeploy_dp.ipc.control import GatewayHeartbeat, Membership, SetAdapter, membership_interval
from fastdeploy_dp.ipc.counters import Column

__all__ = ["INLINE_BODY_BYTES", "Gateway"]

MISSED_MEMBERSHIPS = 3  # after this many intervals without one, the launcher counts as silent


class Gateway:
    def __init__(
        self,
        cfg: Config,
        handler_class: type[ModelHandler],
        counters: SharedCounters,
        connect: Connect,
        own_rank: int | None,
        tell_launcher: Callable[[SetAdapter], None],
    ) -> None:
        self.cfg = cfg
        self.counters = counters
        self.handler_class = handler_class
        self.handlers: dict[str, ModelHandler] = {}  # by model version
        self.dispatcher = Dispatcher(
            cfg, counters, handler_class.backend_class, connect, time.monotonic, own_rank
        )
        self.membership = Membership(-1, "starting", [], [], [], {}, None)
        self.watchers: list[Callable[[Membership], None]] = []  # called with each new membership
        self.launcher_heard = time.monotonic()
        self._tell_launcher = tell_launcher
        self._membership_changed = asyncio.Event()
        self._responses: set[PendingResponse] = set()
        self._open_requests = 0
        self._versions_in_use: Counter[str] = Counter()
        self._takes_any_name = False  # kept while no rank is ready

    # Following the launcher.

    async def follow(self, membership: Membership) -> None:
        self.launcher_heard = time.monotonic()
        if membership.version == self.membership.version:
            return
        self.handlers = {
            version: self.handlers.get(version)
            or await asyncio.to_thread(self.handler_class, self, version, folder)
            for version, folder in membership.models.items()
        }
        self.membership = membership
        self._takes_any_name |= any(
            m.announcement and m.announcement.takes_any_name for m in membership.members
        )
        self.dispatcher.follow(membership)
        for handler in self.handlers.values():
            handler.on_membership()
        for watcher in self.watchers:
            watcher(membership)
        self._membership_changed.set()
        self._membership_changed = asyncio.Event()

    def heartbeat(self) -> GatewayHeartbeat:
        busy, in_use = self.dispatcher.busy_ranks(), sorted(+self._versions_in_use)
        return GatewayHeartbeat(self.membership.version, self._open_requests, busy, in_use)

    @property
    def launcher_silence(self) -> float:
        """Seconds since the launcher was last heard, or 0 while it is heard as often as it should be."""
        seconds = time.monotonic() - self.launcher_heard
        return seconds if seconds > MISSED_MEMBERSHIPS * membership_interval(self.cfg.stall_timeout) else 0.0

    async def set_adapter(self, change: SetAdapter) -> None:
        """Returns when the launcher has published the change."""
        self._tell_launcher(change)
        deadline = time.monotonic() + self.cfg.stall_timeout
        while self.membership.adapters.calls.get(change.name) != change.call:
            await self._next_membership(deadline, "the launcher has not taken the change; see /live")

    async def wait_for_a_rank(self, request: ModelRequest, is_there: Callable[[], bool]) -> None:
        """Raises ApiError after --failover-timeout."""
        while not is_there():
            await self._next_membership(
                request.arrived + self.cfg.failover_timeout, "no rank is ready; see /status"
            )

    async def _next_membership(self, deadline: float, too_late: str) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise ApiError(503, too_late)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._membership_changed.wait(), left)

    # Models.

    @property
    def names(self) -> list[str]:
        """All that a request may give as its `model`, adapters included."""
        announced = (name for link in self.dispatcher.links.values() for name in link.announcement.models)
        names = dict.fromkeys([*self.membership.names, *announced, *self.membership.adapters.calls])
        return list(filter(None, names))

    @property
    def tasks(self) -> set[str]:
        """What the ready ranks can do."""
        return {task for link in self.dispatcher.links.values() for task in link.announcement.tasks}

    @property
    def max_model_len(self) -> int | None:
        return min(filter(None, (handler.max_model_len for handler in self.handlers.values())), default=None)

    @property
    def max_array_items(self) -> int:
        """The longest JSON array that a request can need. An external engine may cut a prompt to fit."""
        return max(MAX_ARRAY_ITEMS if self.cfg.is_external else MAX_TOKENIZED, self.max_model_len or 0)

    def _is_alias(self, name: str) -> bool:
        """FastDeploy answers for "default", and for any name unless it was given one. So do we, for it."""
        return self._takes_any_name and (
            name == "default" or not (self.cfg.served_model_name or self.cfg.attach)
        )

    def check_name(self, name: str) -> None:
        if name not in self.membership.names and name not in self.names and not self._is_alias(name):
            message = f"model: {name!r:.200} is not served here; use {self.membership.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")

    async def handler_for(self, request: ModelRequest) -> ModelHandler:
        """Binds the request to one version of its model. There are two only during a rolling restart."""
        name, membership = request.model_name, self.membership
        if name and name not in membership.names and name not in membership.adapters.calls:
            self.check_name(name)
            if not self._is_alias(name):
                request.required_name = name  # only some engines list it, as with an adapter loaded at start
        while not (
            version := self.membership.default_version
            or self.dispatcher.least_busy_version(request.required_name)
        ):
            deadline = request.arrived + self.cfg.failover_timeout
            await self._next_membership(deadline, "no rank is ready while the model changes; see /status")
        self._versions_in_use[version] += 1
        request.resources.callback(self._versions_in_use.subtract, [version])
        return self.handlers[version]

    # Admission.

    def check_serving(self) -> None:
        if self.membership.stage != "serving":
            raise ApiError(503, f"the deployment is {self.membership.stage}", code=self.membership.stage)

    @contextmanager
    def admission(self) -> Iterator[ExitStack]:
        """Counts a request of one sequence as open, and yields a stack for what it holds. Raises ApiError."""
        self.check_serving()
        self._open_requests += 1
        try:
            with ExitStack() as resources:
                self.admit_sequences(1, resources)
                yield resources
        finally:
            self._open_requests -= 1

    def admit_sequences(self, count: int, resources: ExitStack) -> None:
        if count and not self.counters.reserve(Column.OPEN, count, self.cfg.max_concurrency):
            self.counters.server.add(Column.REJECTED)
            message = f"the deployment holds its limit of {self.cfg.max_concurrency} sequences; retry shortly"
            raise ApiError(429, message, code="overloaded")
        resources.callback(self.counters.server.add, Column.OPEN, -count)

    def track(self, response: PendingResponse, resources: ExitStack) -> None:
        """So that `shut_down` can end it."""
        self._responses.add(response)
        resources.callback(self._responses.discard, response)

    def shut_down(self) -> None:
        for response in list(self._responses):
            response.on_failure(ApiError(503, "the deployment stopped before this answer was complete"))
