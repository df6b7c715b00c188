"""The RunPod worker's settings, and the environment variables that it prepares for the SDK."""

import json
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from fastdeploy_dp.config import values
from fastdeploy_dp.config.sources import Presets
from fastdeploy_dp.config.values import read_variable
from fastdeploy_dp.errors import ConfigError

QUEUE_VARIABLE = "RUNPOD_WEBHOOK_GET_JOB"
_LOG_LEVEL = values.one_of("notset", "trace", "debug", "info", "warn", "error")


@dataclass(frozen=True)
class RunPodOptions:
    streaming: bool
    max_jobs: int | None
    request_timeout: float | None
    test_job: dict[str, Any] | None


def presets(image: Mapping[str, Any]) -> Presets:
    """Jobs come from the queue, so the API takes a free port and stays on loopback even if HOST is set."""
    return Presets({**image, "port": 0}, {"host": "127.0.0.1"})


def job(value: object) -> dict[str, Any]:
    """Parses the value of --test-input. Raises ValueError."""
    try:
        parsed = json.loads(str(value))
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict) or "input" not in parsed:
        raise ValueError('expected a job in JSON, like {"input": {"prompt": "Hello"}}')
    return parsed


def prepare(options: RunPodOptions, environ: MutableMapping[str, str]) -> None:
    """Checks and sets the SDK's variables. Call it before importing the SDK. Raises ConfigError."""
    if options.test_job is None and not environ.get(QUEUE_VARIABLE):
        raise ConfigError(
            f"there is no job queue, since {QUEUE_VARIABLE} is not set; "
            "run this as a RunPod serverless endpoint, or try one job with --test-input"
        )
    # Default to INFO, because the SDK's default level would log every response.
    levels = (read_variable(environ, name, _LOG_LEVEL) for name in ("RUNPOD_LOG_LEVEL", "RUNPOD_DEBUG_LEVEL"))
    environ["RUNPOD_LOG_LEVEL"] = next(filter(None, levels), "info").upper()
