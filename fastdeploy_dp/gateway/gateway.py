"""An API server's view of the deployment: its models, and the admission of requests to them.

`api_extension` hooks get this object. docs/compatibility.md lists what they may rely on.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from fastdeploy_dp.checkpoint.snapshot import is_snapshot
from fastdeploy_dp.config.credentials import ADMIN_KEY_NAME
from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec, ApiSettings
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import MAX_ARRAY_ITEMS
from fastdeploy_dp.gateway.dispatch.dispatcher import Backend, Dispatcher
from fastdeploy_dp.gateway.dispatch.shares import Shares
from fastdeploy_dp.gateway.dispatch.zmq_channel import ZmqChannel
from fastdeploy_dp.gateway.http.request import CONVERSATIONS, ModelRequest, ModelRoute
from fastdeploy_dp.gateway.http.response import ModelResponse
from fastdeploy_dp.gateway.protocols.requests import MAX_TOKENIZED
from fastdeploy_dp.ipc.control import (
    GatewayHeartbeat,
    Membership,
    ServedModel,
    SetAdapter,
    membership_interval,
)
from fastdeploy_dp.ipc.counters import NO_RANK, Column, SharedCounters
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.ipc.weights import model_version_of

if TYPE_CHECKING:
    from fastdeploy_dp.gateway.http.tracing import RequestTracer

MISSED_MEMBERSHIPS = 3  # after this many intervals without one, the launcher counts as silent
MAX_SUGGESTED_NAMES = 8

log = logging.getLogger(__name__)


class ModelHandler(ABC):
    """Turns requests for one version of a model into jobs, and their output into responses."""

    routes: ClassVar[tuple[ModelRoute, ...]]
    backend_class: ClassVar[type[Backend]]

    def __init__(self, gateway: "Gateway", version: str, folder: str, cfg: Config) -> None:
        """Runs in a thread, so it may read the model's files."""
        self._gateway = gateway
        self._version = version
        self.folder = folder
        self.cfg = cfg  # the model's
        self.max_model_len: int | None = None
        self.returns_routed_experts = False  # which only the engine's own generate route gives

    def fits(self, cfg: Config) -> bool:
        """Whether it can go on under these settings. If not, a new handler is made."""
        return True

    def on_membership(self, model: ServedModel, cfg: Config) -> None:
        """Called after the dispatcher has followed each membership, and so before any request."""
        self.name, self.cfg = model.version_names.get(self._version, model.names[0]), cfg
        self._weights_names = () if cfg.served_model_name else set(model.names) - set(cfg.model_aliases)
        self.backend = self._gateway.dispatcher.backends[self._version]
        self.backend.reconfigure(cfg)
        announced = (link.announcement.max_model_len for link in self.backend.pool.links.values())
        known = model.loads_on_demand and (self.max_model_len or model.max_model_len)
        self.max_model_len = min(filter(None, announced), default=known or None)

    def answering_name(self, request: ModelRequest) -> str:
        """The name that an answer reports. The one asked for may be that of weights since replaced."""
        asked = request.model_name
        return self.name if not asked or asked in self._weights_names else asked

    @abstractmethod
    async def serve(self, request: ModelRequest) -> None:
        """Sends the whole response, or raises ApiError before any of it."""

    @abstractmethod
    async def count_prompt_tokens(self, request: ModelRequest) -> int:
        """Takes a chat request that is not streamed. Raises ApiError."""

    async def learn_about_engine(self, request: ModelRequest) -> None:
        """Waits until a rank has been ready, if only that can tell. Raises ApiError."""
        return

    async def engine_has_route(self, path: str, request: ModelRequest) -> bool:
        """Whether `serve` takes this route of the Responses or Messages API as it is."""
        return False


