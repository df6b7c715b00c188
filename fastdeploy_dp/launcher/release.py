"""A release: a fetched model, with the settings that ranks run it under."""

import asyncio
import json
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, structs

from fastdeploy_dp.cache_sizes import with_cache_sizes
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.checkpoint.download import HubAccess, local_folder, local_model
from fastdeploy_dp.checkpoint.model_spec import read_spec, recommended_sampling
from fastdeploy_dp.checkpoint.snapshot import check_checkpoint, find_snapshot, shape_of, take_snapshot
from fastdeploy_dp.checkpoint.tensor_file import files_identity, model_identity
from fastdeploy_dp.config.builtin_options import builtin_options
from fastdeploy_dp.config.changes import differences
from fastdeploy_dp.config.launch_spec import applied_options
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import ROLLED_SETTINGS, Config
from fastdeploy_dp.errors import StartupError, UserError, error_from
from fastdeploy_dp.experts.placement import check_layout, held_by, spread_experts
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, adapter_for
from fastdeploy_dp.external.launch import (
    Reservations,
    needs_model,
    preview_commands,
    with_free_ports,
    with_resolved_paths,
)
from fastdeploy_dp.external.settings import translate_for_restart
from fastdeploy_dp.host import check_paddle
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.cluster import Changes, Update
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.experts import ExpertSet
from fastdeploy_dp.ipc.weights import Weights, weights_id
from fastdeploy_dp.known_engines import BUILTIN_ENGINE
from fastdeploy_dp.launcher.changes import apply_changes


class Release(Struct, frozen=True):
    asked: Config  # as the user gave it
    rank_cfg: Config  # with nothing left to resolve, so that a restarted rank runs exactly the same
    folder: str
    version: str  # an answer can move between any two ranks of the same version
    experts: ExpertSet | None = None  # if the built-in engine spreads them over the ranks
    # The built-in engine's KV cache and host cache, in tokens, for each slot that has been given memory.
    cache_sizes: dict[int, tuple[int | None, int | None]] | None = None
    changes: Changes = Changes()
    identity: str = ""  # of the files in `folder`; empty if we have none
    shape: str = ""  # see checkpoint/snapshot.py
    loads_in_place: bool = False  # whether a rank that runs it can take other weights

    @property
    def weights(self) -> Weights:
        if update := self.changes.update:
            return Weights(weights_id(self.version, update.id), update.name or self.identity)
        return Weights(weights_id(self.version), self.version.partition("-")[0])

    @property
    def weights_at_start(self) -> str:
        """The id of those that a new process has. Empty if it must first be told to load them."""
        cfg = self.rank_cfg
        has_own_source = cfg.attach or (cfg.is_external and adapter_for(cfg).fetches_weights)
        return "" if self.changes.update and self.loads_in_place and has_own_source else self.weights.id

    @property
    def contents(self) -> str:
        """All nodes must agree on this."""
        return f"{self.version} with the weights {self.identity}" if self.changes.update else self.version

    def replaces_in_place(self, old: "Release") -> bool:
        """Whether a rank gets from `old` to this one by loading its weights."""
        if not (self.loads_in_place and self.version == old.version and self.weights.id != old.weights.id):
            return False
        return differences(old.asked, self.asked, ROLLED_SETTINGS).keys() <= {"model", "revision"}

    def has_caches_for(self, plans: Sequence[RankPlan]) -> bool:
        return self.cache_sizes is None or all(plan.local_rank in self.cache_sizes for plan in plans)

    def cfg_for(self, plan: RankPlan) -> Config:
        if self.cache_sizes is None:
            return self.rank_cfg
        kv, host = self.cache_sizes[plan.local_rank]
        return replace(self.rank_cfg, kv_cache_tokens=kv, host_cache_tokens=host)

    def with_free_ports(self, group: tuple[RankPlan, ...], claims: Reservations) -> tuple[RankPlan, ...]:
        """The plans for one start of a group. Its ports are reserved until `claims` is closed."""
        return with_free_ports(self.rank_cfg, list(group), claims) if self.rank_cfg.is_external else group


class Build(Struct, frozen=True):
    """Fetches the model, checks it, and sizes the caches for the ranks of `plan`."""

    cfg: Config
    changes: Changes
    running: Release | None  # its files are used again, unless the changes name another model
    plan: Plan
    free_memory: int

    @property
    def changes_only_weights(self) -> bool:
        if not (self.running and (update := self.changes.update)):
            return False
        old = self.running.changes
        return old.update != update and structs.replace(old, update=update) == self.changes


