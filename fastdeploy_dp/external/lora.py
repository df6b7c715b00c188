"""Loads and unloads an engine's LoRA adapters, so that it has the same ones as the rest of the deployment."""

import asyncio
import logging
from weakref import WeakValueDictionary

import msgspec

from fastdeploy_dp.external.client import CONNECTION_ERRORS, EngineClient, EngineError, describe_error
from fastdeploy_dp.ipc.messages import AdapterCall, Adapters
from fastdeploy_dp.ipc.openai_wire import UNLOAD_ADAPTER, error_message

LOAD_TIMEOUT = 600.0  # long, because the engine may have to download the adapter
BACKGROUND_LOADS = 4  # at once; a request loads its own adapter without waiting for these

log = logging.getLogger(__name__)


class LoraAdapters:
    def __init__(self, engine: EngineClient) -> None:
        self.wanted = Adapters(0, {})  # the deployment's adapters, as API servers last reported them
        self._engine = engine
        self._loaded: dict[str, AdapterCall] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by name
        self._background = asyncio.Semaphore(BACKGROUND_LOADS)
        self._in_background: set[str] = set()

    async def sync_all(self) -> None:
        """Makes the engine's adapters match `wanted`."""
        names = (self._loaded.keys() | self.wanted.calls.keys()) - self._in_background
        self._in_background |= names
        await asyncio.gather(*map(self._sync_in_background, names))

    async def _sync_in_background(self, name: str) -> None:
        async with self._background:
            await self.sync(name)
        self._in_background.remove(name)

    async def sync(self, name: str) -> None:
        """Makes one adapter match `wanted`. A change that fails is retried by the next call."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            try:
                while (call := self.wanted.calls.get(name)) != self._loaded.get(name):
                    await self._change(name, call)
            except (EngineError, msgspec.DecodeError, *CONNECTION_ERRORS) as error:
                why = error_message(error.body) if isinstance(error, EngineError) else describe_error(error)
                log.warning("cannot load or unload the adapter %r: %s", name, why)

    def is_loaded(self, name: str) -> bool:
        return name in self._loaded

    async def _change(self, name: str, load_call: AdapterCall | None) -> None:
        """Loads or replaces the adapter, or unloads it if `load_call` is None."""
        # If the client's request went to this rank, its engine has already made the change.
        listed = any(model.get("id") == name for model in await self._engine.list_models())
        if load_call is None:
            if listed:
                await self._engine.fetch(UNLOAD_ADAPTER, msgspec.json.encode({"lora_name": name}))
            del self._loaded[name]
        else:
            if not listed or name in self._loaded:
                await self._engine.fetch(load_call.path, load_call.body.encode(), LOAD_TIMEOUT)
            self._loaded[name] = load_call
