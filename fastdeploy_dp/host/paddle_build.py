"""Tells whether the built-in engine's packages are installed, without the seconds that importing takes."""

import shlex
import sys
from importlib import util
from pathlib import Path

from fastdeploy_dp.errors import StartupError


def _installed(distribution: str) -> bool:
    # Every rank asks this at its start, and importing importlib.metadata takes longer than the search.
    pattern = f"{distribution.replace('-', '_')}-*.dist-info"
    return any(any(Path(folder).glob(pattern)) for folder in sys.path)


def paddle_has_gpu() -> bool:
    return _installed("paddlepaddle-gpu")


def check_paddle() -> None:
    """Raises StartupError unless exactly one build is installed, and with the CPU build also llvmlite."""
    if _installed("paddlepaddle") and paddle_has_gpu():
        raise StartupError(
            "paddlepaddle and paddlepaddle-gpu are both installed, and one has overwritten the other's "
            "files; run `pip uninstall paddlepaddle paddlepaddle-gpu`, then install the one you want"
        )
    needed = {"paddle": "paddlepaddle"} | ({} if paddle_has_gpu() else {"llvmlite": "llvmlite"})
    if missing := [package for module, package in needed.items() if util.find_spec(module) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise StartupError(
            f"the built-in engine is not installed; add it with `{command}`, "
            "or name an external engine, as in --engine vllm"
        )