class Gateway:
    def __init__(
        self,
        settings: ApiSettings,
        handler_class: Callable[[Config], type[ModelHandler]],
        counters: SharedCounters,
        shares: Shares,
        launch_spec: ApiServerLaunchSpec,
        tell_launcher: Callable[[SetAdapter], None],
    ) -> None:
        self.settings, self.cfg, self.credentials = settings, settings.cfg, settings.credentials
        self.counters = counters
        self.run_id = launch_spec.suffix  # another start of the deployment has another
        self.handler_class = handler_class
        self.handlers: dict[str, ModelHandler] = {}  # by model version
        self.zmq_context = ZmqContext(self.cfg.cluster_secret)
        connect = partial(ZmqChannel, self.zmq_context)
        later = asyncio.get_running_loop().call_later
        self.dispatcher = Dispatcher(
            self.cfg,
            counters,
            shares,
            self._make_backend,
            connect,
            time.monotonic,
            later,
            launch_spec.own_rank,
        )
        self.membership = Membership(-1, "starting", [], [], {})
        self.watchers: list[Callable[[Membership], None]] = []  # called with each new membership
        self.launcher_heard = time.monotonic()
        self.is_retiring = False  # whether another API server has taken its place
        self.tracer: RequestTracer | None = None
        self.model_names = ModelNames()
        self._tell_launcher = tell_launcher
        self._membership_changed = asyncio.Event()
        self._responses: set[ModelResponse] = set()
        self._open_requests = 0
        self._has_several_keys = False
        self._versions_in_use: Counter[str] = Counter()
        self._models_in_use: Counter[int] = Counter()  # by key
        self._used_models: set[int] = set()  # at any time since the last heartbeat
        self._unreadable: dict[str, str] = {}  # why a handler could not be made, by model version

    # Following the launcher.

    async def follow(self, settings: ApiSettings, membership: Membership) -> None:
        self.launcher_heard = time.monotonic()
        # The launcher repeats the membership, so files that could not be read are tried again.
        if membership.version == self.membership.version and not self._unreadable:
            return
        versions = [(version, model) for model in membership.served for version in model.versions]
        made = {
            version: await self._handler(version, settings.models[m.key], membership)
            for version, m in versions
        }
        # From here on there is no await, so a request sees either the old state or the new.
        self.handlers = {version: handler for version, handler in made.items() if handler}
        self._unreadable = {version: why for version, why in self._unreadable.items() if version in made}
        self.settings, self.cfg, self.credentials = settings, settings.cfg, settings.credentials
        self.membership, self.dispatcher.cfg = membership, settings.cfg
        if membership.stage == "serving":
            self.counters.server.set(Column.HAS_SERVED, 1)
        self.model_names.follow(settings, membership)
        key_names = set(self.credentials.key_names.values())
        if self.cfg.admin_port is not None and (key_names or self.cfg.admin_key):
            key_names.add(ADMIN_KEY_NAME)
        self._has_several_keys = len(key_names) > 1
        self.dispatcher.shares.follow(settings.models, key_names, self.cfg.key_weights)
        self.dispatcher.follow(membership)
        for version, model in versions:
            if handler := made[version]:
                handler.on_membership(model, settings.models[model.key])
        for watcher in self.watchers:
            watcher(membership)
        self._membership_changed.set()
        self._membership_changed = asyncio.Event()

    async def _handler(self, version: str, cfg: Config, membership: Membership) -> ModelHandler | None:
        handler = self.handlers.get(version)
        try:
            folder = membership.models[version]
            # An update brings only tensors, which an API server does not read.
            if not (
                handler and (handler.folder == folder or is_snapshot(Path(folder))) and handler.fits(cfg)
            ):
                handler = await asyncio.to_thread(self.handler_class(cfg), self, version, folder, cfg)
        except Exception as error:
            if membership.stage == "starting" and len(membership.served) == 1:
                raise
            if version not in self._unreadable:
                log.error("cannot read the files of %s, and will keep trying: %s", cfg.names[0], error)
            self._unreadable[version] = f"its files cannot be read: {error}"
        else:
            if self._unreadable.pop(version, None):
                log.info("the files of %s can be read again", cfg.names[0])
        return handler

    @property
    def has_all_models(self) -> bool:
        return self._unreadable.keys() <= self.handlers.keys()

    def _make_backend(self, dispatcher: Dispatcher, version: str) -> Backend:
        key = next(model.key for model in self.membership.served if version in model.versions)
        cfg = self.settings.models[key]
        return self.handler_class(cfg).backend_class(dispatcher, cfg, key)

    def heartbeat(self) -> GatewayHeartbeat:
        dispatcher = self.dispatcher
        busy, in_use = (
            dispatcher.busy_ranks(),
            sorted([*+self._versions_in_use, *dispatcher.weights_in_use()]),
        )
        used, self._used_models = self._used_models, set(+self._models_in_use)
        demand = {
            m.key: self.dispatcher.scheduler.demand(m.key)
            for m in self.membership.served
            if m.min_dp is not None and m.key in used
        }
        version, regressions = self.membership.version, dispatcher.comparison.regressions()
        return GatewayHeartbeat(
            version, self._open_requests, busy, in_use, self.has_all_models, demand, regressions
        )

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
            raise self._counted(ApiError(503, too_late))
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._membership_changed.wait(), left)

    def _counted(self, error: ApiError) -> ApiError:
        """For a request that fails before it has a job, whose end the dispatcher would count."""
        self.counters.server.add(Column.ENDED_ERROR)
        return error

    # Models.

    @property
    def names(self) -> list[str]:
        """All that a request may give as its `model`, adapters included."""
        return self.model_names.listed

    @property
    def tasks(self) -> set[str]:
        """What the ready ranks can do."""
        return {task for link in self.dispatcher.links.values() for task in link.announcement.tasks}

    @property
    def max_model_len(self) -> int | None:
        """The first model's."""
        return self.max_len_of(self.membership.served[0])

    def max_len_of(self, model: ServedModel) -> int | None:
        lengths = (
            self.handlers[version].max_model_len for version in model.versions if version in self.handlers
        )
        return min(filter(None, lengths), default=None)

    def error_of(self, model: ServedModel) -> str | None:
        """Why it cannot serve."""
        if model.error or any(version in self.handlers for version in model.versions):
            return model.error
        return next(filter(None, map(self._unreadable.get, model.versions)), None)

    @property
    def max_array_items(self) -> int:
        """The longest JSON array that a request can need. An external engine may cut a prompt to fit."""
        if any(cfg.is_external for cfg in self.settings.models.values()):
            return MAX_ARRAY_ITEMS
        return max([MAX_TOKENIZED, *(handler.max_model_len or 0 for handler in self.handlers.values())])

    def check_name(self, name: str) -> None:
        self.model_names.resolve(name)

    async def handler_for(self, request: ModelRequest, name: str) -> ModelHandler:
        """Binds the request to one version of its model. There are two only during a rolling restart."""
        while True:
            model, request.required_name = (
                self.model_names.resolve(name) if name else (self._default(request), None)
            )
            request.record.model = model.names[0]
            if error := self.error_of(model):
                message = f"{model.names[0]} cannot serve: {error}"
                raise self._counted(ApiError(503, message, "model", "model_unavailable"))
            readable = [version for version in model.versions if version in self.handlers]
            if version := self._version_for(request, model, readable):
                weights = model.weights.get(version)
                request.record.weights = weights.name if weights else version.partition("-")[0]
                self._versions_in_use[version] += 1
                request.resources.callback(self._versions_in_use.subtract, [version])
                self._models_in_use[model.key] += 1
                self._used_models.add(model.key)
                request.resources.callback(self._models_in_use.subtract, [model.key])
                return self.handlers[version]
            deadline = request.arrived + self.cfg.failover_timeout
            await self._next_membership(deadline, "no rank is ready while the model changes; see /status")

    def _version_for(self, request: ModelRequest, model: ServedModel, readable: list[str]) -> str | None:
        """None if no rank is ready to decide it. Raises ApiError for weights that no rank has."""
        binding = request.binding
        if asked := request.http.headers.get("x-dp-weights"):
            known = [each for each in model.known_weights if model_version_of(each.id) in readable]
            # If a name has been used twice, it means the later weights.
            ids = [
                each.id for each in (*model.weights.values(), *known) if each.name == asked and each in known
            ]
            if not ids:
                names = " or ".join(dict.fromkeys(each.name for each in known))
                message = f"x-dp-weights: no rank has the weights {asked!r:.200}; use {names}"
                raise ApiError(404, message, code="weights_not_found")
            binding.required = ids[0]
            return model_version_of(ids[0])
        if model.canary_share and binding.prefers_new is None:
            binding.prefers_new = request.conversation < model.canary_share * CONVERSATIONS
        return model.default_version or self.dispatcher.least_busy_version(
            readable, request.required_name, binding.prefers_new
        )

    def _default(self, request: ModelRequest) -> ServedModel:
        """For a request that names none: the first model whose engine has the route."""
        models = [model for model in self.membership.served if not model.is_leaving]
        if len(models) > 1:
            for model in models:
                if request.route in self.handler_class(self.settings.models[model.key]).routes:
                    return model
        return (models or self.membership.served)[0]

    # Admission.

    def check_serving(self) -> None:
        if self.membership.stage != "serving":
            raise ApiError(503, f"the deployment is {self.membership.stage}", code=self.membership.stage)

    def check_ready(self) -> None:
        """For readiness probes. After a success, no API server may refuse a request as too early."""
        self.check_serving()
        if self.counters.total(NO_RANK, Column.HAS_SERVED) < len(self.membership.api_servers):
            raise ApiError(503, "the deployment is starting", code="starting")
        can_load = any(model.loads_on_demand and not self.error_of(model) for model in self.membership.served)
        if not (can_load or any(link.version in self.handlers for link in self.dispatcher.links.values())):
            raise ApiError(503, "no rank is ready; see /status")

    @contextmanager
    def admission(self, key_name: str | None) -> Iterator[ExitStack]:
        """Counts a request of one sequence as open, and yields a stack for what it holds. Raises ApiError."""
        self.check_serving()
        self._leave_room_for_other_keys(key_name)
        self._open_requests += 1
        try:
            with ExitStack() as resources:
                self.admit_sequences(1, resources)
                yield resources
        finally:
            self._open_requests -= 1

    def _leave_room_for_other_keys(self, key_name: str | None) -> None:
        """The last quarter of each limit is for key names that have no request waiting."""
        if not self._has_several_keys:
            return
        limits = {Column.OPEN: self.cfg.max_concurrency, Column.BODY_BYTES: self.cfg.body_budget_bytes}
        is_crowded = any(self.counters.total(NO_RANK, column) >= 0.75 * n for column, n in limits.items())
        if is_crowded and self.dispatcher.shares.has_waiting(key_name):
            self.counters.server.add(Column.REJECTED)
            raise ApiError(429, "the queue is full for this key; retry shortly", code="overloaded")

    def admit_sequences(self, count: int, resources: ExitStack) -> None:
        if count and not self.counters.reserve(Column.OPEN, count, self.cfg.max_concurrency):
            self.counters.server.add(Column.REJECTED)
            message = f"the deployment holds its limit of {self.cfg.max_concurrency} sequences; retry shortly"
            raise ApiError(429, message, code="overloaded")
        resources.callback(self.counters.server.add, Column.OPEN, -count)

    def track(self, response: ModelResponse, resources: ExitStack) -> None:
        """So that `shut_down` can end it."""
        self._responses.add(response)
        resources.callback(self._responses.discard, response)

    def shut_down(self) -> None:
        for response in list(self._responses):
            response.fail(ApiError(503, "the deployment stopped before this answer was complete"))


