"""Runs the subcommand, and turns an error into one message and an exit code."""

import atexit
import gc
import io
import os
import shlex
import signal
import sys
from contextlib import redirect_stdout, suppress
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
    "promote": ("operate", "take the change that a canary runs to all ranks"),
    "rollback": ("operate", "stop a canary or a rolling restart, or take back the last change of all ranks"),
    "update-weights": ("operate", "load a checkpoint of the same shape into the running ranks"),
    "pause": ("operate", "hold all generation until `resume`"),
    "resume": ("operate", "let generation go on after `pause`"),
    "scale": ("operate", "change the number of ranks without failing a request"),
    "role": ("operate", "change a rank's role to mixed, prefill or decode while the deployment serves"),
    "reload": ("operate", "apply changes to the config file, the key file and the certificate"),
    "upgrade": ("operate", "switch to the installed version of this package, without loading a model again"),
    "disable": ("operate", "drain and stop one rank, and leave it out until `enable`"),
    "enable": ("operate", "start a disabled rank again"),
    "stop": ("operate", "drain and stop a deployment, and wait until it is gone"),
    "call": ("operate", "send one request to external engines' own routes, such as /sleep"),
    "connect": ("connect", "print the settings that point a coding agent at a deployment"),
    "drill": ("drill", "kill, freeze and restart ranks under load, and report what clients saw"),
    "bench": ("bench", "measure the throughput and latency of any OpenAI-compatible endpoint"),
    "batch": ("batch", "run a resumable job over a file of requests or a folder of images"),
    "runpod": ("platforms", "run as a RunPod serverless worker"),
    "sagemaker": ("platforms", "serve SageMaker's /ping and /invocations"),
    "container": ("platforms", "the container image's entry point: runs serve, runpod or sagemaker"),
    "completion": ("main", "print a script with which a shell completes commands and flags"),
}


def main(argv: list[str] | None = None) -> int:
    atexit.register(gc.freeze)  # the collections at exit would take a quarter of a short command's time
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale cannot encode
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
    name, *rest = argv or ["help"]
    if name == "help":
        return _dispatch([*rest[:1], "--help"] if rest and rest != ["help"] else ["--help"])
    if name in COMMANDS:
        return _run(name, Parser(f"{PROGRAM} {name}", COMMANDS[name][1]), rest)
    if name in ("-h", "--help", "--version"):
        _overview()[0].parse_args([name])
    if meant := nearest(name, COMMANDS):
        raise ConfigError(f"unknown command {name}; did you mean {meant}?")
    if name.startswith("-"):  # not quoted, since it may hold a secret
        raise ConfigError(f"the command comes before the flags, as in `{PROGRAM} serve FLAGS`; see --help")
    if "/" in name or os.path.exists(name):
        raise ConfigError(f"to serve that model, run `{PROGRAM} serve {shlex.quote(name):.200}`")
    raise ConfigError(f"the first argument must be a command: {', '.join(COMMANDS)}")


def _run(name: str, parser: Parser, argv: list[str]) -> int:
    module = import_module(f"{__package__}.{COMMANDS[name][0]}")
    return int(getattr(module, name.replace("-", "_"))(parser, argv))


def _overview() -> tuple[Parser, dict[str, Parser]]:
    """The parser of the whole program, and that of each command. A command adds its flags when it runs."""
    overview = Parser(PROGRAM, "serve a language model on data-parallel ranks")
    overview.epilog = f"`{PROGRAM} help COMMAND` lists a command's flags."
    commands = overview.add_subparsers(title="commands", metavar="COMMAND")
    return overview, {
        name: commands.add_parser(name, help=about, about=about) for name, (_, about) in COMMANDS.items()
    }


def completion(parser: Parser, argv: list[str]) -> int:
    import shtab

    parser.epilog = f'For bash, add this to ~/.bashrc: eval "$({PROGRAM} completion bash)"'
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS, help="the shell that will run the script")
    shell = parser.read(argv).shell
    overview, commands = _overview()
    for name, command in commands.items():
        with suppress(SystemExit), redirect_stdout(io.StringIO()):
            _run(name, command, ["--help"])  # it adds its flags, and then exits
    print(shtab.complete(overview, shell))
    return 0
