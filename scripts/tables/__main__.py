"""Run from scripts/: `python -m tables [--cache FOLDER] [TABLE...]`."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from tables.archive import Archive
from tables.arguments import LIBRARIES, argument_table
from tables.audit import disagreements
from tables.deepspeed import schema_table
from tables.download import fetch
from tables.layers import layer_table
from tables.surfaces import PACKAGES, surface_releases, surface_table
from tables.timeline import write_table

DATA = Path(__file__).parents[2] / "analyzer" / "trainlint" / "knowledge" / "data"
TABLES = (*LIBRARIES, "deepspeed", "layers", *(f"surfaces/{name}" for name in PACKAGES))
OLDEST = {
    "accelerate": "0.16",
    "deepspeed": "0.7",
    "llamafactory": "0.8",
    "llmtuner": "0.1",
    "ms-swift": "2.0",
    "peft": "0.3",
    "transformers": "4.26",
    "trl": "0.7",
}


def releases(library: str, cache: Path) -> list[Archive]:
    # LLaMA-Factory was first published as llmtuner. transformers is large, and its patches rarely touch arguments.
    names = ("llmtuner", library) if library == "llamafactory" else (library,)
    return [archive for name in names for archive in fetch(name, OLDEST[name], cache, name == "transformers")]


def regenerate(table: str, cache: Path) -> None:
    if (name := table.removeprefix("surfaces/")) != table:
        archives = surface_releases(name, cache)
        write_table(DATA / f"{table}.json", surface_table(name, archives, cache), depth=1)
        if denied := list(disagreements(name, archives[-1])):
            raise SystemExit("\n".join([f"griffe reads {name} {archives[-1].version} otherwise:", *denied]))
    elif table == "layers":
        write_table(DATA / "layers.json", layer_table(releases("transformers", cache)), depth=1)
    elif table == "deepspeed":
        write_table(DATA / "deepspeed.json", schema_table(releases(table, cache)), depth=2)
    else:
        write_table(DATA / f"{table}.json", argument_table(LIBRARIES[table], releases(table, cache)), depth=3)


def main() -> None:
    parser = argparse.ArgumentParser(description="Regenerate trainlint's tables from the libraries' releases.")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "trainlint-releases")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    for table in options.tables or TABLES:
        regenerate(table, options.cache)
        print(f"wrote {table}", flush=True)


if __name__ == "__main__":
    main()
