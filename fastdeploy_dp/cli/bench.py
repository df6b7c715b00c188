"""The `bench` command: puts load on an OpenAI-compatible endpoint, and reports throughput and latency."""

import argparse
import asyncio
import json
import secrets
import signal
from collections.abc import Callable
from dataclasses import asdict, astuple, fields
from typing import get_args

from rich.console import Console
from rich.progress import Progress

from fastdeploy_dp.cli.operate import chosen_launcher
from fastdeploy_dp.cli.parser import Parser, client_key, say, variable
from fastdeploy_dp.cli.tables import print_table
from fastdeploy_dp.client.admin import urls_for_requests
from fastdeploy_dp.client.bench import Api, BenchReport, Workload, WorkloadKind, run_workload, summarize
from fastdeploy_dp.client.streams import StreamClient, StreamRecord, first_model
from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import flag
from fastdeploy_dp.errors import ConfigError, OperationError
from fastdeploy_dp.host import take_open_file_limit
from fastdeploy_dp.procs.logs import printable

DEFAULT_CONCURRENCY = 16
MAX_OPEN_STREAMS = 16_384
_SPARE_FILES = 64
# The fields of Workload that only one kind has.
_KIND_OF = {"prefix_tokens": "shared-prefix", "prefixes": "shared-prefix", "turns": "multi-turn"}


def bench(parser: Parser, argv: list[str]) -> int:
    _add_flags(parser)
    args = parser.read(argv)
    workload, key = _workload(args), client_key()
    rate, concurrency = args.rate, _concurrency(args, workload)
    urls, fingerprint = _endpoint(args)
    model = args.model or asyncio.run(first_model(urls[0], key, fingerprint))

    ended: list[StreamRecord] = []

    async def run(model: str, progress: Progress) -> None:
        bar = progress.add_task("requests", total=workload.requests)

        def on_end(record: StreamRecord) -> None:
            ended.append(record)
            progress.advance(bar)

        async with StreamClient(
            urls, model, api_key=key, token_timeout=args.timeout, fingerprint=fingerprint
        ) as client:
            await run_workload(client, workload, concurrency=concurrency, rate=rate, on_end=on_end)

    interrupted = False
    try:
        with _progress_display() as progress:
            asyncio.run(run(model, progress))
    except KeyboardInterrupt:
        if not ended:
            raise
        say(f"interrupted: the report covers the {len(ended)} requests that had ended")
        interrupted = True
    report = summarize(ended)
    if args.json:
        load = {"urls": urls, "model": model, "concurrency": concurrency, "rate": rate}
        print(json.dumps({**load, "workload": asdict(workload), **asdict(report)}, indent=2))
    else:
        _print_report(report, workload)
    if interrupted:
        return 128 + signal.SIGINT
    return OperationError.exit_code if report.failed else 0


def _endpoint(args: argparse.Namespace) -> tuple[list[str], str | None]:
    """The URLs, and for a local deployment with TLS, its certificate's fingerprint."""
    given = variable("url") if args.url is None else args.url
    if not given:
        description = asyncio.run(chosen_launcher(args).describe())
        return urls_for_requests(description), description.fingerprint
    try:
        return [values.server_url(url) for url in given.split(",")], None
    except ValueError:
        raise ConfigError(
            "--url: expected an address like http://127.0.0.1:8000, with no login; keys go in FD_DP_API_KEY"
        ) from None


