"""Fetches each new model and adds its groups, and forgets a model that has been removed."""

import dataclasses
from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.experts.placement import in_own_groups
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher.actions import (
    Action,
    AddGroup,
    BuildRelease,
    ForgetBuild,
    ForgetModel,
    Log,
    SetModel,
)
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.state import GroupSpec, ModelTarget


def reconcile_models(fleet: Fleet, now: float) -> Iterator[Action]:
    for model in () if fleet.is_stopping else fleet.desired.models.values():
        build_id = model.build_id
        if model.is_leaving:
            if not fleet.groups_of(model.key):
                yield from (ForgetBuild(build_id), ForgetModel(model.key))
        elif not model.release and (actions := list(_fetch(fleet, model, build_id, now))):
            yield from actions
            return  # the next model must see which group numbers this one has taken


def build_request(fleet: Fleet, build_id: str, key: int, cfg: Config, source: Config) -> BuildRelease:
    plan = dataclasses.replace(fleet.node.plan, ranks=fleet.plans_of(key))
    return BuildRelease(build_id, cfg, source, plan, fleet.memory_share(key))


def _fetch(fleet: Fleet, model: ModelTarget, build_id: str, now: float) -> Iterator[Action]:
    if build_id not in fleet.observed.builds:
        if now >= model.retry_at:
            yield build_request(fleet, build_id, model.key, model.cfg, model.cfg)
    elif isinstance(built := fleet.observed.builds[build_id], Failed):
        if len(fleet.desired.models) > 1 and built != model.failure:
            yield Log(f"{model.names[0]} cannot serve: {built.message}")
        yield ForgetBuild(build_id)
        yield SetModel(replace(model, failure=built, retry_at=now + fleet.cfg.retry_interval))
    elif built:
        yield ForgetBuild(build_id)
        yield SetModel(replace(model, release=built, planned=(), failure=None))
        taken = {plan.group for plan in fleet.all_plans if plan.model != model.key}
        planned = in_own_groups(model.planned, taken) if built.experts else model.planned
        for group, plans in groupby(planned, lambda plan: plan.group):
            yield AddGroup(group, GroupSpec(tuple(plans), built))


def name_after_attached_servers(fleet: Fleet, model: ModelTarget) -> Iterator[Action]:
    """Unless the user has named the model. An entry of `models` always has a name. Raises ConfigError."""
    if not model.cfg.attach or model.cfg.served_model_name or fleet.cfg.models:
        return
    announcements = (member.announcement for member in fleet.members if member.announcement)
    names = sorted({name for announcement in announcements for name in announcement.models[:1]})
    if len(names) > 1:
        raise ConfigError(
            f"the attached servers serve different models ({', '.join(names)}); "
            "if they are the same, name it in --served-model-name"
        )
    if names:
        yield SetModel(replace(model, names=(names[0],), first_name=names[0]))