class ModelNames:
    """Finds the model that a request names."""

    def __init__(self) -> None:
        self._ours: dict[str, ServedModel] = {}  # the models' names, and those of our adapters
        self._announced: dict[str, ServedModel] = {}  # those that engines list
        self._models: list[ServedModel] = []
        self._has_fastdeploy = False  # kept while no rank is ready
        self._is_named = False

    def follow(self, settings: ApiSettings, membership: Membership) -> None:
        by_key = {model.key: model for model in membership.served if not model.is_leaving}
        self._models = list(by_key.values())
        self._ours = {name: model for model in self._models for name in model.names}
        for model in self._models:  # a name that one model had earlier may since have been given to another
            self._ours |= {name: model for name in settings.models[model.key].names if name in model.names}
        calls = membership.adapters.calls.items()
        self._ours |= {name: by_key[call.model] for name, call in calls if call.model in by_key}
        ranks = [
            (m.announcement, by_key[m.model])
            for m in membership.members
            if m.announcement and m.model in by_key
        ]
        self._announced = {name: model for announced, model in ranks for name in announced.models if name}
        self._has_fastdeploy |= any(announced.takes_any_name for announced, _ in ranks)
        self._is_named = any(cfg.served_model_name or cfg.attach for cfg in settings.models.values())

    @property
    def listed(self) -> list[str]:
        return list(self._ours | self._announced)

    def resolve(self, name: str) -> tuple[ServedModel, str | None]:
        """The model, and the name again if only some of its ranks may serve that. Raises ApiError."""
        if model := self._ours.get(name):
            return model, None
        # FastDeploy answers for "default", and for any name unless it was given one. So do we, for it.
        if self._has_fastdeploy and len(self._models) == 1 and (name == "default" or not self._is_named):
            return self._models[0], None
        if model := self._announced.get(name):  # as with an adapter that an engine loaded at its start
            return model, name
        choices = " or ".join(repr(model.names[0]) for model in self._models[:MAX_SUGGESTED_NAMES])
        raise ApiError(
            404, f"model: {name!r:.200} is not served here; use {choices}", "model", "model_not_found"
        )
