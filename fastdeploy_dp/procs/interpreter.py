"""Which copy of this package a new process runs, and the command that starts it."""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import fastdeploy_dp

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


_PACKAGE = "fastdeploy_dp"


@dataclass(frozen=True)
class PackageFiles:
    """This package's own files, kept in memory so that they outlive the installation of another version."""

    release: str  # such as 0.2.0, or 0.2.dev12+gabc1234 between releases
    contents: dict[str, bytes]  # by the path from the package's parent folder

    @staticmethod
    def read() -> "PackageFiles":
        contents = {}
        for folder, subfolders, names in os.walk(ROOT / _PACKAGE):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            relative = os.path.relpath(folder, ROOT)
            for name in sorted(names):
                with suppress(OSError), open(f"{folder}/{name}", "rb") as file:  # pip may be at work
                    contents[f"{relative}/{name}"] = file.read()
        return PackageFiles(fastdeploy_dp.__version__, contents)

    @property
    def version(self) -> str:
        """Such as 0.2.0+3fa9c1d2. The digest tells apart edited copies of one release."""
        digest = hashlib.sha256(b"".join(self.contents.values())).hexdigest()[:8]
        return f"{self.release}{'.' if '+' in self.release else '+'}{digest}"

    def root(self, run_folder: Path, in_use: Collection[Path]) -> Path:
        """A folder from which these files can be imported. Raises OSError.

        That is the installation, or a copy in the run folder once something else has been installed.
        """
        if self == _installed_in_tenth(int(time.monotonic() * 10)):
            return ROOT
        copy, draft = run_folder / f"code-{self.version}", run_folder / "code-draft"
        for folder in set(run_folder.glob("code-*")) - {copy, *in_use}:
            shutil.rmtree(folder)
        if not copy.exists():
            about = f"Metadata-Version: 2.1\nName: {_PACKAGE}\nVersion: {self.release}\n".encode()
            for name, data in {
                **self.contents,
                f"{_PACKAGE}-{self.release}.dist-info/METADATA": about,
            }.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(data)
            draft.rename(copy)
        return copy


@lru_cache(maxsize=1)
def _installed_in_tenth(tenth_of_a_second: int) -> PackageFiles:
    """So that the ranks of one start share a reading."""
    return PackageFiles.read()
