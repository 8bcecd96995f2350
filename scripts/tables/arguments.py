"""The per-version argument tables."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tables.archive import Archive
from tables.classes import Package, parse
from tables.parameters import Constructor, constructor, from_init
from tables.timeline import timeline, timelines

Reader = Callable[[Package], Constructor | None]

ENABLE, NEW_ENABLE = "gradient_checkpointing_enable", "activation_checkpointing_enable"
TRL_METHODS = ("BCO", "CPO", "DPO", "GKD", "GRPO", "KTO", "OnlineDPO", "ORPO", "PPO", "PRM", "Reward", "RLOO", "SFT")


@dataclass(frozen=True)
class Library:
    files: str
    """A pattern for the files that define its arguments."""
    readers: dict[str, Reader]


def first_class(*names: str) -> Reader:
    """Reads the first of these classes that a release has."""

    def read(package: Package) -> Constructor | None:
        found = next(filter(None, map(package.find, names)), None)
        return constructor(package, found) if found else None

    return read


def classes(library: str, *names: str) -> dict[str, Reader]:
    return {f"{library}.{name}": first_class(name) for name in names}


def model_method(name: str, hands_on_to: str = "") -> Reader:
    """A method of `PreTrainedModel`. Its `**kwargs` go to the other method, after that one's first parameter."""

    def read(package: Package) -> Constructor | None:
        model = package.find("PreTrainedModel")
        if not model or not (method := model.method(name)):
            return None
        result = from_init(method)
        if result.open and (receiver := model.method(hands_on_to)):
            rest = from_init(receiver)
            result.parameters |= {key: rest.parameters[key] for key in list(rest.parameters)[1:]}
            result.open = rest.open
        return result

    return read


def llamafactory_train(package: Package) -> Constructor | None:
    """The union of the dataclasses that LLaMA-Factory's parser is built from."""
    for path, source in package.sources.items():
        listed = re.search(r"^_TRAIN_ARGS = (\[[^]]*\])|HfArgumentParser\((\([^)]*\))\)", source, re.MULTILINE)
        if listed and path.endswith("parser.py"):
            result, end = Constructor(), parse(source).body[-1].lineno
            for node in ast.walk(ast.parse(listed[1] or listed[2])):
                if isinstance(node, ast.Name):
                    result.merge(constructor(package, package.resolve(node.id, path, end)))
            result.positional = []
            return result
    return None


LIBRARIES = {
    "transformers": Library(
        r"transformers/((trainer|training_args)(_seq2seq|_utils)?|modeling_utils)\.py",
        classes("transformers", "TrainingArguments", "Seq2SeqTrainingArguments", "Trainer", "Seq2SeqTrainer")
        | {
            f"transformers.{ENABLE}": model_method(ENABLE, NEW_ENABLE),
            f"transformers.{NEW_ENABLE}": model_method(NEW_ENABLE),
        },
    ),
    "trl": Library(
        r"trl/(trainer|experimental|scripts/utils|utils|commands/cli_utils).*",
        classes(
            "trl",
            "ModelConfig",
            "ScriptArguments",
            *(method + part for method in TRL_METHODS for part in ("Config", "Trainer")),
        ),
    ),
    "peft": Library(r"peft/((utils/)?config|tuners/lora(/config)?)\.py", classes("peft", "LoraConfig")),
    "accelerate": Library(
        r"accelerate/(accelerator|commands/config/config_args)\.py",
        classes("accelerate", "Accelerator", "ClusterConfig"),
    ),
    "llamafactory": Library(r"\w+/(hparams/.*|.*/parser\.py)", {"llamafactory.train": llamafactory_train}),
    "ms-swift": Library(
        r"swift/(?!megatron|aigc|ui).*(argument|args_mixin).*",
        {
            "swift.sft": first_class("SftArguments", "TrainArguments"),
            "swift.pt": first_class("PretrainArguments", "PtArguments", "TrainArguments"),
            "swift.rlhf": first_class("RLHFArguments"),
        },
    ),
}


def argument_table(library: Library, archives: Sequence[Archive]) -> dict[str, object]:
    found: dict[str, dict[str, Constructor | None]] = {key: {} for key in library.readers}
    for archive in archives:
        package = Package(archive.sources(re.compile(library.files).fullmatch))
        for key, read in library.readers.items():
            found[key][archive.version] = read(package)
    return {"releases": [archive.version for archive in archives]} | {key: entry(found[key]) for key in found}


def entry(by_release: dict[str, Constructor | None]) -> dict[str, object]:
    """`kept` names the attributes of a release that are parameters only in others."""
    shapes = {
        release: {"base": one.base, "open": one.open, "positional": one.positional} if one else None
        for release, one in by_release.items()
    }
    parameters = {release: one.parameters if one else {} for release, one in by_release.items()}
    ever = {name for names in parameters.values() for name in names}
    kept = {release: sorted(ever & one.attributes - {*one.parameters}) for release, one in by_release.items() if one}
    return {"shape": timeline(shapes), "kept": timeline(kept), "parameters": timelines(parameters)}
