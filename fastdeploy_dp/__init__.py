"""A data-parallel LLM service supervisor.

Exports load on first use, so that a launcher or a client never pays for importing an engine.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "BatchClient": "client.batch.client",
    "BatchError": "client.batch.client",
    "Config": "config.settings",
    "ConfigError": "errors",
    "ExpertService": "service.expert_service",
    "IPCSignal": "ipc.signal",
    "RequestError": "client.batch.client",
    "ServerPool": "platforms.server_pool",
    "StartupError": "errors",
    "start_data_parallel_service": "service.expert_service",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib import metadata

        try:
            return metadata.version(__name__)
        except metadata.PackageNotFoundError:  # it runs from a folder, without having been installed
            return "0"
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
