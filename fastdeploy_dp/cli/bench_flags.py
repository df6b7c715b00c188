"""The flags of `bench`."""

import argparse
import secrets
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from fastdeploy_dp.cli.parser import Parser, add_switch, is_on
from fastdeploy_dp.client.bench.workloads import Api, Workload, WorkloadKind
from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import flag
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.host.open_files import take_open_file_limit

T = TypeVar("T")

DEFAULT_CONCURRENCY = 16
MAX_OPEN_STREAMS = 16_384
_SPARE_FILES = 64
_length = values.integer(1, 1 << 20)
# For each field of Workload: its parser, its help text, and the workload kind it is limited to, if any.
_WORKLOAD_FLAGS: dict[str, tuple[Callable[[object], Any], str, WorkloadKind | None]] = {
    "api": (values.one_of(*get_args(Api)), "the route to use: completions or chat", None),
    "requests": (values.integer(1, 1_000_000), "total number of requests", None),
    "prompt_tokens": (_length, "new words in each prompt; a word is about one token", None),
    "output_tokens": (_length, "tokens to generate for each request", None),
    "prefix_tokens": (_length, "words in the prefix that prompts share", "shared-prefix"),
    "prefixes": (_length, "number of different prefixes", "shared-prefix"),
    "turns": (values.integer(1, 1000), "requests in each conversation", "multi-turn"),
    "vocab_size": (
        values.integer(10, 1 << 24),
        "send token ids below N instead of words, so that prompt lengths are exact",
        None,
    ),
}


def read_bench_flags(parser: Parser, argv: list[str]) -> argparse.Namespace:
    """Parses the flags, and gathers those about the requests in `args.workload`. Raises ConfigError."""
    _add_flags(parser)
    args = parser.read(argv)
    args.json = is_on(args, "json")
    args.workload = _workload(args)
    args.rate = _read(args, "rate", values.positive("requests per second"))
    args.concurrency = _concurrency(args, args.rate, args.workload)
    args.timeout = _read(args, "timeout", values.seconds) or 300.0
    args.model = _read(args, "model", values.text)
    return args


def _add_flags(parser: Parser) -> None:
    parser.epilog = "The API key, if there is one, is read from FD_DP_API_KEY."
    add = parser.add_argument
    add(
        "--url",
        help="one URL, or a comma-separated list to use in turn (default: the only running deployment)",
    )
    add("--model", help="the model name to request (default: the first that the endpoint lists)")
    add("--workload", metavar="KIND", help="random, shared-prefix or multi-turn (default: random)")
    add("--concurrency", metavar="N", help=f"number of requests in flight (default: {DEFAULT_CONCURRENCY})")
    add(
        "--rate",
        metavar="N",
        help="mean requests per second, with Poisson arrivals; --concurrency is then an upper limit",
    )
    for name, (_, about, kind) in _WORKLOAD_FLAGS.items():
        default = getattr(Workload, name)
        about = (f"{kind}: " if kind else "") + about + (f" (default: {default})" if default else "")
        add(flag(name), metavar="NAME" if name == "api" else "N", help=about)
    add("--allow-eos", action="store_true", help="do not send ignore_eos, which some endpoints refuse")
    add(
        "--seed",
        metavar="N",
        help="seed for the prompts, to repeat a run (default: random, so that no prompt is already cached)",
    )
    add("--timeout", metavar="N", help="seconds without a token before a stream fails (default: 300)")
    add_switch(parser, "json", "print the report as JSON")


def _read(args: argparse.Namespace, name: str, parse: Callable[[object], T]) -> T | None:
    return None if (given := getattr(args, name)) is None else values.checked(flag(name), parse, given)


def _workload(args: argparse.Namespace) -> Workload:
    kind: Any = _read(args, "workload", values.one_of(*get_args(WorkloadKind))) or Workload.kind
    given = {}
    for name, (parse, _, only_for) in _WORKLOAD_FLAGS.items():
        if (value := _read(args, name, parse)) is not None:
            if only_for not in (None, kind):
                raise ConfigError(f"{flag(name)} needs --workload {only_for}")
            given[name] = value
    seed = _read(args, "seed", values.integer(0))
    workload = Workload(
        kind, allow_eos=args.allow_eos, seed=secrets.randbits(31) if seed is None else seed, **given
    )
    if workload.vocab_size and (workload.api == "chat" or kind == "multi-turn"):
        raise ConfigError("chat and multi-turn prompts are text; leave out --vocab-size")
    return workload


def _concurrency(args: argparse.Namespace, rate: float | None, workload: Workload) -> int:
    """Also raises the open-file limit, so that running out of sockets is not blamed on the server."""
    file_limit = take_open_file_limit()
    max_streams = max(file_limit - _SPARE_FILES, 1)
    default = min(MAX_OPEN_STREAMS if rate else DEFAULT_CONCURRENCY, max_streams)
    concurrency = _read(args, "concurrency", values.integer(1, MAX_OPEN_STREAMS)) or default
    if min(concurrency, workload.requests) > max_streams:
        raise ConfigError(
            f"--concurrency: the open-file limit allows only {max_streams} streams; "
            "lower it, or raise ulimit -Hn"
        )
    return concurrency
