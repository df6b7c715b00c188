"""The `runpod`, `sagemaker` and `container` commands: `serve` with a platform's defaults and interface."""

import argparse
import os
from collections.abc import Callable
from importlib import util
from typing import Any, TypeVar

from fastdeploy_dp.cli.deployment_flags import deployment_config, warn
from fastdeploy_dp.cli.parser import Parser, add_switch, is_on
from fastdeploy_dp.cli.serve import plan_and_run, read_serve_flags
from fastdeploy_dp.config import values
from fastdeploy_dp.config.container_variables import read_variable
from fastdeploy_dp.config.settings import default_of, flag
from fastdeploy_dp.config.sources import PREFIX, LoadedConfig, Presets
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.external.engines import installed_engine
from fastdeploy_dp.platforms.pid_one import fork_init_if_pid_one
from fastdeploy_dp.platforms.runpod import settings as runpod_settings
from fastdeploy_dp.platforms.sagemaker import settings as sagemaker_settings

T = TypeVar("T")


def container(parser: Parser, argv: list[str]) -> int:
    fork_init_if_pid_one()
    if argv[:1] == ["serve"]:
        return sagemaker(parser, argv[1:], in_image=True)
    mode = read_variable(os.environ, "MODE", values.one_of("local", "serverless"))
    if mode == "serverless":
        return runpod(parser, argv, in_image=True)
    parser.description = (
        "The container image's entry point. It runs `sagemaker` if the first argument is `serve`, `runpod` "
        "if MODE is serverless, and `serve` on all interfaces if MODE is local or unset. --from-env is on, "
        "and the default engine is the image's vLLM or FastDeploy, if it has one."
    )
    if runpod_settings.QUEUE_VARIABLE in os.environ:
        warn("RunPod has a job queue for this container; to take jobs from it, set MODE=serverless")
    args, image = _read_flags(parser, argv, in_image=True)
    return plan_and_run(args, _config_with_model(args, Presets(image)))


def sagemaker(parser: Parser, argv: list[str], *, in_image: bool = False) -> int:
    parser.description = (
        "Serve SageMaker's /ping and /invocations. These defaults replace those below: --host 0.0.0.0 "
        f"--port {sagemaker_settings.PORT} --model {sagemaker_settings.MODEL_FOLDER} "
        f"--drain-timeout {sagemaker_settings.DRAIN_TIMEOUT:g}."
    )
    add_switch(parser, "model_script", "run the model folder's model.py, which may replace the routes")
    args, image = _read_flags(parser, argv, in_image=in_image)
    run_script = is_on(args, "model_script")
    loaded = deployment_config(args, sagemaker_settings.presets(os.environ, image, run_script=run_script))
    warn(*sagemaker_settings.check(loaded.cfg, os.environ, run_script=run_script))
    if not is_on(args, "dry_run"):
        _require("model_hosting_container_standards", "sagemaker")
    return plan_and_run(args, loaded, sagemaker_settings.hide_from_engines(loaded.cfg, os.environ))


def runpod(parser: Parser, argv: list[str], *, in_image: bool = False) -> int:
    parser.description = "Run as a RunPod serverless worker. By default, its API listens on a free port."
    add_switch(parser, "streaming", "stream the output of jobs that request streaming (default: on)")
    for name, metavar, about in (
        ("max_jobs", "N", "jobs to run at once (default: as many as the ranks can run at once)"),
        ("request_timeout", "N", "seconds allowed for each job (default: only the endpoint's limit)"),
        ("test_input", "JSON", "run this one job without a queue, and print its outputs"),
    ):
        parser.add_argument(flag(name), default=argparse.SUPPRESS, metavar=metavar, help=about)
    args, image = _read_flags(parser, argv, in_image=in_image)
    loaded = _config_with_model(args, runpod_settings.presets(image))
    options = runpod_settings.RunPodOptions(
        streaming=_option(args, "streaming", values.switch, "ENABLE_STREAMING") is not False,
        max_jobs=_option(args, "max_jobs", values.integer(1)),
        request_timeout=_option(args, "request_timeout", values.seconds, "REQUEST_TIMEOUT_S"),
        test_job=_option(args, "test_input", runpod_settings.job),
    )
    if is_on(args, "dry_run"):
        return plan_and_run(args, loaded)
    _require("runpod", "runpod")
    runpod_settings.prepare(options, os.environ)
    # Imported late: the SDK reads its variables as it is imported.
    from fastdeploy_dp.platforms.runpod.worker import work

    work(loaded.cfg, options)
    return 0


def _read_flags(
    parser: Parser, argv: list[str], *, in_image: bool
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Returns the parsed flags, and the default settings that apply inside the container image."""
    args = read_serve_flags(parser, argv)
    if not in_image:
        return args, {}
    if _option(args, "from_env", values.switch) is None:
        args.from_env = True
    chosen = any(_option(args, name, str) for name in ("engine", "attach"))
    engine = None if chosen else installed_engine()
    return args, {"host": "0.0.0.0", **({"engine": engine} if engine else {})}


def _config_with_model(args: argparse.Namespace, presets: Presets) -> LoadedConfig:
    """On a platform, the small default model would be a mistake that nobody sees."""
    loaded = deployment_config(args, presets)
    cfg = loaded.cfg
    is_named = "model" in args.line.given_settings or cfg.model != default_of("model")
    if not (is_named or cfg.models or cfg.attach or cfg.engine_command):
        variable = "MODEL_NAME" if is_on(args, "from_env") else "FD_DP_MODEL"
        unread = "; the variable MODEL is not read" * ("MODEL" in os.environ)
        raise ConfigError(f"no model is named{unread}; set {variable}, or pass --model")
    return loaded


def _option(
    args: argparse.Namespace, name: str, parse: Callable[[object], T], container_variable: str = ""
) -> T | None:
    """Reads an option from its flag, else FD_DP_<NAME>, else `container_variable`. Raises ConfigError."""
    given = {**os.environ, flag(name): str(getattr(args, name, ""))}
    keys = [flag(name), PREFIX + name.upper()]
    if container_variable and is_on(args, "from_env"):
        keys.append(container_variable)
    return next((value for key in keys if (value := read_variable(given, key, parse)) is not None), None)


def _require(module: str, extra: str) -> None:
    if util.find_spec(module) is None:
        raise StartupError(
            f"{module} is not installed; in the project's folder, run `pip install '.[{extra}]'`"
        )
