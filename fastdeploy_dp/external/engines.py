"""The engines that we know, and the exact process that each rank starts."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fastdeploy_dp.config.devices import device_variable
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.arguments import as_arguments, refuse_contradictions
from fastdeploy_dp.external.command import Command
from fastdeploy_dp.external.dialect import Dialect
from fastdeploy_dp.external.fastdeploy import FastDeploy
from fastdeploy_dp.external.llama import Llama
from fastdeploy_dp.external.slot import Launch, Slot
from fastdeploy_dp.external.vllm import Vllm

DIALECTS: dict[str, Dialect] = {
    "vllm": Vllm(),
    "fastdeploy": FastDeploy(),
    "llama": Llama(),
    "command": Command(),
}


def dialect_for(cfg: Config, owner: object = None) -> Dialect:
    """A server that the settings do not name is recognised by the `owned_by` of its model."""
    if cfg.engine not in ("paddle", "command"):
        return DIALECTS[cfg.engine]
    return next((dialect for dialect in DIALECTS.values() if dialect.owner == owner), DIALECTS["command"])


def installed_engine() -> str | None:
    """vLLM or FastDeploy, if this machine has one."""
    for engine in ("vllm", "fastdeploy"):
        with suppress(ConfigError):
            DIALECTS[engine].find_program(Config())
            return engine
    return None


def launch_for(slot: Slot) -> Launch:
    """Raises ConfigError if the engine cannot fill the slot."""
    dialect = DIALECTS[slot.cfg.engine]
    program = dialect.program_name(slot.cfg)
    ours, theirs = dialect.arguments(slot), [*as_arguments(dialect.options(slot)), *slot.user_args]
    refuse_contradictions(ours, theirs, dialect.planned)
    planned = _device_variables(slot) | dialect.variables(slot)
    if clash := slot.user_env.keys() & {"CUDA_VISIBLE_DEVICES", device_variable(slot.environ)}:
        raise ConfigError(f"engine_env: {min(clash)} contradicts the plan; drop it and use --device-ids")
    env = (
        planned | _search_path(program, slot) | slot.user_env | dict.fromkeys(dialect.key_variables, slot.key)
    )
    unset = sorted(filter(dialect.unwanted_variables.fullmatch, slot.environ.keys() - env.keys()))
    return Launch([program, *ours, *theirs], env, unset, dialect.files(slot))


def preview(cfg: Config, plan: Plan) -> list[Launch]:
    """Each rank's launch, without what only a start decides. Raises ConfigError."""
    groups = {rank.group: tuple(r for r in plan.ranks if r.group == rank.group) for rank in plan.ranks}
    return [
        launch_for(Slot(cfg, rank, groups[rank.group], os.environ, "KEY", Path("SCRATCH")))
        for rank in plan.ranks
    ]


def needs_model(cfg: Config) -> bool:
    """Whether the model is ours to fetch."""
    return not cfg.attach and (cfg.engine != "command" or "{model}" in " ".join(cfg.engine_command))


def ready_to_run(cfg: Config, model: Path) -> Config:
    """The settings with the fetched model and the program's path in them. Raises ConfigError."""
    if cfg.attach:
        return cfg
    options = cfg.engine_options
    # The hub's copy of a vision model brings its projector; beside a user's file, one may be another's.
    fetched = cfg.engine == "llama" and not Path(cfg.model).expanduser().is_file()
    if fetched and (projector := min(model.parent.glob("mmproj*.gguf"), default=None)):
        options = {"mmproj": str(projector), **options}
    return replace(
        cfg,
        model=str(model) if model.is_absolute() else cfg.model,
        served_model_name=cfg.served_model_name or cfg.model,
        engine_bin=DIALECTS[cfg.engine].find_program(cfg),
        engine_options=options,
    )


def _device_variables(slot: Slot) -> dict[str, str]:
    devices = slot.plan.devices
    if slot.plan.device == "cpu":
        threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(len(devices)))
        return {"CUDA_VISIBLE_DEVICES": "", **threads}
    visible = dict.fromkeys(["CUDA_VISIBLE_DEVICES", device_variable(slot.environ)], ",".join(devices))
    # nvidia-smi numbers GPUs by bus; CUDA would otherwise put the fastest first.
    return visible | {"CUDA_DEVICE_ORDER": slot.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}


def _search_path(program: str, slot: Slot) -> dict[str, str]:
    """An engine in an environment that was not activated still needs that environment's compilers."""
    folder, path = os.path.dirname(program), slot.environ.get("PATH", os.defpath)
    return {"PATH": folder + os.pathsep + path} if folder and folder not in path.split(os.pathsep) else {}
