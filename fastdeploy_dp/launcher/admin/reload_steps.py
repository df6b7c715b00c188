"""The edits that a `reload` makes to the models and to the settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from fastdeploy_dp.config.plan import in_free_slots, numbered, plan_model
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.launcher.actions import Action, SetGroupSpec, SetModel, SetSettings
from fastdeploy_dp.launcher.admin.operation import ApplyLiveSettings
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.state import ModelTarget


def add_model(fleet: Fleet, key: int, cfg: Config) -> Action:
    """launcher/models.py then fetches it. Raises ConfigError if there are too few devices."""
    plans, _ = plan_model(cfg, fleet.node.host, fleet.all_plans)
    planned = numbered(in_free_slots(plans, key, fleet.all_plans), *fleet.numbers_in_use)
    as_run = _changed(cfg, {"log_dir": fleet.cfg.log_dir})
    return SetModel(replace(ModelTarget.new(key, as_run, tuple(planned)), loaded=cfg))


def remove_model(fleet: Fleet, model: ModelTarget) -> Iterator[Action]:
    yield SetModel(replace(model, is_leaving=True))
    for number, spec in fleet.groups_of(model.key).items():
        yield SetGroupSpec(number, replace(spec, remove=True, force=True))


def note_changes(model: ModelTarget, changes: Mapping[str, Any]) -> Action:
    cfg = _changed(model.cfg, changes)
    dropped = set(model.cfg.model_aliases) - set(cfg.names)
    names = dict.fromkeys([model.names[0], *cfg.model_aliases, *(n for n in model.names if n not in dropped)])
    return SetModel(replace(model, cfg=cfg, loaded=_changed(model.loaded, changes), names=tuple(names)))


def apply_live_settings(fleet: Fleet, step: ApplyLiveSettings) -> Iterator[Action]:
    loaded = step.reading.loaded
    changes = step.changes | ({"models": loaded.cfg.models} if loaded else {})
    yield SetSettings(_changed(fleet.cfg, changes), step.reading.credentials, loaded)
    for key, of_model in step.model_changes.items():
        yield note_changes(fleet.desired.models[key], of_model)


def _changed(cfg: Config, changes: Mapping[str, Any]) -> Config:
    return Config(**{**vars(cfg), **changes})
