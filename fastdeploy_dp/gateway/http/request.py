"""A request for a model, once it has been admitted, and the interface of the code that answers it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.body import INLINE_BODY_BYTES
from fastdeploy_dp.gateway.dispatch.dispatcher import Backend
from fastdeploy_dp.gateway.http.record import RequestRecord
from fastdeploy_dp.gateway.translation.writer import AnswerWriter
from fastdeploy_dp.ipc.control import ServedModel

if TYPE_CHECKING:
    from fastdeploy_dp.gateway.gateway import Gateway

T = TypeVar("T")


@dataclass(frozen=True)
class ModelRoute:
    path: str
    method: str = "POST"
    body: Literal["json", "other"] = "json"
    documented: bool = True  # in /openapi.json


@dataclass(slots=True)
class ModelRequest:
    route: ModelRoute
    http: Request
    send: Send
    body: bytes
    arrived: float
    resources: ExitStack  # closed when the request ends, however it ends
    fields: dict[str, Any]  # of a JSON body
    required_name: str | None = None  # its model's name, if only some ranks serve that
    writer: AnswerWriter | None = None  # set if this chat request was translated from another API
    claim_response: Callable[[str], Awaitable[None]] | None = (
        None  # gets the id of one that the engine stores
    )

    @property
    def record(self) -> RequestRecord:
        record: RequestRecord = self.http.scope["state"]["record"]
        return record

    @property
    def model_name(self) -> str:
        """Empty if the request names no model."""
        return str(self.fields.get("model", ""))

    @property
    def wanted_rank(self) -> int | None:
        rank: int | None = self.http.scope["state"].get("wanted_rank")
        return rank

    async def respond(self, response: Response) -> None:
        await response(self.http.scope, self.http.receive, self.send)

    async def compute(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs work whose cost grows with the body. For a large body, a thread keeps other streams going."""
        if len(self.body) <= INLINE_BODY_BYTES:
            return work(*arguments)
        return await asyncio.to_thread(work, *arguments)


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
        self.max_model_len = min(filter(None, announced), default=None)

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

    async def engine_has_route(self, path: str, request: ModelRequest) -> bool:
        """Whether `serve` takes this route of the Responses or Messages API as it is."""
        return False
