"""The tokens that `transformers` gives, as make_expected.py recorded them."""

import json
from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
