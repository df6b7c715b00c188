"""The commands that change a running deployment."""

import argparse
import asyncio
import codecs
import re
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fastdeploy_dp.checkpoint.download import local_folder
from fastdeploy_dp.cli.parser import Parser, add_setting, given_settings, say, variable
from fastdeploy_dp.client.admin import LauncherClient, ProgressCallback, find_launcher
from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import MAX_RANKS, ROLLING, flag, parse_setting, settings_with
from fastdeploy_dp.errors import ConfigError, OperationError
from fastdeploy_dp.ipc import control
from fastdeploy_dp.procs.logs import printable_lines

EXIT_POLL_INTERVAL = 0.05
MAX_BODY_BYTES = 8 << 20
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_rank = values.integer(0)


def add_url(parser: Parser) -> None:
    parser.add_argument("--url", help="address of the deployment's API (default: the only one running)")


def chosen_launcher(args: argparse.Namespace) -> LauncherClient:
    if args.url is not None and not args.url.strip():
        # `--url $UNSET` must not fall back to whichever deployment happens to be running.
        raise ConfigError("--url is empty; give an address, or leave the flag out")
    return asyncio.run(find_launcher(args.url or variable("url")))


def restart(parser: Parser, argv: list[str]) -> int:
    parser.option("rank", _rank, "the rank to restart, along with the rest of its group", nargs="?")
    parser.switch("--rolling", "restart all ranks, one group at a time")
    parser.add_argument("--name", help="with --rolling and several models: the one to restart (default: all)")
    parser.option(
        "--canary", values.integer(1, MAX_RANKS), "with --rolling: change only N ranks", metavar="N"
    )
    _add_common(parser)
    changes = parser.add_argument_group("settings that --rolling can change")
    for name in settings_with(ROLLING):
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
        if args.name or args.canary:
            parser.error(
                f"{'--name' if args.name else '--canary'} chooses a model's ranks, so it needs --rolling"
            )
        if settings or removed:
            name = next(iter(settings), "remove_engine_args")
            parser.error(f"{flag(name)} changes every rank, so it needs --rolling")
        return _run(args, control.Restart(args.rank, args.force))
    # Send an absolute path, because the launcher has a different working directory.
    if "model" in settings and (folder := local_folder(settings["model"])):
        settings["model"] = str(folder)
    return _run(args, control.RollingRestart(settings, args.force, args.name, removed, args.canary or 0))


def promote(parser: Parser, argv: list[str]) -> int:
    _add_model(parser)
    args = parser.read(argv)
    return _run(args, control.Promote(args.name))


