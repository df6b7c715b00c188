"""The commands that change a running deployment."""

import argparse
import asyncio
import shlex
import sys
import time
from contextlib import suppress

import psutil

from fastdeploy_dp.checkpoint.download import local_folder
from fastdeploy_dp.cli.parser import Parser, add_setting, given_settings, number, variable
from fastdeploy_dp.client.admin import LauncherClient, ProgressCallback, find_launcher
from fastdeploy_dp.config.settings import MAX_RANKS, ROLLING_SETTINGS, flag, parse_setting
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.ipc import control

EXIT_POLL_INTERVAL = 0.05


def add_url(parser: Parser) -> None:
    parser.add_argument(
        "--url", help="address of the deployment's API (default: the only running deployment)"
    )


def chosen_launcher(args: argparse.Namespace) -> LauncherClient:
    if args.url is not None and not args.url.strip():
        # `--url $UNSET` must not fall back to whichever deployment happens to be running.
        raise ConfigError("--url is empty; give an address, or leave the flag out")
    return asyncio.run(find_launcher(args.url or variable("url")))


def say(text: str) -> None:
    print(text, file=sys.stderr)


def restart(parser: Parser, argv: list[str]) -> int:
    parser.add_argument(
        "rank", nargs="?", metavar="RANK", help="the rank to restart, along with the rest of its group"
    )
    parser.add_argument("--rolling", action="store_true", help="restart all ranks, one group at a time")
    parser.add_argument("--name", help="with --rolling and several models: the one to restart (default: all)")
    _add_common(parser)
    changes = parser.add_argument_group("settings that --rolling can change")
    for name in ROLLING_SETTINGS:
        add_setting(changes, name, show_default=False)
    changes.add_argument(
        "--remove-engine-args",
        metavar="NAMES",
        default="",
        help="the engine's flags to drop, as in temp,top-k. --engine-args changes only those that it names",
    )
    args = parser.read(argv)
    removed = tuple(args.remove_engine_args.replace(",", " ").split())
    parsed = {name: parse_setting(name, value) for name, value in given_settings(args).items()}
    settings = {name: shlex.join(v) if isinstance(v, tuple) else str(v) for name, v in parsed.items()}
    if args.rolling == (args.rank is not None):
        parser.error("give either a RANK or --rolling")
    if not args.rolling:
        if args.name:
            parser.error("--name chooses a model's ranks, so it needs --rolling")
        if settings or removed:
            name = next(iter(settings), "remove_engine_args")
            parser.error(f"{flag(name)} changes every rank, so it needs --rolling")
        return _run(args, control.Restart(number("RANK", args.rank, 0), args.force))
    # Send an absolute path, because the launcher has a different working directory.
    if "model" in settings and (folder := local_folder(settings["model"])):
        settings["model"] = str(folder)
    return _run(args, control.RollingRestart(settings, args.force, args.name, removed))


def scale(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("ranks", metavar="N", help="the new number of ranks")
    parser.add_argument("--name", "--model", help="with several models: the one to scale")
    _add_common(parser)
    args = parser.read(argv)
    return _run(args, control.Scale(number("N", args.ranks, 1, MAX_RANKS), args.force, args.name))


def role(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("rank", metavar="RANK", help="the number of the rank")
    parser.add_argument(
        "role",
        metavar="ROLE",
        type=str.lower,
        choices=("mixed", "prefill", "decode"),
        help="mixed, prefill or decode",
    )
    _add_common(parser)
    args = parser.read(argv)
    return _run(args, control.SetRole(number("RANK", args.rank, 0), args.role, args.force))


def reload(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("--dry-run", action="store_true", help="show what has changed, and apply nothing")
    _add_common(parser)
    args = parser.read(argv)
    return _run(
        args, control.Reload(args.dry_run, args.force), on_progress=lambda text: print(text, flush=True)
    )


def upgrade(parser: Parser, argv: list[str]) -> int:
    add_url(parser)
    return _run(parser.read(argv), control.Upgrade())


def disable(parser: Parser, argv: list[str]) -> int:
    parser.add_argument(
        "rank", metavar="RANK", help="the rank to leave out, along with the rest of its group"
    )
    _add_common(parser)
    args = parser.read(argv)
    return _run(args, control.SetEnabled(number("RANK", args.rank, 0), False, args.force))


def enable(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("rank", metavar="RANK", help="the rank to start, along with the rest of its group")
    add_url(parser)
    args = parser.read(argv)
    return _run(args, control.SetEnabled(number("RANK", args.rank, 0), True))


def stop(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("--now", action="store_true", help="do not wait for open requests")
    add_url(parser)
    args = parser.read(argv)
    launcher = chosen_launcher(args)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(asyncio.run(launcher.describe()).pid)
        say(asyncio.run(launcher.run(control.Stop(args.now))))
        while (
            process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        ):  # its parent may never reap it
            time.sleep(EXIT_POLL_INTERVAL)
    print("stopped")
    return 0


def _add_common(parser: Parser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="proceed even if requests will have to wait for a ready rank"
    )
    add_url(parser)


def _run(args: argparse.Namespace, command: control.Command, on_progress: ProgressCallback = say) -> int:
    launcher = chosen_launcher(args)
    try:
        print(asyncio.run(launcher.run(command, on_progress)))
    except KeyboardInterrupt:
        say("the launcher keeps running the command; follow its progress with `status`")
        raise
    return 0
