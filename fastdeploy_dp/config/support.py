"""Layouts that this version can plan but not start."""

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError


def check_supported(cfg: Config) -> None:
    for planned_only, what, remedy in (
        (cfg.engine != "paddle", f"--engine {cfg.engine}", "use the built-in engine"),
        (cfg.nnodes > 1, "--nnodes", "join a launcher per node with --head"),
    ):
        if planned_only:
            raise ConfigError(f"this version can plan {what} with --dry-run, but not start that; {remedy}")
