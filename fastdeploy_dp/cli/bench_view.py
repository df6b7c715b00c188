"""The progress bar of `bench` on standard error, and its report."""

from dataclasses import astuple

from rich.console import Console
from rich.progress import Progress

from fastdeploy_dp.cli.tables import print_table
from fastdeploy_dp.client.bench.report import BenchReport
from fastdeploy_dp.client.bench.workloads import Workload


def progress_display() -> Progress:
    console = Console(stderr=True)
    # Redraw rarely, because the drawing thread competes with the one that measures the latencies.
    return Progress(console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal)


def print_report(report: BenchReport, workload: Workload) -> None:
    succeeded = report.requests - report.failed
    totals = [
        ("successful requests", succeeded, report.requests_per_second),
        ("prompt tokens", report.prompt_tokens, report.prompt_tokens_per_second),
        (
            "cached prompt tokens",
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
    if not workload.allow_eos and report.output_tokens < succeeded * workload.output_tokens:
        print(f"some answers had fewer than the {workload.output_tokens} tokens requested")
    for cause, count in report.failures.items():
        hint = "; set FD_DP_API_KEY" if cause.startswith("HTTP 401") else ""
        # The cause is text from the server, so remove its control characters.
        print(f"- {count} x {''.join(c if c.isprintable() else ' ' for c in cause[:300])}{hint}")
    print(f"{'FAILED: ' if report.failed else ''}{report.failed} of {report.requests} requests failed")
