"""Regenerates the table of what each release of a library requires. Run: `python scripts/framework_ranges.py`."""

from __future__ import annotations

import argparse
import email
import re
import tarfile
import tempfile
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

from tables.archive import Archive
from tables.download import fetch
from tables.timeline import write_table
from trainlint.sources.pins.libraries import normalise
from trainlint.sources.pins.requirement import pip_pin

TABLE = Path(__file__).parents[1] / "analyzer" / "trainlint" / "knowledge" / "data" / "framework_ranges.json"
OLDEST = {"axolotl": "0.6", "llmtuner": "0.1", "llamafactory": "0.8", "ms-swift": "2.0", "trl": "0.7"}
OLDEST |= {"peft": "0.3", "transformers": "4.26"}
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
    # An older setuptools lists the requirements only here, with a section for each extra.
    sections = re.findall(r"(?:\A|\n\[(.*)\])((?:\n?[^\n\[].*)*)", files.get("requires.txt", b"").decode())
    return requires_dist(files["PKG-INFO"]) or [
        f'{line}; extra == "{extra}"' if extra else line for extra, lines in sections for line in lines.split("\n")
    ]


def requires_dist(metadata: bytes) -> list[str]:
    return email.message_from_bytes(metadata).get_all("Requires-Dist", [])


def checked_on_use(archive: Archive) -> list[str]:
    """transformers declares these only as extras, or not at all, and refuses other releases at run time."""
    files = r"transformers/(dependency_versions_table|integrations/peft|utils/peft_utils)\.py"
    source = "".join(archive.sources(re.compile(files).fullmatch).values())
    peft = [f"peft>={version}" for version in re.findall(r'(?m)^MIN_PEFT_VERSION = "(.*)"', source)[:1]]
    return re.findall(r'"(?:accelerate|deepspeed|torch)": "(.*)"', source) + peft


def requirements(framework: str, archive: Archive) -> dict[str, object]:
    """An extra's lines are kept apart, since they hold only for a pin that names it."""
    by_extra: dict[str, list[str]] = {"": []}
    for line in sorted(checked_on_use(archive) if framework == "transformers" else declared(archive.path)):
        found = re.fullmatch(r"""(.*?) *; *extra == ["']([\w.-]+)["']""", line)
        line, extra = (found[1], canonicalize_name(found[2])) if found else (line, "")
        pin = None if "extra ==" in line or extra in ("dev", "test", "tests") else pip_pin(line)
        if pin and pin.version.text and pin.version.library not in BUILD_DEPENDENT.get(framework, ()):
            by_extra.setdefault(extra, []).append(line)
    return {"source": archive.path.name, "requires": by_extra.pop("")} | ({"extras": by_extra} if by_extra else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "trainlint-releases")
    cache = parser.parse_args().cache
    table: dict[str, dict[str, object]] = {}
    for distribution, oldest in OLDEST.items():
        framework = normalise(distribution)
        for archive in fetch(distribution, oldest, cache, ends_of_minors=distribution == "transformers"):
            table.setdefault(framework, {})[archive.version] = requirements(framework, archive)
    write_table(TABLE, table, depth=2)


if __name__ == "__main__":
    main()
