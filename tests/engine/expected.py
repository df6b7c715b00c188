"""The tokens that `transformers` gives, as make_expected.py recorded them."""

import json
import os
from pathlib import Path

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_opt_in = pytest.mark.skipif(
    not os.environ.get("TEST_GRANITE"), reason="opt-in: set TEST_GRANITE=1, which downloads 2.7 GB"
)
MARKS = {REAL_MODEL: [pytest.mark.slow], REAL_MOE_MODEL: [pytest.mark.slow, _opt_in]}
EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
