"""The `batch` command: finds the unanswered requests, starts a deployment if needed, and sends them."""

import argparse
import asyncio
import os
import signal
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from fastdeploy_dp.cli.launch_line import LaunchLine
from fastdeploy_dp.cli.parser import Parser, given_settings, say, variable
from fastdeploy_dp.client.batch.inputs import ImageFolderInput, InputIndex, open_input
from fastdeploy_dp.client.batch.job import BatchCounts, BatchJob
from fastdeploy_dp.client.batch.output import OutputFile
from fastdeploy_dp.client.batch.sender import DEFAULT_TIMEOUT, BatchSender, RetryPolicy, SenderSettings
from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import CLIENT, Config, flag, has_trait
from fastdeploy_dp.config.sources import Presets
from fastdeploy_dp.config.values import read_variable
from fastdeploy_dp.errors import ConfigError, OperationError
from fastdeploy_dp.host import take_open_file_limit
from fastdeploy_dp.platforms.launcher_process import LauncherProcess, LogLine
from fastdeploy_dp.procs.logs import printable

# The exit code of a job that finished with failed rows. It has its own code because, unlike for a job that
# stopped early, running the same command again would change nothing.
SOME_FAILED = 3
_SPARE_FILES = 128
_WATCH_INTERVAL = 0.2
MAX_CONCURRENCY = 16_384
CONCURRENCY_PER_RANK = 128
LOG_INTERVAL = 10.0
_REDRAW_INTERVAL = 0.5


def batch(parser: Parser, argv: list[str]) -> int:
    args, cfg = _read_batch_flags(parser, argv)
    index = _read_input(args)
    with closing(OutputFile(args.output)) as output:
        job = BatchJob(
            index,
            output,
            fail_cut_off=args.fail_cut_off,
            override_model=args.override_model,
            mix_models=args.mix_models,
        )
        job.prepare(retry_failed=args.retry_failed)
        if job.counts.done == job.counts.total:
            print_summary(job.counts, args.output, 0, 0)
        else:
            with _servers(args, cfg) as (urls, launcher):
                settings = SenderSettings(urls, cfg.api_key, args.timeout, RetryPolicy(args.retries))
                if stopped_by := asyncio.run(_until_stopped(_send(job, args, cfg, settings), launcher)):
                    return 128 + stopped_by
    return SOME_FAILED if job.counts.failed else 0


def _read_input(args: argparse.Namespace) -> InputIndex:
    source = open_input(args.input, args.prompt)
    if isinstance(source, ImageFolderInput):
        output = args.output.resolve()
        if others := [name for name in source.other_files if (source.path / name).resolve() != output]:
            say(f"warning: skipping files that are not images: {len(others):,}, such as {min(others)}")
    return InputIndex(source)


@contextmanager
def _servers(args: argparse.Namespace, cfg: Config) -> Iterator[tuple[Sequence[str], LauncherProcess | None]]:
    """Yields the URLs to send to, and the launcher if one had to be started for this job."""
    if args.urls:
        yield args.urls, None
        return
    launcher = LauncherProcess(cfg, _show_launcher_line).start()
    try:
        if not launcher.urls:
            raise ConfigError(
                "these flags start a worker node, which has no API; give --url with the head's URL instead"
            )
        yield launcher.urls, launcher
    finally:
        launcher.stop(drain=False)


def _show_launcher_line(line: LogLine) -> None:
    """Leaves out the banner, and the API servers' logs, which have a line for each request."""
    if line.log and not line.log.startswith("api "):
        say(line.text)


async def _send(job: BatchJob, args: argparse.Namespace, cfg: Config, settings: SenderSettings) -> None:
    async with BatchSender(settings) as sender:
        await sender.wait_until_serving(cfg.startup_timeout, say)
        served = await sender.served_models(_wanted_model(args, cfg) if args.urls else None)
        concurrency = _within_file_limit(
            args.concurrency or _default_concurrency(cfg, await sender.count_ranks())
        )
        say(f"Sending to {served[0]} at {' '.join(settings.urls)}, up to {concurrency:,} at a time")
        began, done_before = time.monotonic(), job.counts.done
        progress = asyncio.create_task(show_progress(job.counts))
        try:
            await job.run(sender, _body_defaults(args, served[0]), served, concurrency)
        finally:
            progress.cancel()
            await asyncio.wait([progress])
            print_summary(job.counts, args.output, job.counts.done - done_before, time.monotonic() - began)


