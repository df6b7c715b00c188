"""The `call` command, which reaches external engines' own routes."""

import asyncio
import codecs
import re
import sys
from pathlib import Path

from fastdeploy_dp.cli.operate import add_url, chosen_launcher
from fastdeploy_dp.cli.parser import Parser, number
from fastdeploy_dp.errors import ConfigError, OperationError
from fastdeploy_dp.ipc.control import CallEngines
from fastdeploy_dp.procs.logs import printable_lines

MAX_BODY_BYTES = 8 << 20
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


def call(parser: Parser, argv: list[str]) -> int:
    parser.usage = "%(prog)s RANK|--all METHOD PATH [BODY] [--name NAME] [--url URL]"
    parser.add_argument("words", nargs="+", metavar="BODY", help="JSON, or @FILE, or - for standard input")
    parser.add_argument(
        "--all", action="store_true", help="call every rank that has an external engine, at once"
    )
    parser.add_argument("--name", help="with --all and several models: only that model's ranks")
    add_url(parser)
    args = parser.read(argv)
    words = args.words if args.all else args.words[1:]
    if len(words) not in (2, 3) or words[0].upper() not in _METHODS:
        parser.error(f"give a RANK or --all, then one of {', '.join(_METHODS)}, a PATH and any BODY")
    if not re.fullmatch(r"/[!-~]*", words[1]):
        parser.error("PATH: expected a path like /sleep?level=1, without spaces")
    body = _body(words[2]) if words[2:] else b""
    command = CallEngines(
        None if args.all else number("RANK", args.words[0], 0), words[0].upper(), words[1], body, args.name
    )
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
