"""The `runpod`, `sagemaker` and `container` commands: `serve` with a platform's defaults and interface."""

import json
import os
import signal
from contextlib import suppress
from importlib import util
from typing import Any, NoReturn

from fastdeploy_dp.cli.launch_line import LaunchLine
from fastdeploy_dp.cli.parser import Parser, variable, warn
from fastdeploy_dp.cli.serve import plan_and_run, read_serve_line
from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import default_of
from fastdeploy_dp.config.sources import LoadedConfig, Presets
from fastdeploy_dp.config.values import read_variable
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.external.engines import installed_engine
from fastdeploy_dp.platforms.sagemaker import settings as sagemaker_settings

_RUNPOD_QUEUE = "RUNPOD_WEBHOOK_GET_JOB"
# The kernel discards a signal to PID 1 that has no handler, so without an init these would be lost during
# startup.
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}


def container(parser: Parser, argv: list[str]) -> int:
    _fork_init_if_pid_one()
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
    if _RUNPOD_QUEUE in os.environ:
        warn("RunPod has a job queue for this container; to take jobs from it, set MODE=serverless")
    line, image = _read_line(parser, argv, in_image=True)
    return plan_and_run(line, _config_with_model(line, Presets(image)))


def sagemaker(parser: Parser, argv: list[str], *, in_image: bool = False) -> int:
    parser.description = (
        "Serve SageMaker's /ping and /invocations. These defaults replace those below: --host 0.0.0.0 "
        f"--port {sagemaker_settings.PORT} --model {sagemaker_settings.MODEL_FOLDER} "
        f"--drain-timeout {sagemaker_settings.DRAIN_TIMEOUT:g}."
    )
    parser.switch_or_variable("model_script", "run the model folder's model.py, which may replace the routes")
    line, image = _read_line(parser, argv, in_image=in_image)
    run_script = line.args.model_script
    loaded = line.load(sagemaker_settings.presets(os.environ, image, run_script=run_script))
    warn(*sagemaker_settings.check(loaded.cfg, os.environ, run_script=run_script))
    if not line.args.dry_run:
        _require("model_hosting_container_standards", "sagemaker")
    return plan_and_run(line, loaded, sagemaker_settings.hide_from_engines(loaded.cfg, os.environ))


def runpod(parser: Parser, argv: list[str], *, in_image: bool = False) -> int:
    parser.description = "Run as a RunPod serverless worker. By default, its API listens on a free port."
    add = parser.option_or_variable
    about = "stream the output of jobs that request streaming (default: on)"
    parser.switch_or_variable("streaming", about, None)
    add("max_jobs", values.integer(1), "jobs to run at once (default: as many as the ranks can run at once)")
    about = "seconds allowed for each job (default: only the endpoint's limit)"
    add("request_timeout", values.seconds, about)
    add("test_input", _runpod_job, "run this one job without a queue, and print its outputs", metavar="JSON")
    line, image = _read_line(parser, argv, in_image=in_image)
    # Jobs come from the queue, so the API takes a free port and stays on loopback even if HOST is set.
    loaded = _config_with_model(line, Presets({**image, "port": 0}, {"host": "127.0.0.1"}))
    args, environ = line.args, os.environ if line.args.from_env else {}
    if args.streaming is None:
        args.streaming = read_variable(environ, "ENABLE_STREAMING", values.switch) is not False
    timeout = args.request_timeout or read_variable(environ, "REQUEST_TIMEOUT_S", values.seconds)
    if args.dry_run:
        return plan_and_run(line, loaded)
    _require("runpod", "runpod")
    if args.test_input is None and not os.environ.get(_RUNPOD_QUEUE):
        raise ConfigError(
            f"there is no job queue, since {_RUNPOD_QUEUE} is not set; "
            "run this as a RunPod serverless endpoint, or try one job with --test-input"
        )
    os.environ["RUNPOD_LOG_LEVEL"] = _runpod_log_level()
    # Imported late: the SDK reads its variables as it is imported.
    from fastdeploy_dp.platforms.runpod_worker import RunPodOptions, work

    work(loaded.cfg, RunPodOptions(args.streaming, args.max_jobs, timeout, args.test_input))
    return 0


def _runpod_job(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(job := json.loads(text), dict) and "input" in job:
            return job
    raise ValueError('expected a job in JSON, like {"input": {"prompt": "Hello"}}')


def _runpod_log_level() -> str:
    """INFO by default, because the SDK's own default would log every response. Raises ConfigError."""
    parse = values.one_of("notset", "trace", "debug", "info", "warn", "error")
    levels = (read_variable(os.environ, name, parse) for name in ("RUNPOD_LOG_LEVEL", "RUNPOD_DEBUG_LEVEL"))
    return next(filter(None, levels), "info").upper()


def _read_line(parser: Parser, argv: list[str], *, in_image: bool) -> tuple[LaunchLine, dict[str, Any]]:
    """Also returns the default settings that apply inside the container image."""
    line = read_serve_line(parser, argv, from_env=in_image)
    if not in_image:
        return line, {}
    is_chosen = any(name in line.args or variable(name) for name in ("engine", "attach"))
    engine = None if is_chosen else installed_engine()
    return line, {"host": "0.0.0.0", **({"engine": engine} if engine else {})}


def _config_with_model(line: LaunchLine, presets: Presets) -> LoadedConfig:
    """On a platform, the small default model would be a mistake that nobody sees."""
    loaded = line.load(presets)
    cfg = loaded.cfg
    is_named = "model" in loaded.given or cfg.model != default_of("model")
    if not (is_named or cfg.models or cfg.attach or cfg.engine_command):
        name = "MODEL_NAME" if line.args.from_env else "FD_DP_MODEL"
        unread = "; the variable MODEL is not read" * ("MODEL" in os.environ)
        raise ConfigError(f"no model is named{unread}; set {name}, or pass --model")
    return loaded


def _require(module: str, extra: str) -> None:
    if util.find_spec(module) is None:
        raise StartupError(
            f"{module} is not installed; in the project's folder, run `pip install '.[{extra}]'`"
        )


def _fork_init_if_pid_one() -> None:
    """As PID 1, forks: the child returns, and PID 1 stays behind as init. Call it before starting threads."""
    if os.getpid() != 1:
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    if child := os.fork():
        _run_init(child)
    # Leave the process group. Otherwise a signal to the group would arrive twice, directly and forwarded, and
    # the second one would cut a drain short.
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_init(child: int) -> NoReturn:
    """A minimal init: it forwards signals and reaps orphaned processes."""
    while True:
        if (number := signal.sigwait(_AWAITED)) in _FORWARDED:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)  # the kernel then kills all remaining processes
