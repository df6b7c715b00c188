"""Fetches and checks a model in a process of its own, which Ctrl-C can end at any moment.

It reads the JSON array [engine, model, revision, *the fields of HubAccess] from standard input. Its one
argument is a file descriptor, to which it writes lines of progress. The last line is [0, the model's path] or
[exit code, error message].
"""

import atexit
import gc
import json
import logging
import sys

from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.checkpoint.download import HubAccess, fetch_for_engine, fetch_model, progress
from fastdeploy_dp.checkpoint.model_spec import read_spec, weight_files
from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from fastdeploy_dp.errors import UserError
from fastdeploy_dp.known_engines import BUILTIN_ENGINE

atexit.register(gc.freeze)  # spares the garbage collections at exit, which the start waits for
launcher = open(int(sys.argv[1]), "w")  # noqa: SIM115
progress.addHandler(logging.StreamHandler(launcher))
progress.setLevel(logging.INFO)
engine, model, revision, *hub = json.load(sys.stdin)
try:
    if engine == BUILTIN_ENGINE:
        folder = fetch_model(model, revision)
        for check in (read_spec, weight_files, Tokenizer, ChatTemplate):
            check(folder)
    else:
        folder = fetch_for_engine(engine, model, revision, HubAccess(*hub))
    result = 0, str(folder)
except UserError as error:
    result = error.exit_code, str(error)
print(json.dumps(result), file=launcher, flush=True)
