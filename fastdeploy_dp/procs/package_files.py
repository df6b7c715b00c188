"""This package's own files: their version, and a copy of them that outlives the installation of another."""

import hashlib
import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import fastdeploy_dp
from fastdeploy_dp.procs.interpreter import ROOT

_PACKAGE = "fastdeploy_dp"


@dataclass(frozen=True)
class PackageFiles:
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
