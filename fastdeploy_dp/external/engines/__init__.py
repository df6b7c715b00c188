"""One module per external engine. It is named as in `known_engines.py`, and exports `ADAPTER`."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines.base import EngineAdapter, EngineApi
from fastdeploy_dp.known_engines import EXTERNAL_ENGINES

ENGINE_ADAPTERS: dict[str, EngineAdapter] = {
    name: import_module(f"{__name__}.{name}").ADAPTER for name in EXTERNAL_ENGINES
}


def adapter_for(cfg: Config) -> EngineAdapter:
    return ENGINE_ADAPTERS.get(cfg.engine, EngineAdapter())


def api_for(cfg: Config, owned_by: object = None) -> EngineApi:
    """With `--attach` or `--engine command`, the settings need not say which engine a server is.

    It is then recognized by `owned_by`, the field of that name in its answer to /v1/models.
    """
    if (configured := adapter_for(cfg).api).owned_by or not owned_by:
        return configured
    return next((each.api for each in ENGINE_ADAPTERS.values() if each.api.owned_by == owned_by), configured)


def installed_engine(engine_bin: str | None = None) -> str | None:
    """The engine for a container or for `--engine auto`: the first candidate that is installed, if any is."""
    for name, adapter in ENGINE_ADAPTERS.items():
        is_its_program = not engine_bin or Path(engine_bin).name.startswith(adapter.program.rstrip("3"))
        if adapter.is_container_default and is_its_program:
            with suppress(ConfigError):
                adapter.find_program(Config(engine_bin=engine_bin))
                return name
    return None