async def _until_stopped(work: Coroutine[None, None, None], launcher: LauncherProcess | None) -> int | None:
    """Runs `work` until it finishes or a signal arrives. Returns the signal's number, or None.

    Raises OperationError if the job's own deployment exits first.
    """
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        # Leave an ignored signal ignored. Shell scripts ignore SIGINT for their background jobs.
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, signals.append, number)
    task = asyncio.create_task(work)
    while not (await asyncio.wait([task], timeout=_WATCH_INTERVAL))[0]:
        if signals or (launcher and launcher.exit_code is not None):
            task.cancel()
            await asyncio.wait([task])
            if launcher and not signals:
                raise OperationError(f"the job's deployment ended: {launcher.failure()}")
            return signals[0]
    task.result()
    return None


def _wanted_model(args: argparse.Namespace, cfg: Config) -> str | None:
    """The model name that the user gave, or None if they left the default."""
    return cfg.served_model_name or (cfg.model if "model" in args or cfg.model != Config.model else None)


def _default_concurrency(cfg: Config, ranks: int) -> int:
    """Enough to keep a queue at every rank, but at most 3/4 of the deployment's limit.

    The remaining quarter is left for other clients.
    """
    per_rank = max(CONCURRENCY_PER_RANK, 2 * (cfg.max_num_seqs or 0))
    return max(1, min(ranks * per_rank, cfg.max_concurrency * 3 // 4))


def _within_file_limit(concurrency: int) -> int:
    """Each open request needs a socket, so stay below the limit on open files."""
    return max(1, min(concurrency, take_open_file_limit() - _SPARE_FILES))


def _read_batch_flags(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, Config]:
    """Parses the flags. `args.urls` is empty if the job has to start a deployment. Raises ConfigError."""
    parser.usage = "%(prog)s INPUT -o OUTPUT [FLAG ...] [-- ENGINE ARGUMENT ...]"
    _add_job_flags(parser)
    line = LaunchLine(parser, argv, takes_model=False)
    args = line.args
    origin, args.urls = _running_servers(args)
    if args.urls and (unused := [name for name in given_settings(args) if not has_trait(name, CLIENT)]):
        raise ConfigError(
            f"{flag(unused[0])} is for starting a deployment, but {origin} names a running one; "
            "remove one of the two"
        )
    # Default to a free port, so that the job does not fail if another server uses the usual one.
    return args, line.load(Presets(defaults={"port": 0})).cfg


def _body_defaults(args: argparse.Namespace, model: str) -> dict[str, Any]:
    given = {"model": model, "max_tokens": args.max_tokens, "temperature": args.temperature}
    return {**given, "service_tier": "flex", **args.extra_body}


def _add_job_flags(parser: Parser) -> None:
    parser.description = f"{parser.description} Of the job's own flags, only --url has a variable."
    add, switch = parser.option, parser.switch
    add("input", _path, "a JSONL file, a JSON array or a folder of images")
    add(
        "-o --output",
        _path,
        "the JSONL file to write; if it exists, the job resumes",
        required=True,
        metavar="OUTPUT",
    )
    about = "send to running servers (comma-separated URLs) instead of starting a deployment"
    add("--url", str, about, action="append", metavar="URL")
    switch("--override-model", "send every request to the served model, whatever it names")
    switch("--mix-models", "go on although another model wrote the earlier rows")
    add("--prompt", str, "the text to send with each image, if INPUT is a folder", metavar="TEXT")
    add("--max-tokens", values.integer(1), "for requests that do not set their own")
    add("--temperature", _temperature, "for requests that do not set their own")
    add(
        "--extra-body",
        _json_object,
        "default values for other fields of the body",
        default={},
        metavar="JSON",
    )
    switch("--retry-failed", "remove the output's failed rows, and send those requests again")
    switch("--fail-cut-off", "count an answer cut off at max_tokens as failed")
    about = f"number of requests in flight (default: {CONCURRENCY_PER_RANK} per rank)"
    add("--concurrency", values.integer(1, MAX_CONCURRENCY), about)
    about = "retries of a request after a temporary failure (default: %(default)s)"
    add("--retries", values.integer(0), about, default=RetryPolicy.count)
    about = "seconds allowed for each attempt (default: %(default)g)"
    add("--timeout", values.seconds, about, default=DEFAULT_TIMEOUT)


def _running_servers(args: argparse.Namespace) -> tuple[str, tuple[str, ...]]:
    """Returns the flag or variable that names running servers, and their URLs. Both may be empty."""
    if args.url:
        origin, given = "--url", ",".join(args.url)
    elif url := variable("url"):
        origin, given = "FD_DP_URL", url
    elif args.from_env and read_variable(os.environ, "SKIP_SERVER_LAUNCH", values.switch):
        origin, given = "BASE_URL", os.environ.get("BASE_URL", "")
        if not given.strip():
            raise ConfigError("SKIP_SERVER_LAUNCH is on; set BASE_URL to the running server's URL")
    else:
        return "", ()
    return origin, values.checked(origin, values.list_of(values.server_url), given)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < float("inf"):
            return float(text)
    raise ValueError("expected a number of at least 0, like 0.7")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError):
        raise ValueError("""expected a JSON object in quotes, like '{"top_p": 0.9}'""") from None


# Progress on standard error, and the summary.


async def show_progress(counts: BatchCounts) -> None:
    """Runs until cancelled. Shows a progress bar on a terminal, and otherwise prints a line at intervals."""
    began, done_before = time.monotonic(), counts.done
    console = Console(stderr=True)

    def line() -> str:
        return progress_line(counts, counts.done - done_before, time.monotonic() - began)

    while not console.is_interactive:
        say(line())
        await asyncio.sleep(LOG_INTERVAL)
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            live.update(Group(Text(line()), ProgressBar(counts.total, counts.done)), refresh=True)
            await asyncio.sleep(_REDRAW_INTERVAL)


def progress_line(counts: BatchCounts, new_rows: int, seconds: float) -> str:
    """The rate and the time left are based on `new_rows`, the rows that this run wrote in `seconds`."""
    line = f"{counts.done:,} of {counts.total:,} done, {counts.failed:,} failed"
    if not new_rows:
        return line
    left = (counts.total - counts.done) * seconds / new_rows
    return f"{line}; {_rates(counts, new_rows, seconds)}; {_duration(left)} left"


def print_summary(counts: BatchCounts, output: Path, new_rows: int, seconds: float) -> None:
    lines = [
        f"{counts.succeeded:,} of {counts.total:,} succeeded, {counts.failed:,} failed, "
        f"{counts.cut_off:,} cut off at max_tokens; see {output}"
    ]
    if counts.from_earlier_runs:
        lines.append(f"Kept from earlier runs: {counts.from_earlier_runs:,}")
    if new_rows:
        lines.append(f"Sent now: {new_rows:,} in {_duration(seconds)}; {_rates(counts, new_rows, seconds)}")
    lines += [f"- {cause}" for cause in counts.first_failures]
    if unshown := counts.failed - len(counts.first_failures):
        lines.append(f"- and {unshown:,} more")
    if counts.failed:
        lines.append("To try the failed rows again, add --retry-failed")
    if counts.done < counts.total:
        lines.append(f"Stopped with {counts.total - counts.done:,} to do; run the command again to resume")
    print(*map(printable, lines), sep="\n")


def _rates(counts: BatchCounts, new_rows: int, seconds: float) -> str:
    rate = new_rows / seconds
    requests = f"{rate:,.1f} requests/s" if rate >= 1 else f"{rate * 60:.1f} requests/min"
    return f"{requests}, {counts.new_output_tokens / seconds:,.0f} output tokens/s"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
