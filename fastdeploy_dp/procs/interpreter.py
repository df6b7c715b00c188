"""The command that runs one of our modules in a new process."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # the folder that holds this copy of the package


def python_command(
    module: str, env: Mapping[str, str], root: Path = ROOT
) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run `module` from the package in `root`, in any directory."""
    env = {**env, "PYTHONUNBUFFERED": "1"}
    if root.name not in ("site-packages", "dist-packages"):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), env.get("PYTHONPATH")]))
    return [sys.executable, *(["-P"] if sys.version_info >= (3, 11) else []), "-m", module], env


def without_own_path(env: Mapping[str, str]) -> dict[str, str]:
    """Removes what `python_command` added to PYTHONPATH, for a program from another Python environment."""
    first, _, rest = env.get("PYTHONPATH", "").partition(os.pathsep)
    others = {name: value for name, value in env.items() if name != "PYTHONPATH"}
    return dict(env) if first != str(ROOT) else others | ({"PYTHONPATH": rest} if rest else {})
