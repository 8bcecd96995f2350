"""Regenerates the launchers' tables from their own parsers: `python scripts/launcher_flags.py [--cache FOLDER]`."""

from __future__ import annotations

import argparse
import ast
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tables.archive import Archive
from tables.download import fetch
from tables.surfaces import surface_releases
from tables.timeline import timeline, timelines, write_table

DATA = Path(__file__).parents[1] / "analyzer" / "trainlint" / "knowledge" / "data"
OLDEST = {"accelerate": "0.16", "deepspeed": "0.7", "torch": "1.10"}
# For each library's launchers, the files that declare their flags.
PARSERS = {
    "accelerate": {"accelerate": ["accelerate/commands/launch.py"]},
    "deepspeed": {"deepspeed": ["deepspeed/launcher/runner.py"]},
    "torch": {
        "torchrun": ["torch/distributed/run.py"],
        "torch.distributed.launch": ["torch/distributed/run.py", "torch/distributed/launch.py"],
    },
}
ACCELERATE_TYPES = "accelerate/utils/dataclasses.py"
SWITCH_ACTIONS = ("store_true", "store_false", "help", "version", "check_env")


def flags_of(source: str) -> Iterator[tuple[str, dict[str, object]]]:
    """Each spelling, with the flag's name and what it takes: nothing, text, an int or one of a list."""
    tree = ast.parse(source)
    adds_dashes = any(isinstance(node, ast.Name) and node.id == "CustomArgumentParser" for node in ast.walk(tree))
    yield from ((spelling, {"name": "help", "takes": None}) for spelling in ("-h", "--help"))
    builders = (node for node in tree.body if isinstance(node, ast.FunctionDef) and "parse" in node.name)
    for call in (node for builder in builders for node in ast.walk(builder)):
        if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith(".add_argument")):
            continue
        spellings = [ast.literal_eval(argument) for argument in call.args]
        if not spellings[0].startswith("-"):
            continue
        options = {keyword.arg: ast.unparse(keyword.value).strip("'") for keyword in call.keywords}
        takes: object = "int" if options.get("type") == "int" else "text"
        if options.get("action") in SWITCH_ACTIONS:
            takes = None
        elif options.get("type", "str") == "str" and options.get("choices", "").startswith("['"):
            takes = ast.literal_eval(options["choices"]) if " for " not in options["choices"] else takes
        name = next((spelling for spelling in spellings if spelling.startswith("--")), spellings[0])
        spellings += [spelling.replace("_", "-") for spelling in spellings if adds_dashes]
        yield from ((spelling, {"name": name.lstrip("-").replace("-", "_"), "takes": takes}) for spelling in spellings)


def distributed_types(files: dict[str, str]) -> list[str]:
    classes = (node for node in ast.parse(files[ACCELERATE_TYPES]).body if isinstance(node, ast.ClassDef))
    members = next(node.body for node in classes if node.name == "DistributedType")
    return [ast.unparse(member.targets[0]) for member in members if isinstance(member, ast.Assign)]


def table_of(library: str, archives: list[Archive]) -> dict[str, object]:
    wanted = {ACCELERATE_TYPES}.union(*PARSERS[library].values())
    sources = {archive.version: archive.sources(wanted.__contains__) for archive in archives}
    table: dict[str, object] = {"releases": list(sources)}
    for launcher, paths in PARSERS[library].items():
        table[launcher] = timelines(
            {
                version: dict(flag for path in paths for flag in flags_of(files[path]))
                for version, files in sources.items()
            }
        )
    is_strict = {
        version: any("allow_abbrev=False" in files[path] for path in paths) for version, files in sources.items()
    }
    table["abbreviates"] = timeline({version: not strict for version, strict in is_strict.items()})
    if library == "accelerate":
        table["distributed types"] = sorted({name for files in sources.values() for name in distributed_types(files)})
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "trainlint-releases")
    cache = parser.parse_args().cache
    for library, oldest in OLDEST.items():
        archives = surface_releases(library, cache) if library == "torch" else fetch(library, oldest, cache)
        write_table(DATA / f"{library}_launcher.json", table_of(library, archives), depth=2)
        print(f"wrote {library}", flush=True)


if __name__ == "__main__":
    main()
