"""The flags of `batch`."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fastdeploy_dp.cli.deployment_flags import deployment_config, read_deployment_flags
from fastdeploy_dp.cli.parser import Parser, given_settings, is_on, variable
from fastdeploy_dp.client.batch.retries import RetryPolicy
from fastdeploy_dp.client.batch.sender import DEFAULT_TIMEOUT
from fastdeploy_dp.config import values
from fastdeploy_dp.config.container_variables import read_variable
from fastdeploy_dp.config.settings import Config, flag
from fastdeploy_dp.config.sources import Presets
from fastdeploy_dp.errors import ConfigError

MAX_CONCURRENCY = 16_384
CONCURRENCY_PER_RANK = 128
_SETTINGS_WITH_URL = ("model", "served_model_name", "api_key", "startup_timeout")

T = TypeVar("T")


def read_batch_flags(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, Config]:
    """The job's flags, parsed, with `urls` empty if a deployment is to be started. Raises ConfigError."""
    parser.usage = "%(prog)s INPUT -o OUTPUT [FLAG ...] [-- ENGINE ARGUMENT ...]"
    _add_job_flags(parser)
    args = read_deployment_flags(parser, argv)
    origin, args.urls = _running_servers(args)
    if args.urls and (unused := [name for name in given_settings(args) if name not in _SETTINGS_WITH_URL]):
        raise ConfigError(
            f"{flag(unused[0])} is for starting a deployment, but {origin} names one; drop either"
        )
    # A free port, since a job should not fail because something else serves on this machine.
    return args, deployment_config(args, Presets(defaults={"port": 0}))


def body_defaults(args: argparse.Namespace, model: str) -> dict[str, Any]:
    given = {"model": model, "max_tokens": args.max_tokens, "temperature": args.temperature}
    return {**given, "service_tier": "flex", **args.extra_body}


def _add_job_flags(parser: Parser) -> None:
    add = parser.add_argument_group("job", "Of these flags, only --url is also a variable.").add_argument
    add("input", type=_path, metavar="INPUT", help="a JSONL file, or a folder of images")
    add("-o", "--output", type=_path, required=True, help="JSONL file; if it exists, the job resumes")
    add("--url", action="append", help="use running servers (a comma list), and start none")
    add("--prompt", metavar="TEXT", help="what to ask about each image of a folder")
    add("--max-tokens", type=_as_type(values.integer(1)), metavar="N", help="for lines that give none")
    add("--temperature", type=_as_type(_temperature), metavar="N", help="for lines that give none")
    add("--extra-body", type=_as_type(_json_object), default={}, metavar="JSON", help="more such fields")
    add("--retry-failed", action="store_true", help="replace the output's failed rows by new tries")
    add("--fail-cut-off", action="store_true", help="count an answer cut off at max_tokens as failed")
    add(
        "--concurrency",
        type=_as_type(values.integer(1, MAX_CONCURRENCY)),
        metavar="N",
        help=f"requests open at once (default: {CONCURRENCY_PER_RANK} per rank)",
    )
    add(
        "--retries",
        type=_as_type(values.integer(0)),
        default=RetryPolicy.count,
        metavar="N",
        help="more tries after a failure that may pass (default: %(default)s)",
    )
    add(
        "--timeout",
        type=_as_type(values.seconds),
        default=DEFAULT_TIMEOUT,
        metavar="N",
        help="seconds for one try (default: %(default)g)",
    )


def _running_servers(args: argparse.Namespace) -> tuple[str, tuple[str, ...]]:
    """Where they were named, and their URLs."""
    if args.url:
        origin, given = "--url", ",".join(args.url)
    elif url := variable("url"):
        origin, given = "FD_DP_URL", url
    elif is_on(args, "from_env") and read_variable(os.environ, "SKIP_SERVER_LAUNCH", values.switch):
        origin, given = "BASE_URL", os.environ.get("BASE_URL", "")
        if not given.strip():
            raise ConfigError("SKIP_SERVER_LAUNCH is on; set BASE_URL to the running server's URL")
    else:
        return "", ()
    return origin, values.checked(origin, values.list_of(values.server_url), given)


def _as_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse shows the message of this kind of error alone."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _temperature(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise ValueError("expected a number of at least 0, like 0.7")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError):
        raise ValueError("""expected a JSON object in quotes, like '{"top_p": 0.9}'""") from None
