"""Reads the config file, the key file and the certificate again, and checks them as a start would."""

import dataclasses
from pathlib import Path

from fastdeploy_dp.config.changes import differences
from fastdeploy_dp.config.credentials import read_credentials
from fastdeploy_dp.config.models import model_configs
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.config.settings import ENGINE_SETTINGS
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.errors import ConfigError, Problems, UserError
from fastdeploy_dp.external.options.translate import load_sources
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher.admin.operation import Reading
from fastdeploy_dp.launcher.release import check_engine
from fastdeploy_dp.launcher.state import NodeSpec


def read_again(node: NodeSpec, old: LoadedConfig | None) -> Reading | Failed:
    """It reads files, so run it in a thread."""
    try:
        new = old and _read_config(node, old)
        return Reading(new, read_credentials(new.cfg if new else node.cfg))
    except UserError as error:
        return Failed(str(error), ConfigError.exit_code)


def _read_config(node: NodeSpec, old: LoadedConfig) -> LoadedConfig:
    file = old.sources.file
    if file and not Path(file).expanduser().is_file():  # a pipe would read as a file without settings
        raise ConfigError(f"--config: {file} is gone, or is not a regular file; put it back")
    problems = Problems()
    new, _ = load_sources(old.sources, old.sources.read_file(problems), problems)
    if new.cfg == old.cfg:
        return new
    # The ports are those of the start, whatever the number of ranks is now.
    plan = make_plan(dataclasses.replace(new.cfg, ports=(), min_ready_ranks=None), node.host)
    earlier = model_configs(old.cfg)
    for key, cfg in enumerate(model_configs(new.cfg)):
        if all(differences(each, cfg, ENGINE_SETTINGS) for each in earlier):
            # With the addresses that this launcher found for itself.
            as_run = dataclasses.replace(cfg, advertise_host=node.cfg.advertise_host)
            check_engine(as_run, plan.of_model(key))
    return new
