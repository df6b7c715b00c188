"""The part of the spec that outlives the launcher: disabled ranks, and what rolling restarts have changed.

An entry is for one model under one set of launch settings. If the next start has others, the operator has
said anew what should run, and the entry is dropped.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fastdeploy_dp.config.settings import MODEL_SETTINGS, Config, flag
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.ipc.cluster import Changes, RolloutSpec
from fastdeploy_dp.launcher.state import Model, State
from fastdeploy_dp.launcher.turns import name_ranks

FILE_NAME = "spec.json"
FORMAT = 1


class _Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    changes: Changes
    disabled: frozenset[int]  # positions among the model's ranks on this node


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
                release = replace(model.rollout.release, changes=entry.changes)
                model.spec, model.disabled_at_start = (
                    replace(model.spec, rollout=RolloutSpec(release)),
                    entry.disabled,
                )
                self._log(
                    f"keeping from the last run: {_describe(model, entry)}. "
                    f"To forget that, end a run with `stop` or Ctrl-C, or delete {self._path}"
                )
        if entries:
            self._log(
                "the settings have changed, so the last run's disabled ranks and rolling changes are dropped"
            )

    def save(self, state: State) -> None:
        """Writes only if something has changed. A rollout counts once it has reached every rank."""
        entries = [
            (model.loaded, _entry(state, model)) for model in state.models.values() if state.keeps_spec
        ]
        entries = [(cfg, entry) for cfg, entry in entries if entry.disabled or entry.changes != Changes()]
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


def _entry(state: State, model: Model) -> _Entry:
    groups = (group for group in state.groups.values() if group.model == model.key and group.spec.disabled)
    disabled = model.disabled_at_start.union(plan.replica for group in groups for plan in group.plans)
    # What the files say by now is no change any more.
    changes = model.rollout.stable.changes
    settings = changes.settings
    if settings:
        as_read = msgspec.json.decode(
            msgspec.json.encode({name: getattr(model.loaded, name) for name in settings})
        )
        settings = {name: value for name, value in settings.items() if value != as_read[name]}
    return _Entry(replace(changes, settings=settings), disabled)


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
    if ranks := [plan.rank for plan in model.planned if plan.replica in entry.disabled]:
        parts.append(f"{name_ranks(ranks)} disabled")
    return ", ".join(parts)
