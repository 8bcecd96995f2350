"""Regenerates the table of what each framework release requires. Run: `python scripts/framework_ranges.py`."""

from __future__ import annotations

import argparse
import email
import re
import tarfile
import tempfile
import zipfile
from pathlib import Path

from tables.download import fetch
from tables.timeline import write_table
from trainlint.sources.pins.libraries import normalise
from trainlint.sources.pins.requirement import pip_pin

TABLE = Path(__file__).parents[1] / "analyzer" / "trainlint" / "knowledge" / "data" / "framework_ranges.json"
OLDEST = {"axolotl": "0.6", "llmtuner": "0.1", "llamafactory": "0.8", "ms-swift": "2.0", "trl": "0.7"}
# Axolotl's setup.py derives these from the torch that is installed, so its metadata describes the build machine.
BUILD_DEPENDENT = {"axolotl": {"torch", "triton", "xformers"}}


def declared(archive: Path) -> list[str]:
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            return requires_dist(wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))))
    with tarfile.open(archive) as sdist:
        files = {
            Path(member.name).name: file.read()
            for member in sdist
            if re.search(r"^[^/]+/PKG-INFO$|egg-info/requires\.txt$", member.name)
            and (file := sdist.extractfile(member))
        }
    # An older setuptools lists the requirements only here, above the sections for extras.
    return requires_dist(files["PKG-INFO"]) or files.get("requires.txt", b"").decode().partition("\n[")[0].split("\n")


def requires_dist(metadata: bytes) -> list[str]:
    return email.message_from_bytes(metadata).get_all("Requires-Dist", [])


def requirements(framework: str, archive: Path) -> list[str]:
    """Extras are left out: people install DeepSpeed and flash-attn by themselves, in any version."""
    return sorted(
        line
        for line in declared(archive)
        if "extra ==" not in line
        and (pin := pip_pin(line))
        and pin.version.text
        and pin.version.library not in BUILD_DEPENDENT.get(framework, ())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "trainlint-releases")
    cache = parser.parse_args().cache
    table: dict[str, dict[str, object]] = {}
    for distribution, oldest in OLDEST.items():
        framework = normalise(distribution)
        for archive in fetch(distribution, oldest, cache):
            entry = {"source": archive.path.name, "requires": requirements(framework, archive.path)}
            table.setdefault(framework, {})[archive.version] = entry
    write_table(TABLE, table, depth=2)


if __name__ == "__main__":
    main()
