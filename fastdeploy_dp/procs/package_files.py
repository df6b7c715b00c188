"""This package's own files: their version, and a copy of them that outlives the installation of another."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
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

    def write(self, root: Path) -> None:
        """Raises OSError."""
        about = f"Metadata-Version: 2.1\nName: {_PACKAGE}\nVersion: {self.release}\n".encode()
        for name, data in {**self.contents, f"{_PACKAGE}-{self.release}.dist-info/METADATA": about}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