class Resize(Struct, frozen=True):
    """Sizes the caches of added ranks, from the memory that the others were not promised."""

    release: Release
    plans: tuple[RankPlan, ...]  # all the model's
    free_memory: int


# Runs a module with this input, passes on each line that it sends, and returns how it ended.
RunToEnd = Callable[[str, bytes, Callable[[bytes], None]], Awaitable[str]]


async def build_release(
    work: Build | Resize,
    snapshots: Path,
    run: RunToEnd,
    log: Callable[[str], None],
    on_progress: Callable[[str], None],
) -> Release | Failed:
    """Files are read in a thread: on a slow disk, that takes longer than a head waits for a report."""
    try:
        if isinstance(work, Resize):
            return await asyncio.to_thread(resize_release, work.release, work.plans, work.free_memory)
        running, update = work.running, work.changes.update
        if running and work.changes_only_weights:
            return await asyncio.to_thread(_with_update, running, work, snapshots)
        cfg = given = apply_changes(work.cfg, work.changes)
        if cfg.is_external and cfg.engine_args:
            cfg, notes = await asyncio.to_thread(translate_for_restart, cfg)
            for note in notes if cfg != given else ():  # otherwise the start has shown them
                log(f"warning: {note}")
        is_same = running and running.changes.update == update and needs_model(cfg)
        if running and is_same and not differences(running.asked, cfg, ["model", "revision"]):
            source = running.rank_cfg  # the hub is not asked again, but a local folder is checked again
        else:
            source = cfg
            if work.plan.ranks and not update:  # before a long download
                await asyncio.to_thread(check_engine, cfg, work.plan)
        # After an update, the model's own files may be gone.
        if not (update and (folder := find_snapshot(snapshots / update.id))):
            folder = await _fetch(source, run, on_progress)
            if update:
                folder = await asyncio.to_thread(_keep, cfg, update, folder, shape_of(folder), snapshots)
        return await asyncio.to_thread(make_release, cfg, folder, work.plan, work.free_memory, work.changes)
    except UserError as error:
        return Failed(str(error), error.exit_code)
    except Exception as error:  # unanswered, the command or the head would wait for ever
        for line in traceback.format_exc().splitlines():
            log(line)
        return Failed(f"cannot prepare the model: {error!r}; see the launcher's log")


def _keep(cfg: Config, update: Update, running: Path, shape: str, snapshots: Path) -> Path:
    """The model that has the update's weights. Raises ConfigError."""
    checkpoint, folder = Path(update.path), snapshots / update.id
    if cfg.attach:  # the server may not see our folder
        check_checkpoint(checkpoint, running, shape)
        return checkpoint
    if cfg.is_external and checkpoint.exists():
        checkpoint = local_model(cfg.engine, update.path) or checkpoint  # a folder may hold a GGUF file
    return find_snapshot(folder) or take_snapshot(checkpoint, running, shape, folder)


def _with_update(running: Release, work: Build, snapshots: Path) -> Release:
    """Nothing else is worked out again, so that the running ranks still match it."""
    cfg, update = running.rank_cfg, work.changes.update
    assert update
    folder = _keep(cfg, update, Path(running.folder), running.shape, snapshots)
    identity = files_identity(folder, "") if cfg.is_external else model_identity(folder)
    experts = running.experts and spread_experts(cfg, work.plan.ranks[0], read_spec(folder), identity)
    return structs.replace(
        running,
        rank_cfg=cfg if cfg.attach else replace(cfg, model=str(folder)),
        folder=str(folder),
        experts=experts,
        changes=work.changes,
        identity=identity,
        shape=running.shape or shape_of(folder),
    )


async def _fetch(cfg: Config, run: RunToEnd, on_progress: Callable[[str], None]) -> Path:
    """Takes as long as the download does. The hub's client has its own timeouts for a dead connection."""
    if not needs_model(cfg):
        return Path()
    if cfg.is_external and (path := await asyncio.to_thread(local_model, cfg.engine, cfg.model)):
        return path
    results: list[tuple[int, str]] = []

    def on_line(line: bytes) -> None:
        if line.startswith(b"["):
            results.append(json.loads(line))
        else:
            on_progress(line.decode().strip())

    on_progress(f"fetching {cfg.model}")
    hub = HubAccess.of(cfg.download_dir, cfg.engine_options)
    request = json.dumps([cfg.engine, cfg.model, cfg.revision, *vars(hub).values()]).encode()
    ending = await run("fastdeploy_dp.checkpoint", request, on_line)
    if not results:
        raise StartupError(f"the process fetching {cfg.model} {ending}; start again to resume")
    code, text = results[0]
    if code:
        raise error_from(code, text, StartupError)
    return Path(text)


