"""Keeps an engine's LoRA adapters the same as the deployment's."""

import asyncio
import logging

import msgspec

from fastdeploy_dp.external.server import UNREACHABLE, Refused, Server, describe
from fastdeploy_dp.ipc.messages import AdapterCall, Adapters
from fastdeploy_dp.ipc.proxy import UNLOAD_ADAPTER

LOAD_TIMEOUT = 600.0  # the engine may download it

log = logging.getLogger(__name__)


class AdapterSet:
    def __init__(self, server: Server) -> None:
        self.wanted = Adapters(0, {})
        self._server = server
        self._loaded: dict[str, AdapterCall] = {}
        self._busy = asyncio.Lock()

    async def catch_up(self) -> None:
        """Returns once the engine has been told of all changes. What fails is tried at the next call."""
        async with self._busy:
            wanted = self.wanted.calls
            for name in self._loaded.keys() | wanted.keys():
                if self._loaded.get(name) != wanted.get(name):
                    try:
                        await self._change(name, wanted.get(name))
                    except (Refused, msgspec.DecodeError, *UNREACHABLE) as error:
                        log.warning("cannot change the adapter %r: %s", name, describe(error))

    def has(self, name: str) -> bool:
        return name in self._loaded

    async def _change(self, name: str, call: AdapterCall | None) -> None:
        # The rank that had the client's own request has made the change already.
        present = any(card.get("id") == name for card in await self._server.cards())
        if call is None:
            if present:
                await self._server.read(UNLOAD_ADAPTER, msgspec.json.encode({"lora_name": name}))
            del self._loaded[name]
        else:
            if not present or name in self._loaded:
                await self._server.read(call.path, call.body.encode(), LOAD_TIMEOUT)
            self._loaded[name] = call
