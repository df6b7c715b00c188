"""Takes a stream's KV along when it moves from one llama-server to another on the same node.

llama-server saves and restores a slot only as a file in its own folder. That file is a link to our memory, so
it needs no room there, and cannot be left behind. Any failure only means that the context is computed again:
llama-server uses no more of a slot than matches the prompt.
"""

import asyncio
import logging
import os
import secrets
import weakref
from collections.abc import Callable
from pathlib import Path

import msgspec

from fastdeploy_dp.external.client import CONNECTION_ERRORS, EngineClient, EngineError, describe_error

TIMEOUT = 10.0  # for each side's part
POLL_INTERVAL = 0.02
MIN_TOKENS = 256
_ERRORS = (EngineError, msgspec.DecodeError, OSError, asyncio.TimeoutError, *CONNECTION_ERRORS)

log = logging.getLogger(__name__)


class _Slot(msgspec.Struct):
    id: int
    is_processing: bool
    id_task: int = -1  # of its latest request


async def _slots(engine: EngineClient) -> list[_Slot]:
    return msgspec.json.decode(await engine.fetch("/slots"), type=list[_Slot])


class SlotMove:
    """`stop` must end the stream on `source`, and return whether it was still there.

    A stream does not say which slot it has, so we look which one stops. Therefore one engine's moves take
    turns, by the lock `turn`.
    """

    def __init__(self, source: EngineClient, turn: asyncio.Lock, stop: Callable[[], bool]) -> None:
        self._memory = os.memfd_create("llama-slot")
        weakref.finalize(self, os.close, self._memory)
        self.saving = asyncio.create_task(self._save(source, turn, stop))

    async def _save(self, source: EngineClient, turn: asyncio.Lock, stop: Callable[[], bool]) -> bool:
        async def stop_and_save() -> bool:
            running = {slot.id_task for slot in await _slots(source) if slot.is_processing}
            if not stop():
                return False
            while True:
                slots = [slot for slot in await _slots(source) if slot.id_task in running]
                if stopped := [slot for slot in slots if not slot.is_processing]:
                    await self._call(source, stopped[0].id, "save")
                if stopped or len(slots) < len(running):  # another request may have taken it already
                    return bool(stopped)
                await asyncio.sleep(POLL_INTERVAL)

        try:
            async with turn:
                return await asyncio.wait_for(stop_and_save(), TIMEOUT)
        except _ERRORS as error:
            log.warning("a stream moves without its slot: %s", describe_error(error))
            return False
        finally:
            stop()

    async def restore(self, target: EngineClient, taken: set[int]) -> None:
        """Into an idle slot, which llama-server will choose by its prefix. Other moves are using `taken`."""
        if not (await asyncio.shield(self.saving) and target.info.slot_folder):
            return
        try:
            if idle := [
                slot for slot in await _slots(target) if not (slot.is_processing or slot.id in taken)
            ]:
                taken.add(slot := min(idle, key=lambda each: each.id_task).id)
                asyncio.get_running_loop().call_later(TIMEOUT, taken.discard, slot)
                await self._call(target, slot, "restore")
        except _ERRORS as error:
            log.warning("a stream continues without its slot: %s", describe_error(error))

    async def _call(self, engine: EngineClient, slot: int, action: str) -> None:
        link = Path(engine.info.slot_folder or "", secrets.token_hex(8))
        link.symlink_to(f"/proc/{os.getpid()}/fd/{self._memory}")
        try:
            await engine.fetch(f"/slots/{slot}?action={action}", {"filename": link.name}, TIMEOUT)
        finally:
            link.unlink(missing_ok=True)
