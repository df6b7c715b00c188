"""`reload`: what has changed in the files since they were last read, and the edits that follow."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fastdeploy_dp.config.changes import (
    DEPLOYMENT_SETTINGS,
    describe_change,
    describe_credentials,
    differences,
    needs_full_restart,
    restarts_ranks,
)
from fastdeploy_dp.config.credentials import check_reload, read_credentials
from fastdeploy_dp.config.plan import Host, make_plan
from fastdeploy_dp.config.settings import (
    ALSO_ENGINE_OPTIONS,
    ENGINE_SETTINGS,
    LIVE_SETTINGS,
    MODEL_SETTINGS,
    SCALE_SETTINGS,
    Config,
    model_configs,
)
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.errors import ConfigError, OperationError, Problems, UserError
from fastdeploy_dp.external.settings import load_sources
from fastdeploy_dp.ipc.cluster import Changes, ReleaseSpec
from fastdeploy_dp.ipc.control import Done, Failed
from fastdeploy_dp.launcher import rollout
from fastdeploy_dp.launcher.changes import changed
from fastdeploy_dp.launcher.context import Context, Waiting
from fastdeploy_dp.launcher.events import SettingsFiles
from fastdeploy_dp.launcher.models import check_scale, scale, scaled_plans
from fastdeploy_dp.launcher.release import check_engine
from fastdeploy_dp.launcher.state import Model

_NAMES = ("served_model_name", "model_aliases")


def read_files(running: Config, host: Host, old: LoadedConfig | None) -> SettingsFiles | Failed:
    """Checks them as a start would. Run it in a thread."""
    try:
        new = old and _read_config(running, host, old)
        return SettingsFiles(new, read_credentials(new.cfg if new else running))
    except UserError as error:
        return Failed(str(error), ConfigError.exit_code)


def _read_config(running: Config, host: Host, old: LoadedConfig) -> LoadedConfig:
    file = old.sources.file
    if file and not Path(file).expanduser().is_file():  # a pipe would read as a file without settings
        raise ConfigError(f"--config: {file} is gone, or is not a regular file; put it back")
    new, _ = load_sources(old.sources, Problems())
    if new.cfg == old.cfg:
        return new
    # The ports are those of the start, whatever the number of ranks is now.
    plan = make_plan(dataclasses.replace(new.cfg, ports=(), min_ready_ranks=None), host)
    earlier = model_configs(old.cfg)
    for key, cfg in enumerate(model_configs(new.cfg)):
        if all(differences(each, cfg, ENGINE_SETTINGS) for each in earlier):
            # With the addresses that this launcher found for itself.
            check_engine(dataclasses.replace(cfg, advertise_host=running.advertise_host), plan.of_model(key))
    return new


@dataclass(frozen=True)
class _ModelEdit:
    model: Model
    loaded: Config  # its entry in the file now
    at_once: dict[str, Any]
    rolled: dict[str, Any]
    ranks: int | None  # None if their number stays

    @property
    def grows(self) -> bool:
        return (self.ranks or 0) > (self.model.spec.ranks or 0)


class Reload:
    """Making one changes nothing. Raises ConfigError or OperationError if any change cannot be applied."""

    def __init__(self, c: Context, files: SettingsFiles, *, force: bool) -> None:
        check_reload(c.state.credentials, files.credentials)
        self.changes = list(describe_credentials(c.state.credentials, files.credentials))
        self.masked: list[str] = []  # changes in the file that have no effect
        self._c, self._files, self._force = c, files, force
        self._refused: list[str] = []
        self._settings: dict[str, Any] = {}  # the whole deployment's
        self._edits: list[_ModelEdit] = []
        self._removed: list[Model] = []
        self._added: list[Config] = []
        if (old := c.state.loaded) and (new := files.loaded):
            self.masked = list(_masked_changes(old, new))
            self._settings = self._compare(old.cfg, new.cfg, DEPLOYMENT_SETTINGS) | {"models": new.cfg.models}
            self._match_models(model_configs(new.cfg))
        if self._refused:
            raise ConfigError(f"nothing was changed: {'; '.join(dict.fromkeys(self._refused))}")
        for edit in (edit for edit in self._edits if edit.rolled):
            rollout.check_roll(c.fleet, edit.model, Changes(edit.rolled), force=force, grows=edit.grows)

    def summary(self) -> str:
        """For a dry run."""
        parts = [f"restart the ranks of {edit.model.names[0]} in turn" for edit in self._edits if edit.rolled]
        parts += [f"scale {edit.model.names[0]} to {edit.ranks} ranks" for edit in self._edits if edit.ranks]
        if not self.changes:
            return "there is nothing to apply"
        return f"a reload would {', '.join(parts) or 'apply that without restarting a rank'}"

    def apply(self, command_id: str) -> list[Waiting]:
        """Keys and limits hold at once, however long the ranks take."""
        c, state, waiting = self._c, self._c.state, []
        state.cfg, state.settings_version = changed(state.cfg, self._settings), state.settings_version + 1
        state.credentials, state.loaded = self._files.credentials, self._files.loaded
        c.changed()
        for model in self._removed:
            c.edit(model, is_dropped=True)
            waiting.append(_await_removal(c, model))
        for edit in self._edits:
            model = edit.model
            unproven = [*edit.rolled, *(SCALE_SETTINGS if edit.grows else ())]
            model.unproven = {name: getattr(model.loaded, name) for name in unproven} | model.unproven
            if edit.loaded.dp != model.loaded.dp:
                c.edit(model, is_scaled=False)
            _apply_at_once(c, edit)
            if edit.ranks:
                waiting.append(scale(c, model, edit.ranks, force=self._force))
            if edit.rolled:
                waiting.append(rollout.roll(c, model, command_id, Changes(edit.rolled), force=self._force))
        for cfg in self._added:
            key = state.last_model_key = state.last_model_key + 1
            as_run = changed(cfg, {"log_dir": state.cfg.log_dir})
            release = ReleaseSpec(f"{state.node.name}/launch")
            state.models[key] = Model.new(key, as_run, cfg, release, ranks=None, previous_ranks=0)
            c.changed()
            waiting.append(_await_addition(c, state.models[key]))
        return waiting

    def _compare(self, old: Config, new: Config, names: tuple[str, ...], model: str = "") -> dict[str, Any]:
        found = differences(old, new, names)
        for name in found:
            change = f"{model}: " * bool(model) + describe_change(name, old, new)
            if change not in self.changes:
                self.changes.append(change)
            if needs_full_restart(name, old, new):
                remedy = (
                    "remove the model and add it again" if model else "stop the deployment and start it again"
                )
                self._refused.append(f"{change} needs a full restart, so undo that, or {remedy}")
        return found

    def _match_models(self, entries: list[Config]) -> None:
        """An entry is the model of its name, or else one that differs only in its names."""
        models = [model for model in self._c.state.models.values() if not model.is_leaving]
        has_several, is_only_one = len(entries) > 1, len(models) == len(entries) == 1
        other_settings = [name for name in MODEL_SETTINGS if name not in _NAMES]
        for is_same in (
            lambda old, new: is_only_one or old.names[0] == new.names[0],
            lambda old, new: not differences(old, new, other_settings) and set(old.names) & set(new.names),
            lambda old, new: not differences(old, new, other_settings),
        ):
            for model in list(models):
                entry = next((entry for entry in entries if is_same(model.loaded, entry)), None)
                # One that could not be fetched and has been corrected begins anew.
                if entry and (model.committed or not differences(model.loaded, entry, MODEL_SETTINGS)):
                    models = [each for each in models if each is not model]
                    entries = [each for each in entries if each is not entry]
                    self._edits.append(self._plan_model(model, entry, entry.names[0] if has_several else ""))
        self._removed, self._added = [model for model in models if not model.spec.is_dropped], entries
        self.changes += [f"{model.names[0]}: removed" for model in self._removed]
        self.changes += [f"{entry.names[0]}: added" for entry in entries]

    def _plan_model(self, model: Model, entry: Config, label: str) -> _ModelEdit:
        found, wanted = self._compare(model.loaded, entry, MODEL_SETTINGS, label), rollout.wanted_cfg(model)
        in_use = {device for plan in self._c.state.plans_of(model.key) for device in plan.devices}
        if found.get("device_ids") and not in_use <= set(entry.device_ids):
            self._refused.append(
                "device_ids leaves out a device that a rank has; use `disable`, or `scale` first"
            )
        # A command, or the head's reload, may have made some of the changes already.
        news = {name: value for name, value in found.items() if getattr(wanted, name) != value}
        rolled = {name: value for name, value in news.items() if restarts_ranks(name, wanted, entry)}
        if rolled and "served_model_name" in news:  # the name may be that of the new weights
            rolled["served_model_name"] = entry.served_model_name
        if "model" in rolled:
            rolled["revision"] = entry.revision
        if "engine_options" in rolled and entry.is_external:
            rolled |= {name: getattr(entry, name) for name in ALSO_ENGINE_OPTIONS}
        live = differences(model.loaded, entry, LIVE_SETTINGS) | news
        at_once = {name: value for name, value in live.items() if name not in rolled}
        ranks = self._rank_count(model, entry, at_once) if "dp" in found and not self._refused else None
        return _ModelEdit(model, entry, at_once, rolled, None if ranks == model.spec.ranks else ranks)

    def _rank_count(self, model: Model, entry: Config, changes: dict[str, Any]) -> int | None:
        fleet = self._c.fleet
        if entry.dp == (model.spec.ranks or 0) * entry.nnodes:
            return None
        try:
            planned = len(scaled_plans(fleet, model, entry))
        except OperationError as error:
            raise ConfigError(f"nothing was changed: dp: {error}") from None
        check_scale(fleet, model, planned, force=self._force, changes=changes)
        return planned


def _apply_at_once(c: Context, edit: _ModelEdit) -> None:
    model, cfg = edit.model, changed(edit.model.cfg, edit.at_once)
    dropped = set(model.cfg.model_aliases) - set(cfg.names)  # earlier main names stay valid
    main = model.names[0] if cfg.names[0] == model.cfg.names[0] else cfg.names[0]
    names = dict.fromkeys([main, *cfg.model_aliases, *(name for name in model.names if name not in dropped)])
    c.update(model, cfg=cfg, loaded=edit.loaded, names=tuple(names))

    def without_overridden(spec: ReleaseSpec) -> ReleaseSpec:
        settings = {name: value for name, value in spec.changes.settings.items() if name not in edit.at_once}
        return replace(spec, changes=replace(spec.changes, settings=settings))

    old = model.rollout
    previous, requested = (each and without_overridden(each) for each in (old.previous, old.requested))
    new = replace(old, release=without_overridden(old.release), previous=previous, requested=requested)
    c.edit(model, rollout=new, is_dropped=False)


def _await_removal(c: Context, model: Model) -> Waiting:
    while model.key in c.state.models:
        if not model.spec.is_dropped:
            return Done(f"{model.names[0]} stays")
        yield
    return Done(f"removed {model.names[0]}")


def _await_addition(c: Context, model: Model) -> Waiting:
    while model.spec.previous_ranks is not None or model.is_leaving:
        if model.key not in c.state.models:
            failure = model.scale_failure or Failed("a later reload has removed it")
            return failure.reworded(before=f"{model.names[0]} was not added: ")
        yield
    return Done(f"added {model.names[0]}")


def _masked_changes(old: LoadedConfig, new: LoadedConfig) -> Iterator[str]:
    for name in sorted({name for name, _ in old.masked.items() ^ new.masked.items()}):
        yield f"{name} has changed in the file, but {new.sources.masking(name)} overrides it"
