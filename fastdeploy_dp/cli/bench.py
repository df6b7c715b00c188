"""`bench`: loads an OpenAI endpoint, and shows what its clients would see."""

import argparse
import asyncio
import json
import resource
import secrets
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, astuple
from typing import Any, TypeVar, get_args

from rich.console import Console
from rich.progress import Progress

from fastdeploy_dp.cli.operate import chosen_launcher
from fastdeploy_dp.cli.parser import Parser, add_switch, is_on, variable
from fastdeploy_dp.cli.tables import print_table
from fastdeploy_dp.client.bench import run_workload
from fastdeploy_dp.client.bench_report import Report, summarize
from fastdeploy_dp.client.control import urls_of
from fastdeploy_dp.client.reception import Reception
from fastdeploy_dp.client.streams import StreamClient, first_model
from fastdeploy_dp.client.workloads import Api, Kind, Workload
from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import flag, parse_setting
from fastdeploy_dp.errors import ConfigError, OperationError

T = TypeVar("T")

DEFAULT_CONCURRENCY = 16
MAX_OPEN_STREAMS = 16_384
_SPARE_FILES = 64
_length = values.integer(1, 1 << 20)
# By field of a Workload: its parser, its help, and the one kind that it applies to.
_WORKLOAD_FLAGS: dict[str, tuple[Callable[[object], Any], str, Kind | None]] = {
    "api": (values.one_of(*get_args(Api)), "completions or chat", None),
    "requests": (values.integer(1, 1_000_000), "requests in all", None),
    "prompt_tokens": (_length, "new words in each prompt, about a token each", None),
    "output_tokens": (_length, "tokens in each answer", None),
    "prefix_tokens": (_length, "shared words before each prompt", "shared-prefix"),
    "prefixes": (_length, "different prefixes", "shared-prefix"),
    "turns": (values.integer(1, 1000), "requests in each conversation", "multi-turn"),
    "vocab_size": (values.integer(10, 1 << 24), "send ids below N, not words, for exact lengths", None),
}


def bench(parser: Parser, argv: list[str]) -> int:
    _add_flags(parser)
    args = parser.read(argv)
    as_json = is_on(args, "json")
    workload = _workload(args)
    rate = _read(args, "rate", _rate)
    concurrency = _concurrency(args, rate, workload)
    patience = _read(args, "timeout", values.seconds) or 300.0
    model = _read(args, "model", values.text)
    key = variable("api_key")
    key = key and parse_setting("api_key", key, "FD_DP_API_KEY")
    urls = _urls(args)
    model = model or asyncio.run(first_model(urls[0], key))

    ended: list[Reception] = []

    async def run(model: str, progress: Progress) -> None:
        bar = progress.add_task("requests", total=workload.requests)

        def note(reception: Reception) -> None:
            ended.append(reception)
            progress.advance(bar)

        async with StreamClient(urls, model, api_key=key, patience=patience) as client:
            await run_workload(client, workload, concurrency=concurrency, rate=rate, on_end=note)

    try:
        with _progress_display() as progress:
            asyncio.run(run(model, progress))
    except KeyboardInterrupt:
        if not ended:
            raise
        print(f"interrupted: the figures are of the {len(ended)} requests that had ended", file=sys.stderr)
        interrupted = True
    else:
        interrupted = False
    report = summarize(ended)
    if as_json:
        load = {"urls": urls, "model": model, "concurrency": concurrency, "rate": rate}
        print(json.dumps({**load, "workload": asdict(workload), **asdict(report)}, indent=2))
    else:
        _print_report(report, workload)
    if interrupted:
        return 128 + signal.SIGINT
    return OperationError.exit_code if report.failed else 0


def _progress_display() -> Progress:
    console = Console(stderr=True)
    # Redrawn seldom, since the thread that draws competes with the one that takes the times.
    return Progress(console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal)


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


def _rate(value: object) -> float:
    try:
        return values.seconds(value)
    except ValueError:
        raise ValueError("expected a number of requests per second above 0") from None


def _workload(args: argparse.Namespace) -> Workload:
    kind: Any = _read(args, "workload", values.one_of(*get_args(Kind))) or Workload.kind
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
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    room = max(most_files - _SPARE_FILES, 1)
    usual = min(MAX_OPEN_STREAMS if rate else DEFAULT_CONCURRENCY, room)
    concurrency = _read(args, "concurrency", values.integer(1, MAX_OPEN_STREAMS)) or usual
    if min(concurrency, workload.requests) > room:
        raise ConfigError(f"--concurrency: there are files for {room} streams; lower it, or raise ulimit -Hn")
    return concurrency


def _urls(args: argparse.Namespace) -> list[str]:
    given = variable("url") if args.url is None else args.url
    if not given:
        return urls_of(asyncio.run(chosen_launcher(args).describe()))
    try:
        return [values.server_url(url) for url in given.split(",")]
    except ValueError:
        raise ConfigError(
            "--url: expected an address like http://127.0.0.1:8000, with no login; keys go in FD_DP_API_KEY"
        ) from None


def _print_report(report: Report, workload: Workload) -> None:
    whole = report.requests - report.failed
    totals = [
        ("whole answers", whole, report.requests_per_second),
        ("prompt tokens", report.prompt_tokens, report.prompt_tokens_per_second),
        (
            "of them cached",
            report.cached_tokens,
            report.cached_tokens and report.cached_tokens / report.seconds,
        ),
        ("output tokens", report.output_tokens, report.output_tokens_per_second),
    ]
    print_table(
        [f"in {report.seconds:.2f} s", "total", "per second"],
        ([name, f"{total:,}", f"{rate:,.2f}"] for name, total, rate in totals if total is not None),
    )
    latencies = {
        "time to first token": report.time_to_first_token_ms,
        "inter-token latency": report.inter_token_latency_ms,
        "time per output token": report.time_per_output_token_ms,
        "request latency": report.request_latency_ms,
    }
    if rows := [[name, *(f"{ms:,.1f}" for ms in astuple(s))] for name, s in latencies.items() if s]:
        print()
        print_table(["ms", "mean", "p50", "p90", "p99", "max"], rows)
    print()
    if not workload.allow_eos and report.output_tokens < whole * workload.output_tokens:
        print(f"answers had fewer than the {workload.output_tokens} tokens that were asked for")
    for cause, count in report.failures.items():
        hint = "; set FD_DP_API_KEY" if cause.startswith("HTTP 401") else ""
        # The server wrote it, and must not get to steer the terminal.
        print(f"- {count} x {''.join(c if c.isprintable() else ' ' for c in cause[:300])}{hint}")
    print(f"{'FAILED: ' if report.failed else ''}{report.failed} of {report.requests} requests failed")
