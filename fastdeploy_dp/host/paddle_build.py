"""Tells whether the built-in engine's packages are installed, without the seconds that importing takes."""

import re
import shlex
import sys
from importlib import util
from pathlib import Path

from fastdeploy_dp.errors import StartupError

OLDEST_PADDLE = (3, 3)  # as in setup.py


def _installed(distribution: str) -> str | None:
    """Its version."""
    # Every rank asks this at its start, and importing importlib.metadata takes longer than the search.
    pattern = f"{distribution.replace('-', '_')}-*.dist-info"
    return next((info.stem.partition("-")[2] for path in sys.path for info in Path(path).glob(pattern)), None)


def paddle_has_gpu() -> bool:
    return _installed("paddlepaddle-gpu") is not None


def check_paddle() -> None:
    """Raises StartupError unless exactly one recent build is installed, and with the CPU's also llvmlite."""
    if _installed("paddlepaddle") and paddle_has_gpu():
        raise StartupError(
            "paddlepaddle and paddlepaddle-gpu are both installed, and one has overwritten the other's "
            "files; run `pip uninstall paddlepaddle paddlepaddle-gpu`, then install the one you want"
        )
    build = "paddlepaddle-gpu" if paddle_has_gpu() else "paddlepaddle"
    numbers = tuple(map(int, re.findall(r"\d+", version := _installed(build) or "")[:2]))
    if (0, 0) < numbers < OLDEST_PADDLE:  # a build from source calls itself 0.0.0
        raise StartupError(
            f"the built-in engine needs {build} {'.'.join(map(str, OLDEST_PADDLE))} or later, not {version}; "
            "upgrade it by Paddle's installation guide, since PyPI lacks the recent GPU builds"
        )
    needed = {"paddle": "paddlepaddle"} | ({} if paddle_has_gpu() else {"llvmlite": "llvmlite"})
    if missing := [package for module, package in needed.items() if util.find_spec(module) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise StartupError(
            f"the built-in engine is not installed; add it with `{command}`, "
            "or name an external engine, as in --engine vllm"
        )
