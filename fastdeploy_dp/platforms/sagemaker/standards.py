"""The only module that imports `model_hosting_container_standards`, whose import has side effects."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from fastdeploy_dp.platforms.sagemaker.settings import SESSION_VARIABLES


@contextmanager
def _undoing_effects() -> Iterator[None]:
    """Undoes the import's changes to log levels, and keeps it from creating a per-process session store."""
    root = logging.getLogger()
    levels = [(root.setLevel, root.level), *((handler.setLevel, handler.level) for handler in root.handlers)]
    hidden = {name: os.environ.pop(name) for name in SESSION_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
        for set_level, level in levels:
            set_level(level)


with _undoing_effects():
    from model_hosting_container_standards.common.handler import handler_registry
    from model_hosting_container_standards.sagemaker import (
        bootstrap,
        register_load_adapter_handler,
        register_unload_adapter_handler,
    )
    from model_hosting_container_standards.sagemaker.lora import SageMakerLoRAApiHeader
    from model_hosting_container_standards.sagemaker.sessions import handlers as session_handlers
    from model_hosting_container_standards.sagemaker.sessions import manager as session_store
    from model_hosting_container_standards.sagemaker.sessions.models import SageMakerSessionHeader

__all__ = [
    "SageMakerLoRAApiHeader",
    "SageMakerSessionHeader",
    "bootstrap",
    "handler_registry",
    "register_load_adapter_handler",
    "register_unload_adapter_handler",
    "session_handlers",
    "session_store",
]
