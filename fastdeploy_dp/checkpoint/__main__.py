"""Downloads a model in a process of its own, which Ctrl-C can end at any moment.

Reads [model, revision] as JSON on standard input. Prints the folder, or the reason for failing.
"""

import json
import sys

from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.errors import UserError

try:
    print(fetch_model(*json.load(sys.stdin)))
except UserError as error:
    print(error)
    sys.exit(error.exit_code)
