"""Fetches and checks a model in the background, for a BuildRelease or ResizeRelease action."""

import asyncio
import json
import traceback
from collections.abc import Callable
from pathlib import Path

from fastdeploy_dp.checkpoint.for_engine import HubAccess
from fastdeploy_dp.config.changes import differences
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError, UserError, error_from
from fastdeploy_dp.external.launch.prepare import needs_model
from fastdeploy_dp.external.options.translate import translate_for_restart
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher.actions import BuildRelease, ResizeRelease
from fastdeploy_dp.launcher.local.processes import Processes
from fastdeploy_dp.launcher.release import (
    Release,
    check_engine,
    make_release,
    resize_release,
)
from fastdeploy_dp.launcher.state import NodeSpec


async def build_release(
    request: BuildRelease | ResizeRelease,
    node: NodeSpec,
    processes: Processes,
    log: Callable[[str], None],
    on_progress: Callable[[str], None],
) -> Release | Failed:
    """Files are read in a thread: on a slow disk, that takes longer than a head waits for a report."""
    free_memory = int(node.host.free_memory * request.memory_share)
    try:
        if isinstance(request, ResizeRelease):
            sizing = request.added[0].device, len(request.added), request.running, free_memory
            return await asyncio.to_thread(resize_release, request.release, *sizing)
        cfg, source = request.cfg, request.source
        if cfg.is_external and cfg.engine_args:
            cfg, notes = await asyncio.to_thread(translate_for_restart, cfg)
            for note in notes if cfg != request.cfg else ():  # otherwise the start has shown them
                log(f"warning: {note}")
        is_new_model = source is request.cfg or differences(request.cfg, cfg, ["model", "revision"])
        if is_new_model or not needs_model(cfg):
            source = cfg
        if request.plan.ranks and is_new_model:  # before a long download
            await asyncio.to_thread(check_engine, cfg, request.plan)
        folder = await _fetch(source, processes, on_progress)
        return await asyncio.to_thread(make_release, cfg, folder, request.plan, free_memory)
    except UserError as error:
        return Failed(str(error), error.exit_code)
    except Exception as error:  # unanswered, the command or the head would wait for ever
        for line in traceback.format_exc().splitlines():
            log(line)
        return Failed(f"cannot prepare the model: {error!r}; see the launcher's log")


async def _fetch(cfg: Config, processes: Processes, on_progress: Callable[[str], None]) -> Path:
    """Takes as long as the download does. The hub's client has its own timeouts for a dead connection."""
    if not needs_model(cfg):
        return Path()
    results: list[tuple[int, str]] = []

    def on_line(line: bytes) -> None:
        if line.startswith(b"["):
            results.append(json.loads(line))
        else:
            on_progress(line.decode().strip())

    on_progress(f"fetching {cfg.model}")
    hub = HubAccess.of(cfg.download_dir, cfg.engine_options)
    request = json.dumps([cfg.engine, cfg.model, cfg.revision, hub.cache_dir, hub.token]).encode()
    ending = await processes.run_to_end("fastdeploy_dp.checkpoint", request, on_line)
    if not results:
        raise StartupError(f"the process fetching {cfg.model} {ending}; start again to resume")
    code, text = results[0]
    if code:
        raise error_from(code, text, StartupError)
    return Path(text)
