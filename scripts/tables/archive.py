"""The Python files of one release, read straight from its wheel or sdist."""

from __future__ import annotations

import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Archive:
    version: str
    path: Path

    def sources(self, wanted: Callable[[str], object]) -> dict[str, str]:
        """The text of the wanted Python files, by import path such as `trl/trainer/sft_config.py`."""
        if self.path.suffix == ".whl":
            with zipfile.ZipFile(self.path) as wheel:
                names = [name for name in wheel.namelist() if name.endswith(".py") and wanted(name)]
                return {name: wheel.read(name).decode() for name in names}
        sources = {}
        with tarfile.open(self.path) as sdist:
            for member in sdist:
                name = member.name.partition("/")[2].removeprefix("src/")
                if member.isfile() and name.endswith(".py") and wanted(name) and (file := sdist.extractfile(member)):
                    sources[name] = file.read().decode()
        return sources

    def opened(self) -> zipfile.ZipFile:
        """As a wheel, whose index has each file's checksum."""
        if self.path.suffix == ".whl":
            return zipfile.ZipFile(self.path)
        repacked = self.path.with_suffix(".zip")
        if not repacked.exists():
            with zipfile.ZipFile(partial := self.path.with_suffix(".partial"), "w") as wheel:
                for name, source in self.sources(lambda name: "csrc/" not in name).items():
                    wheel.writestr(name, source)
            partial.rename(repacked)
        return zipfile.ZipFile(repacked)
