"""Tells which PaddlePaddle is installed, without the seconds that importing it takes."""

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
    """Raises StartupError unless exactly one build is installed."""
    if _installed("paddlepaddle") and paddle_has_gpu():
        raise StartupError(
            "paddlepaddle and paddlepaddle-gpu are both installed, and one has overwritten the other's "
            "files; run `pip uninstall paddlepaddle paddlepaddle-gpu`, then install the one you want"
        )
    if util.find_spec("paddle") is None:
        raise StartupError("the built-in engine needs PaddlePaddle; run `pip install paddlepaddle`")
