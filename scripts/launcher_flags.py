"""Regenerates the launchers' tables from their own parsers: `python scripts/launcher_flags.py [--cache FOLDER]`."""

from __future__ import annotations

import argparse
import ast
import io
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from tables.archive import Archive
from tables.download import fetch, index_urls, sample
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


class RemoteFile(io.RawIOBase):
    """A file on the index, of which only the parts that are read are downloaded."""

    def __init__(self, session: Any, url: str) -> None:
        self._session, self._url, self._position = session, url, 0
        self._size = int(self._get("-1").headers["content-range"].rpartition("/")[2])

    def _get(self, extent: str) -> Any:
        return self._session.get(self._url, headers={"Range": f"bytes={extent}"}).raise_for_status()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._size if size < 0 else min(self._position + size, self._size)
        self._position = end
        return bytes(self._get(f"{start}-{end - 1}").content) if end > start else b""


def torch_excerpts(cache: Path) -> list[Archive]:
    """Small wheels that hold only the launchers' files, since torch's own are huge."""
    from unearth import PackageFinder

    finder = PackageFinder(index_urls=index_urls(), ignore_compatibility=True)
    packages = finder.find_all_packages("torch", allow_yanked=True)
    links = {Version(one.version): one.link for one in packages if one.version and "macosx" in one.link.filename}
    wanted = [version for version in sorted(links) if version >= Version(OLDEST["torch"]) and not version.is_prerelease]
    archives = []
    for version in sample(wanted, ends_of_minors=False):
        path = cache / f"torch-{version}-launchers.whl"
        if not path.exists():
            with zipfile.ZipFile(RemoteFile(finder.session, links[version].url_without_fragment)) as wheel:
                files = {name: wheel.read(name) for name in PARSERS["torch"]["torch.distributed.launch"]}
            with zipfile.ZipFile(path, "w") as excerpt:
                for name, content in files.items():
                    excerpt.writestr(name, content)
        archives.append(Archive(version.base_version, path))
    return archives


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "trainlint-releases")
    cache = parser.parse_args().cache
    for library, oldest in OLDEST.items():
        archives = torch_excerpts(cache) if library == "torch" else fetch(library, oldest, cache)
        write_table(DATA / f"{library}_launcher.json", table_of(library, archives), depth=2)
        print(f"wrote {library}", flush=True)


if __name__ == "__main__":
    main()
