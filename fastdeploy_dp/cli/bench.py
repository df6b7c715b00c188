"""The `bench` command: puts load on an OpenAI-compatible endpoint, and reports throughput and latency."""

import argparse
import asyncio
import json
import signal
import sys
from dataclasses import asdict

from rich.progress import Progress

from fastdeploy_dp.cli.bench_flags import read_bench_flags
from fastdeploy_dp.cli.bench_view import print_report, progress_display
from fastdeploy_dp.cli.operate import chosen_launcher
from fastdeploy_dp.cli.parser import Parser, variable
from fastdeploy_dp.client.admin.control import urls_of
from fastdeploy_dp.client.bench.report import summarize
from fastdeploy_dp.client.bench.runner import run_workload
from fastdeploy_dp.client.stream_client import StreamClient, first_model
from fastdeploy_dp.client.stream_record import StreamRecord
from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import parse_setting
from fastdeploy_dp.errors import ConfigError, OperationError


def bench(parser: Parser, argv: list[str]) -> int:
    args = read_bench_flags(parser, argv)
    workload, rate, concurrency = args.workload, args.rate, args.concurrency
    key = variable("api_key")
    key = key and parse_setting("api_key", key, "FD_DP_API_KEY")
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

    try:
        with progress_display() as progress:
            asyncio.run(run(model, progress))
    except KeyboardInterrupt:
        if not ended:
            raise
        print(f"interrupted: the report covers the {len(ended)} requests that had ended", file=sys.stderr)
        interrupted = True
    else:
        interrupted = False
    report = summarize(ended)
    if args.json:
        load = {"urls": urls, "model": model, "concurrency": concurrency, "rate": rate}
        print(json.dumps({**load, "workload": asdict(workload), **asdict(report)}, indent=2))
    else:
        print_report(report, workload)
    if interrupted:
        return 128 + signal.SIGINT
    return OperationError.exit_code if report.failed else 0


def _endpoint(args: argparse.Namespace) -> tuple[list[str], str | None]:
    """The URLs, and for a local deployment with TLS, its certificate's fingerprint."""
    given = variable("url") if args.url is None else args.url
    if not given:
        description = asyncio.run(chosen_launcher(args).describe())
        return urls_of(description), description.fingerprint
    try:
        return [values.server_url(url) for url in given.split(",")], None
    except ValueError:
        raise ConfigError(
            "--url: expected an address like http://127.0.0.1:8000, with no login; keys go in FD_DP_API_KEY"
        ) from None
