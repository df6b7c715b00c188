"""The version and the dependencies. All other metadata is in pyproject.toml.

`FD_DP_SUPERVISOR_ONLY=1 pip install .` leaves out the dependencies of the built-in engine, which an extra
could not do.
"""

import hashlib
import os
from pathlib import Path

from setuptools import setup
from setuptools_scm import get_version

SUPERVISOR = [
    "aiohttp>=3.9",
    "fastapi>=0.110",
    "httptools>=0.6",
    "huggingface_hub>=0.30",
    "jinja2>=3.1.6",
    "jsonschema>=4.18",
    "llguidance>=1.3",
    "msgspec>=0.18.6",
    "numpy>=2.1",
    "prometheus_client>=0.18",
    "psutil>=6",
    "pydantic>=2",
    "pyyaml>=6",
    "pyzmq>=25",
    "rich>=13",
    "shtab>=1.7",
    "tokenizers>=0.21",
    "uvicorn>=0.30,<0.59",  # gateway/http/connection.py subclasses its protocol, which is not public
    "uvloop>=0.19",
    "xxhash>=3",
]
BUILTIN_ENGINE = ["llvmlite>=0.45", "paddlepaddle>=3.3"]

UNTAGGED = "0.1.0"  # stands for the last tag if there is none


def version() -> str:
    """Each build has its own, since pip skips a wheel whose version is installed already.

    A tag v0.2.0 gives 0.2.0, and the fifth commit after it 0.2.0.post5+g1a2b3c4. With uncommitted changes, or
    without git's history, a digest of the package's files is added.
    """
    files = sorted(path for path in Path("fastdeploy_dp").rglob("*") if path.suffix in (".py", ".html"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:8]
    found = get_version(
        version_scheme="post-release",
        local_scheme=lambda git: "" if git.exact else f"+{git.node[:8]}" + f".{digest}" * git.dirty,
        fallback_version=UNTAGGED,
    )
    return f"{found}+{digest}" if found == UNTAGGED else found


given = os.environ.get("FD_DP_SUPERVISOR_ONLY", "").strip().lower()
is_supervisor_only = given in ("1", "true", "yes", "on")
if not is_supervisor_only and given not in ("", "0", "false", "no", "off"):
    raise SystemExit(f"FD_DP_SUPERVISOR_ONLY: expected true or false, got {given!r}")

setup(version=version(), install_requires=SUPERVISOR if is_supervisor_only else SUPERVISOR + BUILTIN_ENGINE)
