"""The `runpod`, `sagemaker` and `container` commands: `serve` with a platform's defaults and interface."""

import os
import signal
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
from fastdeploy_dp.platforms.runpod import settings as runpod_settings
from fastdeploy_dp.platforms.sagemaker import settings as sagemaker_settings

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
    if runpod_settings.QUEUE_VARIABLE in os.environ:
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
    parser.switch_or_variable(
        "streaming", "stream the output of jobs that request streaming (default: on)", None
    )
    add("max_jobs", values.integer(1), "jobs to run at once (default: as many as the ranks can run at once)")
    add(
        "request_timeout", values.seconds, "seconds allowed for each job (default: only the endpoint's limit)"
    )
    add(
        "test_input",
        runpod_settings.job,
        "run this one job without a queue, and print its outputs",
        metavar="JSON",
    )
    line, image = _read_line(parser, argv, in_image=in_image)
    loaded = _config_with_model(line, runpod_settings.presets(image))
    args, environ = line.args, os.environ if line.args.from_env else {}
    if args.streaming is None:
        args.streaming = read_variable(environ, "ENABLE_STREAMING", values.switch) is not False
    options = runpod_settings.RunPodOptions(
        streaming=args.streaming,
        max_jobs=args.max_jobs,
        request_timeout=args.request_timeout or read_variable(environ, "REQUEST_TIMEOUT_S", values.seconds),
        test_job=args.test_input,
    )
    if args.dry_run:
        return plan_and_run(line, loaded)
    _require("runpod", "runpod")
    runpod_settings.prepare(options, os.environ)
    # Imported late: the SDK reads its variables as it is imported.
    from fastdeploy_dp.platforms.runpod.worker import work

    work(loaded.cfg, options)
    return 0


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
