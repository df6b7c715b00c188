"""Runs the subcommand, and turns an error into one message and an exit code."""

import os
import signal
import sys
from importlib import import_module

from fastdeploy_dp.cli.parser import PROGRAM, Parser
from fastdeploy_dp.config.keys import nearest
from fastdeploy_dp.errors import ConfigError, UserError

# For each command: its module in this package, and its help text. The module has a function with the
# command's name, and is imported only when that command runs.
COMMANDS = {
    "serve": ("serve", "start a deployment, or print its plan"),
    "status": ("observe", "show the ranks of a running deployment"),
    "logs": ("observe", "show or follow the log of a rank, an API server or the launcher"),
    "restart": ("operate", "restart one rank, or all ranks in turn, without failing a request"),
    "scale": ("operate", "change the number of ranks without failing a request"),
    "role": ("operate", "change a rank's role to mixed, prefill or decode while the deployment serves"),
    "reload": ("operate", "apply changes to the config file, the key file and the certificate"),
    "upgrade": ("operate", "switch to the installed version of this package, without loading a model again"),
    "disable": ("operate", "drain and stop one rank, and leave it out until `enable`"),
    "enable": ("operate", "start a disabled rank again"),
    "stop": ("operate", "drain and stop a deployment, and wait until it is gone"),
    "call": ("call", "send one request to external engines' own routes, such as /sleep"),
    "drill": ("drill", "kill, freeze and restart ranks under load, and report what clients saw"),
    "bench": ("bench", "measure the throughput and latency of any OpenAI-compatible endpoint"),
    "batch": ("batch", "run a resumable job over a file of requests or a folder of images"),
    "runpod": ("platforms", "run as a RunPod serverless worker"),
    "sagemaker": ("platforms", "serve SageMaker's /ping and /invocations"),
    "container": ("platforms", "the container image's entry point: runs serve, runpod or sagemaker"),
}


def main(argv: list[str] | None = None) -> int:
    _fill_closed_streams()
    try:
        code = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The pipe's reader has exited, as `| head` does. Redirect the output, or Python reports the error
        # again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code


def _fill_closed_streams() -> None:
    """Opens /dev/null for each standard stream that is closed, as after `>&-`.

    Otherwise the next file or socket would get that descriptor's number, and with it the log.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        stream = os.fdopen(descriptor, "w" if descriptor else "r", errors="replace", closefd=False)
        setattr(sys, ("stdin", "stdout", "stderr")[descriptor], stream)
    os.close(descriptor)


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
