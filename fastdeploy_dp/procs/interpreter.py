"""The command that runs one of our modules in a new process."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path


def python_command(module: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Runs `module` from this copy of the package, whatever the working directory holds."""
    root = Path(__file__).resolve().parents[2]
    env = {**env, "PYTHONUNBUFFERED": "1"}
    if root.name not in ("site-packages", "dist-packages"):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), env.get("PYTHONPATH")]))
    return [sys.executable, *(["-P"] if sys.version_info >= (3, 11) else []), "-m", module], env
