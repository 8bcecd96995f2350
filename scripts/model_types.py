"""Regenerates the tables of transformers' model types and LLaMA-Factory's templates."""

from __future__ import annotations

import argparse
import re
import tempfile
from collections import defaultdict
from pathlib import Path

from tables.archive import Archive
from tables.download import fetch
from tables.timeline import timelines, write_table

DATA = Path(__file__).parents[1] / "analyzer" / "trainlint" / "knowledge" / "data"
TASKS = {
    "CAUSAL_LM": "CausalLM",
    "SEQ_TO_SEQ_CAUSAL_LM": "Seq2SeqLM",
    "IMAGE_TEXT_TO_TEXT": "ImageTextToText",
    "MASKED_LM": "MaskedLM",
    "SEQUENCE_CLASSIFICATION": "SequenceClassification",
    "TOKEN_CLASSIFICATION": "TokenClassification",
}
PAIR = re.compile(r'"([\w.-]+)"[,:]\s*\(?\s*"(\w+)"')
# Such a model has modules whose names are not in its own source.
OPEN = re.compile(r"AutoModel\w*\.|AutoBackbone|load_backbone|ModuleDict|add_module\(|setattr\(self|timm\.")


def mapping(source: str, name: str) -> dict[str, str]:
    """The pairs in every statement that builds or extends the mapping."""
    statements = re.findall(rf"(?ms)^{name}\b.*?\)$(?=\n\n|\n\w|\n#|\n?\Z)", source)
    return dict(PAIR.findall("".join(statements)))


def auto_source(archive: Archive) -> str:
    wanted = re.compile(r"transformers/models/auto/(auto_mappings|configuration_auto|modeling_auto)\.py")
    return "\n".join(archive.sources(wanted.fullmatch).values())


def tasks_by_type(source: str) -> dict[str, str]:
    """An Auto class goes by the config's class, which several types may share."""
    configs = mapping(source, "CONFIG_MAPPING_NAMES")
    taken = {
        task: {configs.get(one) for one in mapping(source, f"MODEL_FOR_{key}_MAPPING_NAMES")}
        for key, task in TASKS.items()
    }
    return {one: " ".join(task for task in taken if config in taken[task]) for one, config in configs.items()}


def module_names(archives: list[Archive]) -> dict[str, dict[str, str]]:
    """Of each text model, over all releases: its linear layers, and every other attribute that may be a module."""
    linear, other, unlisted = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set), set[str]()
    for archive in archives:
        auto = auto_source(archive)
        files = archive.sources(re.compile(r"transformers/models/.*/modeling_(?!tf_|flax_|auto)\w+\.py").fullmatch)
        defining = {name: text for text in files.values() for name in re.findall(r"\nclass (\w+Model)\(", text)}
        bodies = mapping(auto, "MODEL_MAPPING_NAMES")
        for one in (one for one, tasks in tasks_by_type(auto).items() if tasks):
            text = defining.get(bodies.get(one, ""), "")
            if not text or OPEN.search(text) or re.search(r"from (\.\.|\.\.\.models\.|\.)(\w+\.)?modeling_", text):
                unlisted.add(one)
                continue
            for name, built in re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ([^\n(]*)\(", text):
                (linear if built.endswith(("Linear", "Conv1D")) else other)[one].add(name)
    return {
        one: {"linear": " ".join(sorted(linear[one])), "other": " ".join(sorted(other[one] - linear[one]))}
        for one in sorted(linear.keys() - unlisted)
    }


def templates(archive: Archive) -> dict[str, str]:
    """Whether each takes only "text", or "media" too."""
    source = "".join(archive.sources(lambda path: path.endswith("/data/template.py")).values())
    calls = re.findall(r'(?ms)^_?register_template\(\s*name="([^"]+)"(.*?)^\)', source)
    return {name: "media" if "mm_plugin=" in rest else "text" for name, rest in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "trainlint-releases")
    cache = parser.parse_args().cache
    archives = fetch("llamafactory", "0.8", cache)
    table = {"releases": [one.version for one in archives]}
    listed = timelines({one.version: templates(one) for one in archives})
    write_table(DATA / "templates.json", {**table, "templates": listed}, depth=2)
    archives = fetch("transformers", "4.26", cache, ends_of_minors=True)
    table = {"releases": [one.version for one in archives]}
    types = timelines({one.version: tasks_by_type(auto_source(one)) for one in archives})
    last_patches = list({one.version.rpartition(".")[0]: one for one in archives}.values())
    write_table(DATA / "model_types.json", {**table, "types": types, "modules": module_names(last_patches)}, depth=2)


if __name__ == "__main__":
    main()
