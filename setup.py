"""The dependencies. All other metadata is in pyproject.toml.

`FD_DP_SUPERVISOR_ONLY=1 pip install .` leaves out those of the built-in engine.
"""

import os

from setuptools import setup

SUPERVISOR = [
    "aiohttp>=3.9",
    "fastapi>=0.110",
    "httptools>=0.6",
    "huggingface_hub>=0.30",
    "jinja2>=3.1.6",
    "llguidance>=1.3",
    "msgspec>=0.18.6",
    "numpy>=2.1",
    "prometheus_client>=0.18",
    "psutil>=6",
    "pyyaml>=6",
    "pyzmq>=25",
    "rich>=13",
    "tokenizers>=0.21",
    "uvicorn>=0.30,<0.59",  # gateway/http/connection.py subclasses its protocol, which is not public
    "uvloop>=0.19",
]
BUILTIN_ENGINE = ["llvmlite>=0.45", "paddlepaddle>=3.3"]

given = os.environ.get("FD_DP_SUPERVISOR_ONLY", "").strip().lower()
is_supervisor_only = given in ("1", "true", "yes", "on")
if not is_supervisor_only and given not in ("", "0", "false", "no", "off"):
    raise SystemExit(f"FD_DP_SUPERVISOR_ONLY: expected true or false, got {given!r}")

setup(install_requires=SUPERVISOR if is_supervisor_only else SUPERVISOR + BUILTIN_ENGINE)
