"""Plans a `reload`: what has changed in the files since they were last read, and how to apply that."""

from collections.abc import Iterator
from typing import Any

from fastdeploy_dp.config.changes import (
    DEPLOYMENT_SETTINGS,
    describe_change,
    describe_credentials,
    differences,
    needs_full_restart,
    restarts_ranks,
)
from fastdeploy_dp.config.credentials import check_reload
from fastdeploy_dp.config.models import model_configs
from fastdeploy_dp.config.settings import ALSO_ENGINE_OPTIONS, LIVE_SETTINGS, MODEL_SETTINGS, Config
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.errors import ConfigError, OperationError
from fastdeploy_dp.ipc.control import RollingRestart, Scale
from fastdeploy_dp.launcher.admin.operation import AddModel, ApplyLiveSettings, Reading, RemoveModel, Task
from fastdeploy_dp.launcher.admin.tasks import begin_task, check_scalable, scaled_plans
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.state import ModelTarget


class ReloadPlan:
    """Raises ConfigError if a change needs a full restart.

    The tasks that can fail come first, so that a new key or limit is applied only if all else has been.
    """

    def __init__(self, fleet: Fleet, reading: Reading, *, force: bool) -> None:
        check_reload(fleet.desired.credentials, reading.credentials)
        self.changes = list(describe_credentials(fleet.desired.credentials, reading.credentials))
        self.masked: list[str] = []  # changes in the file that have no effect
        self.tasks: list[Task] = []
        self._fleet = fleet
        self._force = force
        self._refused: list[str] = []
        self._live = ApplyLiveSettings(reading, {}, {})
        if (old := fleet.desired.loaded) and (new := reading.loaded):
            self.masked = list(_masked_changes(old, new))
            self._live.changes.update(self._compare(old.cfg, new.cfg, DEPLOYMENT_SETTINGS))
            self._plan_models(model_configs(new.cfg))
        if self._refused:
            raise ConfigError(f"nothing was changed: {'; '.join(dict.fromkeys(self._refused))}")
        self.tasks.append(Task(0, self._live))

    def check_backups(self) -> None:
        """Raises OperationError now for what would otherwise fail after some tasks had been done."""
        first_of_each_model = {task.model: task for task in reversed(self.tasks) if task.changes}
        for task in first_of_each_model.values():
            if isinstance(task.work, RollingRestart):
                begin_task(self._fleet, "", task)

    def summary(self) -> str:
        """For a dry run."""
        models, parts = self._fleet.desired.models, []
        for task in self.tasks:
            if isinstance(task.work, RollingRestart):
                parts.append(f"restart the ranks of {models[task.model].names[0]} in turn")
            elif isinstance(task.work, Scale):
                parts.append(f"scale {models[task.model].names[0]} to {task.work.ranks} ranks")
        if not self.changes:
            return "there is nothing to apply"
        return f"a reload would {', '.join(parts) or 'apply that without restarting a rank'}"

    def _compare(self, old: Config, new: Config, names: tuple[str, ...], model: str = "") -> dict[str, Any]:
        changed = differences(old, new, names)
        for name in changed:
            change = f"{model}: " * bool(model) + describe_change(name, old, new)
            if change not in self.changes:
                self.changes.append(change)
            if needs_full_restart(name, old, new):
                remedy = (
                    "remove the model and add it again" if model else "stop the deployment and start it again"
                )
                self._refused.append(f"{change} needs a full restart, so undo that, or {remedy}")
        return changed

    def _plan_models(self, wanted: list[Config]) -> None:
        running = list(self._fleet.desired.models.values())
        by_name = {cfg.names[0]: cfg for cfg in wanted}
        if len(running) == len(wanted) == 1:  # the same model, even under another name
            by_name = {running[0].loaded.names[0]: wanted[0]}
        kept, removed = [], []
        for model in running:
            cfg = by_name.get(model.loaded.names[0])
            if cfg and (model.release or cfg == model.loaded):
                kept.append((model, by_name.pop(model.loaded.names[0])))
            else:  # also if it could not be fetched and has been corrected
                removed.append(model)
        self.changes += [f"{model.names[0]}: removed" for model in removed]
        self.changes += [f"{name}: added" for name in by_name]
        # Removals come first, to free their devices. But a deployment always has a model.
        last = [] if kept else [Task(removed.pop().key, RemoveModel())]
        self.tasks += [Task(model.key, RemoveModel()) for model in removed]
        for model, cfg in kept:
            self._plan_model(model, cfg, cfg.names[0] if len(wanted) > 1 else "")
        self.tasks += [*(Task(0, AddModel(cfg)) for cfg in by_name.values()), *last]

    def _plan_model(self, model: ModelTarget, cfg: Config, label: str) -> None:
        changed = self._compare(model.loaded, cfg, MODEL_SETTINGS, label)
        in_use = {device for plan in self._fleet.plans_of(model.key) for device in plan.devices}
        scaled: dict[str, Any] = {name: changed.pop(name) for name in ("dp", "device_ids") if name in changed}
        if scaled.get("device_ids") and not in_use <= set(cfg.device_ids):
            self._refused.append(
                "device_ids leaves out a device that a rank has; use `disable`, or `scale` first"
            )
        # A command, or the head's reload, may have made some of the changes already.
        news = {name: value for name, value in changed.items() if getattr(model.cfg, name) != value}
        rolled = {name: value for name, value in news.items() if restarts_ranks(name, model.cfg, cfg)}
        if "model" in rolled:
            rolled["revision"] = cfg.revision
        if "engine_options" in rolled:
            rolled |= {name: getattr(cfg, name) for name in ALSO_ENGINE_OPTIONS}
        self._live.model_changes[model.key] = changed | scaled | differences(model.loaded, cfg, LIVE_SETTINGS)
        rolling = [Task(model.key, RollingRestart(rolled, self._force), rolled)] if rolled else []
        now = len(self._fleet.plans_of(model.key))
        count = self._rank_count(model, cfg) if "dp" in scaled and not self._refused else now
        scaling = [Task(model.key, Scale(count, self._force), scaled)] if count != now else []
        # Roll as few ranks as possible, but with a second group to cover for the one that is down.
        group = self._fleet.plans_of(model.key)[0].group_size if rolling and scaling else 0
        self.tasks += scaling + rolling if now == group or group < count < now else rolling + scaling

    def _rank_count(self, model: ModelTarget, cfg: Config) -> int:
        now = len(self._fleet.plans_of(model.key))
        if cfg.dp == now * cfg.nnodes:
            return now
        try:
            check_scalable(self._fleet, model, cfg)
        except OperationError as error:
            raise ConfigError(f"nothing was changed: dp: {error}") from None
        return len(scaled_plans(self._fleet, model, cfg)) if cfg.dp == "auto" else cfg.dp


def _masked_changes(old: LoadedConfig, new: LoadedConfig) -> Iterator[str]:
    for name in sorted({name for name, _ in old.masked.items() ^ new.masked.items()}):
        yield f"{name} has changed in the file, but {new.sources.masking(name)} overrides it"
