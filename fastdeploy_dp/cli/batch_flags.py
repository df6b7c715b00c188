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
    """Parses the flags. `args.urls` is empty if the job has to start a deployment. Raises ConfigError."""
    parser.usage = "%(prog)s INPUT -o OUTPUT [FLAG ...] [-- ENGINE ARGUMENT ...]"
    _add_job_flags(parser)
    args = read_deployment_flags(parser, argv)
    origin, args.urls = _running_servers(args)
    if args.urls and (unused := [name for name in given_settings(args) if name not in _SETTINGS_WITH_URL]):
        raise ConfigError(
            f"{flag(unused[0])} is for starting a deployment, but {origin} names a running one; "
            "remove one of the two"
        )
    # Default to a free port, so that the job does not fail if another server uses the usual one.
    return args, deployment_config(args, Presets(defaults={"port": 0})).cfg


def body_defaults(args: argparse.Namespace, model: str) -> dict[str, Any]:
    given = {"model": model, "max_tokens": args.max_tokens, "temperature": args.temperature}
    return {**given, "service_tier": "flex", **args.extra_body}


def _add_job_flags(parser: Parser) -> None:
    add = parser.add_argument_group(
        "job", "Of these flags, only --url can be set by an environment variable."
    ).add_argument
    add("input", type=_path, metavar="INPUT", help="a JSONL file, a JSON array or a folder of images")
    add(
        "-o",
        "--output",
        type=_path,
        required=True,
        help="the JSONL file to write; if it exists, the job resumes",
    )
    add(
        "--url",
        action="append",
        help="send to running servers (comma-separated URLs) instead of starting a deployment",
    )
    add(
        "--override-model",
        action="store_true",
        help="send every request to the served model, whatever it names",
    )
    add("--mix-models", action="store_true", help="go on although another model wrote the earlier rows")
    add("--prompt", metavar="TEXT", help="the text to send with each image, if INPUT is a folder")
    add(
        "--max-tokens",
        type=_as_type(values.integer(1)),
        metavar="N",
        help="for requests that do not set their own",
    )
    add(
        "--temperature",
        type=_as_type(_temperature),
        metavar="N",
        help="for requests that do not set their own",
    )
    add(
        "--extra-body",
        type=_as_type(_json_object),
        default={},
        metavar="JSON",
        help="default values for other fields of the request body",
    )
    add(
        "--retry-failed",
        action="store_true",
        help="remove the output's failed rows, and send those requests again",
    )
    add("--fail-cut-off", action="store_true", help="count an answer cut off at max_tokens as failed")
    add(
        "--concurrency",
        type=_as_type(values.integer(1, MAX_CONCURRENCY)),
        metavar="N",
        help=f"number of requests in flight (default: {CONCURRENCY_PER_RANK} per rank)",
    )
    add(
        "--retries",
        type=_as_type(values.integer(0)),
        default=RetryPolicy.count,
        metavar="N",
        help="retries of a request after a temporary failure (default: %(default)s)",
    )
    add(
        "--timeout",
        type=_as_type(values.seconds),
        default=DEFAULT_TIMEOUT,
        metavar="N",
        help="seconds allowed for each attempt (default: %(default)g)",
    )


def _running_servers(args: argparse.Namespace) -> tuple[str, tuple[str, ...]]:
    """Returns the flag or variable that names running servers, and their URLs. Both may be empty."""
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
    """Adapts a parser for argparse, which shows an error's message only for ArgumentTypeError."""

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
