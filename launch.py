#!/usr/bin/env python3
"""`python launch.py FLAGS` is `fastdeploy-dp serve FLAGS`, run from a checkout."""

import os
import sys
from pathlib import Path

VENV = Path(__file__).resolve().parent / ".venv"

if __name__ == "__main__":
    try:
        from fastdeploy_dp.cli.main import main
    except ModuleNotFoundError as missing:
        python = VENV / "bin" / "python"
        if python.exists() and Path(sys.prefix).resolve() != VENV.resolve():
            os.execv(python, [str(python), *sys.argv])
        sys.exit(f"error: {missing.name} is not installed; run `make install` in {VENV.parent}")
    sys.exit(main(["serve", *sys.argv[1:]]))
