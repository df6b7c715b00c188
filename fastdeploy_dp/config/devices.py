"""Chooses the devices that the ranks will use: GPUs or CPU cores, and which of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError

GPU_PADDLE_HINT = (
    "for the built-in engine to use them, run `pip uninstall paddlepaddle` in this environment "
    "and install paddlepaddle-gpu 3.3 or later by Paddle's installation guide, since PyPI's is too old"
)

# Kunlun, Gaudi, MetaX and AMD devices each have a variable of their own.
_OTHER_DEVICE_VARIABLES = tuple(f"{kind}_VISIBLE_DEVICES" for kind in ("XPU", "HPU", "MACA", "HIP"))


def device_variable(environ: Mapping[str, str]) -> str:
    """The name of the environment variable that lists this machine's accelerators."""
    return next((name for name in _OTHER_DEVICE_VARIABLES if environ.get(name)), "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Host:
    """The cores, memory and accelerators that this process may use on its machine."""

    name: str
    cores: tuple[str, ...]
    core_quota: int  # how many cores the control group lets it keep busy at once
    free_memory: int
    accelerators: tuple[str, ...] = ()
    paddle_has_gpu: bool = False
    gpu_problem: str | None = None  # with its remedy, if it seems to have GPUs that we cannot list


@dataclass(frozen=True)
class Devices:
    kind: str  # cpu, gpu or attached
    ids: tuple[str, ...]  # empty for attached servers, and in a dry run that assumes there are enough GPUs
    notice: str | None = None  # for the user, if the choice may be a surprise


def choose_devices(cfg: Config, host: Host, *, dry_run: bool = False) -> Devices:
    """Raises ConfigError. A dry run may be meant for another machine, so it accepts GPUs that are absent."""
    if len(set(cfg.device_ids)) < len(cfg.device_ids):
        raise ConfigError(
            "--device-ids names a device twice; to run several ranks on one device, use --share-devices"
        )
    if cfg.attach:
        return Devices("attached", ())
    if cfg.device == "cpu":
        return _cores(cfg, host)
    if host.accelerators and (host.paddle_has_gpu or cfg.is_external):
        return Devices("gpu", _select(cfg.device_ids, host.accelerators, "visible accelerators"))
    if dry_run and host.accelerators and cfg.device == "gpu":
        ids = _select(cfg.device_ids, host.accelerators, "visible accelerators")
        return Devices("gpu", ids, f"planned on GPUs that this PaddlePaddle cannot use; {GPU_PADDLE_HINT}")
    if dry_run and not host.accelerators and _needs_accelerators(cfg, host):
        notice = (
            "no accelerator is visible here; the plan assumes enough of them. "
            "Pass --device cpu to plan for this machine's cores"
        )
        return Devices("gpu", cfg.device_ids, notice)
    if host.accelerators:
        cause = f"this PaddlePaddle cannot use the {len(host.accelerators)} visible GPUs; {GPU_PADDLE_HINT}"
    else:
        cause = host.gpu_problem or "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    wants_gpus = not cfg.engine_traits.made_for_cpu and cfg.own_ranks != ()  # a head may have no ranks
    if cfg.device == "gpu" or (wants_gpus and host.gpu_problem):
        raise ConfigError(f"--device {cfg.device}: {cause}, or use --device cpu")
    is_surprise = host.accelerators or host.gpu_problem or wants_gpus
    return _cores(cfg, host, f"running on the CPU: {cause}, or use --device cpu" if is_surprise else None)


def _needs_accelerators(cfg: Config, host: Host) -> bool:
    """Whether the settings look meant for a GPU machine, and not for this machine's cores."""
    largest_tp = max([cfg.tp, *(role.tp or 1 for role in (cfg.prefill, cfg.decode) if role)])
    fits_these_cores = set(cfg.device_ids) <= set(host.cores) and largest_tp <= host.core_quota
    return cfg.device == "gpu" or not cfg.engine_traits.made_for_cpu or not fits_these_cores


def _cores(cfg: Config, host: Host, notice: str | None = None) -> Devices:
    ids = _select(cfg.device_ids, host.cores, "cores that this process may use")
    return Devices("cpu", ids if cfg.device_ids else ids[: host.core_quota], notice)


def _select(named: tuple[str, ...], present: tuple[str, ...], what: str) -> tuple[str, ...]:
    """The devices that the user named, or all that are present if none was named."""
    if absent := [device for device in named if device not in present]:
        raise ConfigError(
            f"--device-ids: {','.join(absent)} is not among the {what}; choose from {','.join(present)}"
        )
    return named or present
