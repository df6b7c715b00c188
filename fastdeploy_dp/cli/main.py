"""Picks the subcommand, and turns its failure into one message and an exit code."""

import os
import signal
import sys
from importlib import import_module

from fastdeploy_dp.cli.parser import PROGRAM, Parser
from fastdeploy_dp.config.keys import nearest
from fastdeploy_dp.errors import ConfigError, UserError

# A command is the function of its name in this module of the package, imported only when it is run.
COMMANDS = {
    "serve": ("serve", "start a deployment, or print its plan"),
    "status": ("observe", "show the ranks of a running deployment"),
    "logs": ("observe", "show or follow a rank's log"),
    "restart": ("operate", "replace one rank, or all in turn, without failing a request"),
    "scale": ("operate", "change the number of ranks without failing a request"),
    "role": ("operate", "make a rank mixed, prefill or decode while it serves"),
    "drill": ("drill", "kill, freeze and restart ranks under load, and report what clients saw"),
    "bench": ("bench", "load any OpenAI endpoint, and report throughput and latency"),
    "batch": ("batch", "answer a file of requests or a folder of images, resuming where it stopped"),
    "runpod": ("platforms", "run as a RunPod serverless worker"),
    "sagemaker": ("platforms", "serve SageMaker's /ping and /invocations"),
    "container": ("platforms", "the image's entry point: picks serve, runpod or sagemaker"),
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
        module, about = COMMANDS[name]
        run = getattr(import_module(f"{__package__}.{module}"), name)
        return int(run(Parser(f"{PROGRAM} {name}", about), argv[1:]))
    if name in ("-h", "--help", "--version"):
        overview = Parser(PROGRAM, "serve a language model on data-parallel ranks")
        commands = overview.add_subparsers(title="commands", metavar="COMMAND")
        for command, (_, about) in COMMANDS.items():
            commands.add_parser(command, help=about, about=about)
        overview.parse_args([name])
    if meant := nearest(name, COMMANDS):
        raise ConfigError(f"unknown command {name}; did you mean {meant}?")
    raise ConfigError(f"the first argument must be a command: {', '.join(COMMANDS)}")
