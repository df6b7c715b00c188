"""Reads a JSON list of `vllm` command lines. Writes what vLLM's parser makes of each, and all its flags."""

import json
import sys
from pathlib import Path

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def settings(words):
    try:
        found = vars(parser.parse_args(words))
    except SystemExit:
        return None
    return found | {"model": found.pop("model_tag") or found["model"]}


flags = [
    {"name": each.dest, "spellings": each.option_strings, "is_switch": each.nargs == 0}
    for each in serve._actions
    if each.option_strings and each.dest != "help"
]
parsed = [settings(words) for words in json.load(sys.stdin)]
Path(sys.argv[1]).write_text(json.dumps({"parsed": parsed, "flags": flags}, default=repr))