def rollback(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("--name", help="with several models: the one to roll back")
    _add_common(parser)
    args = parser.read(argv)
    return _run(args, control.RollBack(args.force, args.name))


def update_weights(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("path", metavar="PATH", help="the checkpoint's folder, at this path on every node")
    parser.add_argument(
        "--version", metavar="NAME", help="its name in answers (default: a hash of its files)"
    )
    _add_mode(parser)
    _add_model(parser)
    args = parser.read(argv)
    path = str(Path(args.path).expanduser().absolute())  # the launcher has another working directory
    return _run(args, control.UpdateWeights(path, args.version, args.mode or "wait", args.name))


def pause(parser: Parser, argv: list[str]) -> int:
    _add_mode(parser)
    _add_model(parser, " (default: all)")
    args = parser.read(argv)
    return _run(args, control.SetPause(args.mode or "wait", name=args.name))


def resume(parser: Parser, argv: list[str]) -> int:
    _add_model(parser, " (default: all)")
    args = parser.read(argv)
    return _run(args, control.SetPause(None, name=args.name))


def scale(parser: Parser, argv: list[str]) -> int:
    parser.option("ranks", values.integer(1, MAX_RANKS), "the new number of ranks", metavar="N")
    parser.add_argument("--name", "--model", help="with several models: the one to scale")
    _add_common(parser)
    args = parser.read(argv)
    return _run(args, control.Scale(args.ranks, args.force, args.name))


def role(parser: Parser, argv: list[str]) -> int:
    parser.option("rank", _rank, "the number of the rank")
    parser.option("role", values.one_of("mixed", "prefill", "decode"), "mixed, prefill or decode")
    _add_common(parser)
    args = parser.read(argv)
    return _run(args, control.SetRole(args.rank, args.role, args.force))


def reload(parser: Parser, argv: list[str]) -> int:
    parser.switch("--dry-run", "show what has changed, and apply nothing")
    _add_common(parser)
    args = parser.read(argv)
    return _run(
        args, control.Reload(args.dry_run, args.force), on_progress=lambda text: print(text, flush=True)
    )


def upgrade(parser: Parser, argv: list[str]) -> int:
    add_url(parser)
    return _run(parser.read(argv), control.Upgrade())


def disable(parser: Parser, argv: list[str]) -> int:
    parser.option("rank", _rank, "the rank to leave out, along with the rest of its group")
    _add_common(parser)
    args = parser.read(argv)
    return _run(args, control.SetEnabled(args.rank, False, args.force))


def enable(parser: Parser, argv: list[str]) -> int:
    parser.option("rank", _rank, "the rank to start, along with the rest of its group")
    add_url(parser)
    args = parser.read(argv)
    return _run(args, control.SetEnabled(args.rank, True))


def stop(parser: Parser, argv: list[str]) -> int:
    parser.switch("--now", "do not wait for open requests")
    add_url(parser)
    args = parser.read(argv)
    launcher = chosen_launcher(args)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(asyncio.run(launcher.describe()).pid)
        say(asyncio.run(launcher.run(control.Stop(args.now))))
        # Its parent may never reap it.
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(EXIT_POLL_INTERVAL)
    print("stopped")
    return 0


def call(parser: Parser, argv: list[str]) -> int:
    parser.usage = "%(prog)s RANK|--all METHOD PATH [BODY] [--name NAME] [--url URL]"
    parser.add_argument("words", nargs="+", metavar="BODY", help="JSON, or @FILE, or - for standard input")
    parser.switch("--all", "call every rank that has an external engine, at once")
    parser.add_argument("--name", help="with --all and several models: only that model's ranks")
    add_url(parser)
    args = parser.read(argv)
    words = args.words if args.all else args.words[1:]
    if len(words) not in (2, 3) or words[0].upper() not in _METHODS:
        parser.error(f"give a RANK or --all, then one of {', '.join(_METHODS)}, a PATH and any BODY")
    if not re.fullmatch(r"/[!-~]*", words[1]):
        parser.error("PATH: expected a path like /sleep?level=1, without spaces")
    body = _body(words[2]) if words[2:] else b""
    rank = None if args.all else values.checked("RANK", _rank, args.words[0])
    command = control.CallEngines(rank, words[0].upper(), words[1], body, args.name)
    answers = asyncio.run(chosen_launcher(args).call(command))
    for each, answer in answers.items():
        text = printable_lines(answer.body.decode(errors="replace").strip())
        print(f"rank {each}: {answer.status or 'no answer:'} {text}".rstrip())
    return 0 if all(200 <= answer.status < 300 for answer in answers.values()) else OperationError.exit_code


def _body(word: str) -> bytes:
    if word != "-" and not word.startswith("@"):
        return word.encode(errors="surrogateescape")
    try:
        with sys.stdin.buffer if word == "-" else Path(word[1:]).expanduser().open("rb") as file:
            body = file.read(MAX_BODY_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"BODY: cannot read {word[1:]}: {error.strerror}; check the path") from None
    if len(body) > MAX_BODY_BYTES:
        raise ConfigError(f"BODY is over {MAX_BODY_BYTES >> 20} MiB; give the engine a path instead")
    return body.removeprefix(codecs.BOM_UTF8)


def _add_common(parser: Parser) -> None:
    parser.switch("--force", "proceed even if requests will have to wait for a ready rank")
    add_url(parser)


def _add_model(parser: Parser, default: str = "") -> None:
    parser.add_argument("--name", help=f"with several models: the one that is meant{default}")
    add_url(parser)


def _add_mode(parser: Parser) -> None:
    about = "for open answers: wait lets them end (the default), abort ends them now, and keep holds them"
    parser.option("--mode", values.one_of("keep", "wait", "abort"), about)


def _run(args: argparse.Namespace, command: control.Command, on_progress: ProgressCallback = say) -> int:
    launcher = chosen_launcher(args)
    try:
        print(asyncio.run(launcher.run(command, on_progress)))
    except KeyboardInterrupt:
        say("the launcher keeps running the command; follow its progress with `status`")
        raise
    return 0
