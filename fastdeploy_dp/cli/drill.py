"""The `drill` command: asks for confirmation, runs the drill, and prints its report."""

import asyncio
import json
import sys
from dataclasses import asdict

from fastdeploy_dp.cli.operate import add_url, chosen_launcher
from fastdeploy_dp.cli.parser import Parser, client_key, say
from fastdeploy_dp.cli.tables import print_table
from fastdeploy_dp.client.admin import urls_for_requests
from fastdeploy_dp.client.drill import DrillReport, has_no_backup, run_drill
from fastdeploy_dp.client.drill_streams import ClientImpact
from fastdeploy_dp.config import values
from fastdeploy_dp.errors import ConfigError, OperationError


def drill(parser: Parser, argv: list[str]) -> int:
    _add_flags(parser)
    args = parser.read(argv)
    key = client_key()
    launcher = chosen_launcher(args)
    description = asyncio.run(launcher.describe())
    urls = " ".join(urls_for_requests(description))
    say(f"This kills, freezes and restarts ranks of the deployment at {urls}.")
    if has_no_backup(description):
        say(
            "Only one rank or group is ready, or an expert has only one copy. So requests will wait during "
            "each fault, and the rolling restart is forced."
        )
    elif not args.no_overlap:
        say("One step kills all ranks, so all requests will wait for a restart. --no-overlap leaves it out.")
    streams = args.streams or max(8, 4 * len(description.membership.members))
    if not args.yes:
        _confirm()
    report = asyncio.run(
        run_drill(
            launcher,
            say,
            streams=streams,
            max_tokens=args.max_tokens,
            api_key=key,
            overlap=not args.no_overlap,
        )
    )
    passed = report.passed(allow_changed_texts=args.allow_changed_texts)
    if args.json:
        print(json.dumps({"passed": passed, **asdict(report)}, indent=2))
    else:
        _print_report(report, passed)
    return 0 if passed else OperationError.exit_code


def _add_flags(parser: Parser) -> None:
    parser.epilog = "The API key, if there is one, is read from FD_DP_API_KEY."
    add_url(parser)
    parser.switch("--yes", "do not ask for confirmation")
    about = "number of requests in flight (default: 4 per rank, and at least 8)"
    parser.option("--streams", values.integer(1, 4096), about)
    about = "tokens in the longest text; a chat may have 8 times as many (default: 64)"
    parser.option("--max-tokens", values.integer(2), about, default=64)
    parser.switch(
        "--allow-changed-texts",
        "pass even if texts differ from those without faults, as they may on a GPU, where rounding depends "
        "on the batch",
    )
    parser.switch("--no-overlap", "inject only one fault at a time, so that some rank always serves")
    parser.switch_or_variable("json", "print the report as JSON")


def _confirm() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("cannot ask for confirmation without a terminal; pass --yes to run the drill")
    print("Continue? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise OperationError("the drill was cancelled; no rank was touched")


def _print_report(report: DrillReport, passed: bool) -> None:
    headings = ("fault", "requests", "failed", "tokens lost", "tokens repeated", "changed texts")
    rows = []
    for each in report.rounds:
        recovery = "never" if each.problem else f"{each.seconds_to_full_strength:.2f} s"
        rows.append([each.fault, *_cells(each.seen), "" if each.fault == "none" else recovery])
    rows.append(["total", *_cells(report.total), ""])
    print_table([*headings, "longest pause", "recovered after"], rows)
    print()
    if report.kinds:
        rows = [[k.kind, *_cells(k.seen), k.interrupted, " or ".join(k.failover)] for k in report.kinds]
        print_table(["kind", *headings[1:], "longest pause", "interrupted", "failover"], rows)
        print()
    for kind, reason in report.skipped_kinds.items():
        print(f"- {kind} streams were left out, because even without a fault: {reason}")
    for cause in (*report.total.failures, *(each.problem for each in report.rounds if each.problem)):
        print(f"- {cause}")
    if passed:
        print("passed: no request failed, and no token was lost or repeated")
        if report.skipped_kinds:
            print(f"not tested: {' and '.join(report.skipped_kinds)} streams")
    elif report.passed(allow_changed_texts=True):
        print("FAILED: texts changed. On a GPU, rounding can cause this; if so, pass --allow-changed-texts")
    else:
        print("FAILED")


def _cells(impact: ClientImpact) -> list[object]:
    losses = [impact.failed, impact.tokens_lost, impact.tokens_repeated, impact.changed_texts]
    return [impact.requests, *losses, f"{impact.longest_pause:.2f} s"]
