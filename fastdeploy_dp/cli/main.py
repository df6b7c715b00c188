"""Picks the subcommand, and turns its failure into one message and an exit code."""

import os
import signal
import sys
from collections.abc import Callable

from fastdeploy_dp.cli import drill, operate, serve
from fastdeploy_dp.cli.parser import PROGRAM, Parser
from fastdeploy_dp.config.keys import nearest
from fastdeploy_dp.errors import ConfigError, UserError

COMMANDS: dict[str, tuple[Callable[[Parser, list[str]], int], str]] = {
    "serve": (serve.serve, "start a deployment, or print its plan"),
    "status": (operate.status, "show the ranks of a running deployment"),
    "restart": (operate.restart, "replace one rank, or all in turn, without failing a request"),
    "scale": (operate.scale, "change the number of ranks without failing a request"),
    "role": (operate.role, "make a rank mixed, prefill or decode while it serves"),
    "drill": (drill.drill, "kill, freeze and restart ranks under load, and report what clients saw"),
}


def main(argv: list[str] | None = None) -> int:
    try:
        code = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `| head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in COMMANDS:
        run, about = COMMANDS[name]
        return run(Parser(f"{PROGRAM} {name}", about), argv[1:])
    if name in ("-h", "--help", "--version"):
        overview = Parser(PROGRAM, "serve a language model on data-parallel ranks")
        commands = overview.add_subparsers(title="commands", metavar="COMMAND")
        for command, (_, about) in COMMANDS.items():
            commands.add_parser(command, help=about, about=about)
        overview.parse_args([name])
    if meant := nearest(name, COMMANDS):
        raise ConfigError(f"unknown command {name}; did you mean {meant}?")
    raise ConfigError(f"the first argument must be a command: {', '.join(COMMANDS)}")