def _add_flags(parser: Parser) -> None:
    def add_field(name: str, parse: Callable[[object], object], about: str, metavar: str = "N") -> None:
        kind, default = _KIND_OF.get(name), getattr(Workload, name)
        about = (f"{kind}: " if kind else "") + about + (f" (default: {default})" if default else "")
        parser.option(flag(name), parse, about, metavar=metavar)

    parser.epilog = "The API key, if there is one, is read from FD_DP_API_KEY."
    add, length = parser.option, values.integer(1, 1 << 20)
    about = "one URL, or a comma-separated list to use in turn (default: the only running deployment)"
    add("--url", str, about, metavar="URL")
    about = "the model name to request (default: the first that the endpoint lists)"
    add("--model", values.text, about, metavar="NAME")
    about = "random, shared-prefix or multi-turn (default: %(default)s)"
    add("--workload", values.one_of(*get_args(WorkloadKind)), about, metavar="KIND", default=Workload.kind)
    about = f"number of requests in flight (default: {DEFAULT_CONCURRENCY})"
    add("--concurrency", values.integer(1, MAX_OPEN_STREAMS), about)
    about = "mean requests per second, with Poisson arrivals; --concurrency is then an upper limit"
    add("--rate", values.positive("requests per second"), about)
    add_field("api", values.one_of(*get_args(Api)), "the route to use: completions or chat", "NAME")
    add_field("requests", values.integer(1, 1_000_000), "total number of requests")
    add_field("prompt_tokens", length, "new words in each prompt; a word is about one token")
    add_field("output_tokens", length, "tokens to generate for each request")
    add_field("prefix_tokens", length, "words in the prefix that prompts share")
    add_field("prefixes", length, "number of different prefixes")
    add_field("turns", values.integer(1, 1000), "requests in each conversation")
    about = "send token ids below N instead of words, so that prompt lengths are exact"
    add_field("vocab_size", values.integer(10, 1 << 24), about)
    parser.switch("--allow-eos", "do not send ignore_eos, which some endpoints refuse")
    about = "seed for the prompts, to repeat a run (default: random, so that no prompt is already cached)"
    add("--seed", values.integer(0), about, default=secrets.randbits(31))
    about = "seconds without a token before a stream fails (default: %(default)g)"
    add("--timeout", values.seconds, about, default=300.0)
    parser.switch_or_variable("json", "print the report as JSON")


def _workload(args: argparse.Namespace) -> Workload:
    """Raises ConfigError."""
    names = {each.name for each in fields(Workload)}
    given = {name: value for name, value in vars(args).items() if name in names and value is not None}
    for name, kind in _KIND_OF.items():
        if name in given and args.workload != kind:
            raise ConfigError(f"{flag(name)} needs --workload {kind}")
    workload = Workload(args.workload, **given)
    if workload.vocab_size and (workload.api == "chat" or workload.kind == "multi-turn"):
        raise ConfigError("chat and multi-turn prompts are text; leave out --vocab-size")
    return workload


def _concurrency(args: argparse.Namespace, workload: Workload) -> int:
    """Also raises the open-file limit, so that running out of sockets is not blamed on the server."""
    file_limit = take_open_file_limit()
    max_streams = max(file_limit - _SPARE_FILES, 1)
    default = min(MAX_OPEN_STREAMS if args.rate else DEFAULT_CONCURRENCY, max_streams)
    concurrency = args.concurrency or default
    if min(concurrency, workload.requests) > max_streams:
        raise ConfigError(
            f"--concurrency: the open-file limit allows only {max_streams} streams; "
            "lower it, or raise ulimit -Hn"
        )
    return concurrency


def _progress_display() -> Progress:
    console = Console(stderr=True)
    # Redraw rarely, because the drawing thread competes with the one that measures the latencies.
    return Progress(console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal)


def _print_report(report: BenchReport, workload: Workload) -> None:
    succeeded, cached = report.requests - report.failed, report.cached_tokens
    totals = [
        ("successful requests", succeeded, report.requests_per_second),
        ("prompt tokens", report.prompt_tokens, report.prompt_tokens_per_second),
        ("cached prompt tokens", cached, cached and cached / report.seconds),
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
    if not workload.allow_eos and report.output_tokens < succeeded * workload.output_tokens:
        print(f"some answers had fewer than the {workload.output_tokens} tokens requested")
    for cause, count in report.failures.items():
        hint = "; set FD_DP_API_KEY" if cause.startswith("HTTP 401") else ""
        print(f"- {count} x {printable(cause[:300])}{hint}")
    print(f"{'FAILED: ' if report.failed else ''}{report.failed} of {report.requests} requests failed")
