"""Regenerates the table of what some architectures' code does, and of which ones the frameworks make allowance for."""

from __future__ import annotations

import argparse
import ast
import re
import tempfile
from functools import cache
from pathlib import Path

from tables.archive import Archive
from tables.download import fetch
from tables.timeline import timelines, write_table

DATA = Path(__file__).parents[1] / "analyzer" / "trainlint" / "knowledge" / "data"
MODELING = re.compile(r"transformers/models/(\w+)/modeling_\1\.py")
CLASSES = re.compile(r"(?ms)^class .*?(?=^[^\s)]|\Z)")
LEAF_SETTERS = {
    "llamafactory": ("0.8", r"model_utils/moe\.py$"),
    "axolotl": ("0.5", r"common/architectures\.py$"),
    "ms-swift": ("3.0", r"model/register\.py$"),
}
"""Each framework's first tabled release, and its file that lists ZeRO-3's leaf modules."""


@cache
def skips_experts(source: str) -> bool:
    """Whether the class has a module for each expert, and loops over the chosen ones or tests for an empty one."""
    if not re.search(r"self\.experts = nn\.Module(List|Dict)", source):
        return False
    loops = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.For))
    for loop in (loop for loop in loops if re.search(r"self\.experts\[|getattr\(self\.experts", ast.unparse(loop))):
        tests = (ast.unparse(node.test) for node in ast.walk(loop) if isinstance(node, ast.If))
        if isinstance(loop.iter, ast.Name) or any(re.search(r"[=>] 0$", test) for test in tests):
            return True
    return False


def sparse_block(source: str) -> str | None:
    blocks = (one for one in CLASSES.findall(source) if skips_experts(one)) if "self.experts" in source else ()
    return next((re.split(r"[ (:]", block)[1] for block in blocks), None)


def passes_encoder_by_keyword(source: str) -> bool | None:
    """Such a layer checkpoints its own call, and only the positional arguments are inputs of the checkpoint."""
    if "DecoderLayer(GradientCheckpointingLayer)" not in source or "ForConditionalGeneration(" not in source:
        return None
    calls = re.findall(r"(?ms)= decoder_layer\(\n(.*?)^ {12,16}\)", source)
    return (bool(calls) and all("encoder_hidden_states=encoder_hidden_states" in call for call in calls)) or None


def models(archive: Archive) -> dict[str, str]:
    return {path.split("/")[2]: source for path, source in archive.sources(MODELING.fullmatch).items()}


def leaves(archive: Archive, path: str, blocks: dict[str, str]) -> dict[str, bool]:
    source = "".join(archive.sources(re.compile(path).search).values())
    return {model_type: True for model_type, block in blocks.items() if block in source or f'"{model_type}":' in source}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "trainlint-releases")
    cache = parser.parse_args().cache
    sparse, by_keyword = {}, {}
    for archive in fetch("transformers", "4.36", cache, ends_of_minors=True):
        sources = models(archive).items()
        sparse[archive.version] = {name: block for name, text in sources if (block := sparse_block(text))}
        by_keyword[archive.version] = {name: True for name, text in sources if passes_encoder_by_keyword(text)}
    blocks = {name: block for found in sparse.values() for name, block in found.items()}
    table: dict[str, object] = {
        "releases": list(sparse),
        "skips idle experts": timelines(sparse),
        "passes the encoder's output by keyword": timelines(by_keyword),
    }
    for framework, (oldest, path) in LEAF_SETTERS.items():
        marked = {one.version: leaves(one, path, blocks) for one in fetch(framework, oldest, cache)}
        table[framework] = {"releases": list(marked), "leaves": timelines(marked)}
    write_table(DATA / "model_traits.json", table, depth=2)


if __name__ == "__main__":
    main()
