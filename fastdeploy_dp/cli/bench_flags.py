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
# By field of a Workload: its parser, its help, and the one kind that it applies to.
_WORKLOAD_FLAGS: dict[str, tuple[Callable[[object], Any], str, WorkloadKind | None]] = {
    "api": (values.one_of(*get_args(Api)), "completions or chat", None),
    "requests": (values.integer(1, 1_000_000), "requests in all", None),
    "prompt_tokens": (_length, "new words in each prompt, about a token each", None),
    "output_tokens": (_length, "tokens in each answer", None),
    "prefix_tokens": (_length, "shared words before each prompt", "shared-prefix"),
    "prefixes": (_length, "different prefixes", "shared-prefix"),
    "turns": (values.integer(1, 1000), "requests in each conversation", "multi-turn"),
    "vocab_size": (values.integer(10, 1 << 24), "send ids below N, not words, for exact lengths", None),
}


def read_bench_flags(parser: Parser, argv: list[str]) -> argparse.Namespace:
    """Parsed, with those that describe the requests gathered in `workload`. Raises ConfigError."""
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
    add("--url", help="the endpoint, or several to take in turn (default: the only deployment running)")
    add("--model", help="name to ask for (default: the first that the endpoint lists)")
    add("--workload", metavar="KIND", help="random, shared-prefix or multi-turn (default: random)")
    add("--concurrency", metavar="N", help=f"streams kept open (default: {DEFAULT_CONCURRENCY})")
    add("--rate", metavar="N", help="requests per second, at random times; --concurrency is then a limit")
    for name, (_, about, kind) in _WORKLOAD_FLAGS.items():
        default = getattr(Workload, name)
        about = (f"{kind}: " if kind else "") + about + (f" (default: {default})" if default else "")
        add(flag(name), metavar="NAME" if name == "api" else "N", help=about)
    add("--allow-eos", action="store_true", help="do not send ignore_eos, which some endpoints refuse")
    add("--seed", metavar="N", help="repeat the prompts of a run (default: new ones, which no cache holds)")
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
    """Also makes room for that many sockets: our own limit must not pass for the server's failure."""
    most_files = take_open_file_limit()
    room = max(most_files - _SPARE_FILES, 1)
    usual = min(MAX_OPEN_STREAMS if rate else DEFAULT_CONCURRENCY, room)
    concurrency = _read(args, "concurrency", values.integer(1, MAX_OPEN_STREAMS)) or usual
    if min(concurrency, workload.requests) > room:
        raise ConfigError(f"--concurrency: there are files for {room} streams; lower it, or raise ulimit -Hn")
    return concurrency
