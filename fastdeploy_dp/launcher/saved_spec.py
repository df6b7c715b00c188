"""The part of the spec that outlives the launcher: what commands such as `scale` and `update-weights` did.

An entry is for one model under one set of launch settings. If the next start has others, the operator has
said anew what should run, and the entry is dropped.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from fastdeploy_dp.config.settings import MAX_RANKS, MODEL_SETTINGS, Config, flag
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.ipc.cluster import Changes, RolloutSpec, Training
from fastdeploy_dp.launcher.state import Model, SavedRank, State
from fastdeploy_dp.launcher.turns import name_ranks

FILE_NAME = "spec.json"
FORMAT = 1


class _Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    changes: Changes = Changes()
    scale: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)] | None = None  # its ranks on this node
    ranks: dict[int, SavedRank] = {}  # by position among those
    training: Training = Training()


class _File(msgspec.Struct, frozen=True):
    format: int
    models: dict[str, _Entry] = {}  # by the digest of the launch settings


class SavedSpec:
    def __init__(self, state_folder: Path, log: Callable[[str], None]) -> None:
        self._path = state_folder / FILE_NAME
        self._log = log
        self._saved: list[tuple[Config, _Entry]] | None = None

    def restore(self, state: State) -> None:
        """Into the state of a new launcher. Raises StartupError."""
        entries = self._read()
        for model in state.models.values():
            if entry := entries.pop(_digest(model.loaded), None):
                _apply(entry, model)
                self._log(
                    f"keeping from the last run: {_describe(model, entry)}. "
                    f"To forget that, end a run with `stop` or Ctrl-C, or delete {self._path}"
                )
        if entries:
            self._log("the settings have changed, so what commands changed in the last run is dropped")

    def save(self, state: State) -> None:
        """Writes only if something has changed. A rollout counts once it has reached every rank."""
        entries = [
            (model.loaded, _entry(state, model)) for model in state.models.values() if state.keeps_spec
        ]
        entries = [(cfg, entry) for cfg, entry in entries if entry != _Entry()]
        if entries != self._saved:
            self._saved = entries
            try:
                self._write({_digest(cfg): entry for cfg, entry in entries})
            except OSError as error:
                self._log(
                    f"warning: cannot write {self._path}, so a restart would undo commands: {error.strerror}"
                )

    def _read(self) -> dict[str, _Entry]:
        remedy = "delete it to start from the launch settings alone"
        try:
            text = self._path.read_bytes()
            if (found := msgspec.json.decode(text, type=dict[str, object]).get("format")) != FORMAT:
                raise StartupError(
                    f"{self._path} has format {found!r:.20}, but this version reads format {FORMAT}; "
                    f"use the version that wrote it, or {remedy}"
                )
            return msgspec.json.decode(text, type=_File).models
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError, UnicodeError) as error:
            raise StartupError(f"the saved spec {self._path} is damaged ({error}); {remedy}") from None

    def _write(self, entries: dict[str, _Entry]) -> None:
        if not entries:
            self._path.unlink(missing_ok=True)
            return
        draft = self._path.with_suffix(".new")
        draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # An engine's flags may hold a secret.
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(msgspec.json.encode(_File(FORMAT, entries)))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)


def _apply(entry: _Entry, model: Model) -> None:
    """Ranks beyond the planned ones are added as by `scale`, and so are given up if they cannot start."""
    spec = replace(model.spec, rollout=RolloutSpec(replace(model.rollout.release, changes=entry.changes)))
    spec = replace(spec, training=entry.training)
    if entry.scale:
        fallback = len(model.planned) if entry.scale > len(model.planned) else None
        spec = replace(spec, ranks=entry.scale, previous_ranks=fallback, is_scaled=True)
    model.spec, model.planned, model.restored = spec, model.planned[: spec.ranks], dict(entry.ranks)


def _entry(state: State, model: Model) -> _Entry:
    ranks = dict(model.restored)
    for group in state.groups_of(model.key):
        if (group.spec.disabled or group.spec.roles) and state.pending(group) != "remove":
            for plan in group.plans:
                ranks[plan.replica] = SavedRank(group.spec.disabled, group.spec.roles.get(plan.local_rank))
    # What the files say by now is no change any more.
    changes = model.rollout.stable.changes
    settings = changes.settings
    if settings:
        as_read = msgspec.json.decode(
            msgspec.json.encode({name: getattr(model.loaded, name) for name in settings})
        )
        settings = {name: value for name, value in settings.items() if value != as_read[name]}
    scale, training = model.spec.ranks if model.spec.is_scaled else None, model.training
    training = replace(training, is_pushing=False, transfer_group=(), cache_resets=0)
    return _Entry(replace(changes, settings=settings), scale, ranks, training)


def _digest(cfg: Config) -> str:
    """Of the settings that differ from their defaults, so that a version with a new setting agrees."""
    default = Config()
    given = {
        name: getattr(cfg, name) for name in MODEL_SETTINGS if getattr(cfg, name) != getattr(default, name)
    }
    return hashlib.sha256(msgspec.json.encode(given, order="sorted")).hexdigest()


def _describe(model: Model, entry: _Entry) -> str:
    settings = entry.changes.settings
    parts = [f"--model {settings[name]}" if name == "model" else f"a new {flag(name)}" for name in settings]
    parts += ["changed engine flags"] * bool(entry.changes.engine_flags)
    parts += [f"the weights from {entry.changes.update.path}"] if entry.changes.update else []
    parts += ["that the trainer must send its weights again"] * bool(entry.training.pushed)
    parts += ["the pause"] * bool(entry.training.pause) + ["the weights' name"] * bool(entry.training.names)
    parts += [f"{entry.scale} ranks"] * bool(entry.scale)
    parts += ["changed roles"] * any(rank.role for rank in entry.ranks.values())
    first = model.planned[0].rank if model.planned else 0
    if disabled := [first + position for position, rank in entry.ranks.items() if rank.disabled]:
        parts.append(f"{name_ranks(disabled)} disabled")
    return ", ".join(parts)