def check_engine(cfg: Config, plan: Plan) -> None:
    """Finds what is wrong before anything is downloaded or started. Raises ConfigError or StartupError."""
    if not cfg.is_external:
        check_paddle()
        builtin_options(cfg)
        local_folder(cfg.model)
    elif not cfg.attach:
        preview_commands(cfg, plan)
        ENGINE_ADAPTERS[cfg.engine].find_program(cfg)
        local_model(cfg.engine, cfg.model)


def make_release(cfg: Config, folder: Path, plan: Plan, free_memory: int, changes: Changes) -> Release:
    """Raises StartupError if the ranks would not fit in memory, or ConfigError."""
    if not plan.ranks:  # a ServerPool's head needs the model only for its tokenizer
        return Release(cfg, cfg, str(folder), "")
    lineage, shape = changes.update and changes.update.lineage, shape_of(folder)
    if cfg.is_external:
        # A rolling restart may have changed the program or its arguments.
        check_engine(replace(cfg, model=str(folder)) if lineage else cfg, plan)
        rank_cfg = replace(with_resolved_paths(cfg, folder), api_key=None, admin_key=None)
        identity = files_identity(folder, cfg.model)
        # The workers of a copy that spans nodes would all be told the first node's folder.
        in_place = bool(cfg.attach) or (
            adapter_for(cfg).loads_weights_in_place(rank_cfg, plan) and plan.ranks[0].nodes == 1
        )
        version, identity = _version(lineage or identity, rank_cfg, plan), identity * folder.is_absolute()
        return Release(cfg, rank_cfg, str(folder), version, None, None, changes, identity, shape, in_place)
    # A bad file must fail here, and not in each API server.
    ChatTemplate(folder, builtin_options(cfg).chat_template)
    if cfg.generation_config == "auto":
        recommended_sampling(folder)
    rank_cfg = replace(
        cfg, model=str(folder), api_key=None, admin_key=None, engine_options=applied_options(cfg)
    )
    spec, identity, held = read_spec(folder), model_identity(folder), None
    if experts := spread_experts(cfg, plan.ranks[0], spec, identity):
        check_layout(experts, plan.ranks)
        held = len(held_by(experts, plan.ranks))
    rank_cfg = with_cache_sizes(
        rank_cfg, folder, plan.ranks[0].device, len(plan.ranks), free_memory, (), held
    )
    if rank_cfg.kv_cache_tokens and not cfg.max_model_len:
        capacity = rank_cfg.kv_cache_tokens // BLOCK_SIZE * BLOCK_SIZE
        rank_cfg = replace(rank_cfg, max_model_len=min(spec.max_positions, capacity))
    sizes = {rank.local_rank: (rank_cfg.kv_cache_tokens, rank_cfg.host_cache_tokens) for rank in plan.ranks}
    # Ranks that share experts cannot change their weights one by one.
    version, in_place = _version(lineage or identity, rank_cfg, plan), experts is None
    return Release(cfg, rank_cfg, str(folder), version, experts, sizes, changes, identity, shape, in_place)


def _version(identity: str, cfg: Config, plan: Plan) -> str:
    # The length is part of it, since a stream cannot move to a rank that it does not fit.
    parts = (
        identity,
        cfg.engine != BUILTIN_ENGINE and cfg.engine,
        # If the engine downloads the model itself, we know only its name and revision.
        cfg.revision != "main" and not Path(cfg.model).is_absolute() and cfg.revision,
        cfg.quantization,
        cfg.max_model_len or "auto",
        plan.ranks[0].model,  # two entries of `models` may have the same weights
    )
    return "-".join(str(part) for part in parts if part)


def resize_release(release: Release, plans: Sequence[RankPlan], free_memory: int) -> Release:
    """Raises StartupError if the added ranks do not fit beside the others."""
    running = {plan.local_rank: release.cfg_for(plan) for plan in plans if release.has_caches_for([plan])}
    asked, added = release.asked, len(plans) - len(running)
    unsized = replace(
        release.rank_cfg, kv_cache_tokens=asked.kv_cache_tokens, host_cache_tokens=asked.host_cache_tokens
    )
    new = with_cache_sizes(
        unsized, Path(release.folder), plans[0].device, added, free_memory, list(running.values())
    )
    cfgs = {plan.local_rank: running.get(plan.local_rank, new) for plan in plans}
    sizes = {slot: (cfg.kv_cache_tokens, cfg.host_cache_tokens) for slot, cfg in cfgs.items()}
    return structs.replace(release, cache_sizes=sizes)
