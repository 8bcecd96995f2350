"""The tables of each release's modules, names and signatures."""

from __future__ import annotations

import gc
import hashlib
import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tables.archive import Archive
from tables.download import fetch
from trainlint.knowledge import declarations as reader
from trainlint.knowledge.declarations import GATHERS, KIND, MENTIONED, UNREAD, Members
from trainlint.knowledge.surface import SET_ON_OTHERS

ARCHITECTURES = (
    "auto|bart|bert|bloom|clip|deepseek_v3|falcon|gemma[23]?|gpt2|gpt_neox|gptj|llama|llava(_next)?|mistral|mixtral|opt"
    "|phi3?|qwen2(_moe|_vl|_5_vl)?|qwen3(_moe|_vl|_5)?|roberta|siglip|t5|vit|wav2vec2|whisper"
)


@dataclass(frozen=True)
class Package:
    distribution: str
    oldest: str
    unread: str = "$^"
    """A pattern for the start of the modules that training code seldom names. Nothing in them is known."""
    ends_of_minors: bool = False


PACKAGES = {
    "torch": Package(
        "torch",
        "1.10",
        r"torch\.(_(?!six|tensor$|utils$)\w+|testing|onnx|fx|ao|jit|export|package|quantization|masked|include|bin"
        r"|distributions|sparse|nested|nn\.(quantiz|qat|intrinsic)\w*|utils\.(_\w+|benchmark|hipify|data\.datapipes)"
        r"|distributed\.(elastic|rpc|pipelin\w+|_shard\w*|_spmd|_tools|tensor\._\w+))\b",
    ),
    "transformers": Package(
        "transformers",
        "4.26",
        rf"transformers\.(models\.(?!({ARCHITECTURES})\b)\w+|(.*\.)?(modeling_(tf|flax)_|modular_|dummy_|tf_|flax_)\w+"
        r"|models\.\w+\.convert_\w+|commands|cli|testing_utils|onnx|kernels)\b",
        ends_of_minors=True,
    ),
    "accelerate": Package("accelerate", "0.16", r"accelerate\.test_utils"),
    "peft": Package("peft", "0.3"),
    "trl": Package("trl", "0.7"),
    "deepspeed": Package("deepspeed", "0.7", r"deepspeed\.(inference\.v2|ops\.(op_builder|csrc)|accelerator)\b"),
    "flash_attn": Package("flash-attn", "1.0", r"flash_attn\.(cute|flash_attn_triton_amd)\b"),
    "datasets": Package("datasets", "2.8", ends_of_minors=True),
    "diffusers": Package("diffusers", "0.18", r"diffusers\.((modular_)?pipelines\.\w+\.\w+|utils\.dummy_\w+)", True),
    "lightning": Package("lightning", "2.0", r"lightning\.(app|store|data)\b", True),
    "pytorch_lightning": Package("pytorch-lightning", "1.5", ends_of_minors=True),
    "llamafactory": Package("llamafactory", "0.8", r"llamafactory\.(webui|api|third_party)\b"),
    "axolotl": Package("axolotl", "0.5", r"axolotl\.((integrations|monkeypatch)\.\w+|kernels)\b"),
    "swift": Package("ms-swift", "2.0", r"swift\.(ui|aigc|megatron)\b", True),
}
BUILT_LATER = (
    "deepspeed.accelerator",
    "deepspeed.git_version_info_installed",
    "deepspeed.ops.op_builder",
    "flash_attn.cute",
)
"""Modules that an installation has, and the source archive lacks."""


def module_of(path: str) -> str | None:
    """Of a source file, a stub or a compiled module."""
    match = re.fullmatch(r"([\w/]+?)(?:/__init__)?(?:\.pyi?|(?:\.[\w-]+)?\.(?:so|pyd))", path)
    return match[1].replace("/", ".") if match else None


def is_read(name: str, path: str) -> bool:
    return path.endswith(".py") and not re.match(PACKAGES[name].unread, module_of(path) or "")


def surface_releases(name: str, cache: Path) -> list[Archive]:
    package, only = PACKAGES[name], partial(is_read, name) if name == "torch" else None
    return fetch(package.distribution, package.oldest, cache, package.ends_of_minors, only)


class Reader:
    """Reads each version of a file once, and remembers it on disk for as long as the way of reading stays."""

    def __init__(self, name: str, cache: Path) -> None:
        self.name = name
        self.path = cache / f"{name}-{hashlib.sha256(Path(reader.__file__).read_bytes()).hexdigest()[:12]}.pickle"
        self.known: dict[object, Any] = pickle.loads(self.path.read_bytes()) if self.path.exists() else {}

    def release(self, archive: Archive) -> dict[str, Members]:
        owners = {module: UNREAD for module in BUILT_LATER if module.startswith(f"{self.name}.")}
        exported: dict[str, list[str]] = {}
        on_others: set[str] = set()
        with archive.opened() as files:
            for file in files.infolist():
                module = module_of(file.filename)
                if module and module.partition(".")[0] == self.name:
                    declared, exported[module], attributes = self._file(files, file, module)
                    on_others |= attributes
                    left_out = re.match(PACKAGES[self.name].unread, module)
                    owners |= declared or ({} if module in owners else {left_out[0] if left_out else module: UNREAD})
        for module in [name for name in owners if ":" not in name]:
            while (module := module.rpartition(".")[0]) and module not in owners:
                owners[module] = {KIND: "package"}
        return _gathered(owners, exported) | {SET_ON_OTHERS: dict.fromkeys(on_others, MENTIONED)}

    def _file(self, files: zipfile.ZipFile, file: zipfile.ZipInfo, module: str) -> Any:
        key = (file.filename, file.CRC, file.file_size, is_read(self.name, file.filename))
        if key not in self.known:
            source = files.read(file) if file.filename.endswith(".py") else b""
            declared = reader.declarations(source, module, file.filename.endswith("__init__.py")) if key[-1] else {}
            self.known[key] = declared, reader.exports(source), reader.set_on_others(source) if declared else set()
        return self.known[key]


def _gathered(owners: dict[str, Members], exported: dict[str, list[str]]) -> dict[str, Members]:
    """A lazy package gets the names that the files under it export."""
    for package, members in list(owners.items()):
        if GATHERS in members:
            under = [module for module in exported if module.startswith(members[GATHERS] + ".")]
            found = {
                name: f">{module}:{name}" if f"{module}:{name}" in owners else MENTIONED
                for module in under
                for name in exported[module]
            }
            stated = {name: value for name, value in members.items() if value != MENTIONED or name not in found}
            owners[package] = found | stated
    return owners


def surface_table(name: str, archives: Sequence[Archive], cache: Path) -> dict[str, object]:
    """For each owner and name, the releases in which it changed. Sorted, so that a line is found by bisection."""
    gc.disable()  # Syntax trees hold no cycles, and collecting doubles the time.
    files = Reader(name, cache)
    changes: dict[str, dict[str, dict[str, object]]] = defaultdict(lambda: defaultdict(dict))
    before: dict[str, Members] = {}
    for archive in archives:
        after = files.release(archive)
        for owner in before.keys() | after.keys():
            old, new = before.get(owner, {}), after.get(owner, {})
            for member in old.keys() | new.keys() if old is not new else ():
                if old.get(member) != new.get(member):
                    changes[owner][member][archive.version] = new.get(member)
        before = after
    files.path.write_bytes(pickle.dumps(files.known))
    gc.enable()
    table = {owner: dict(sorted(changes[owner].items())) for owner in sorted(changes)}
    return {"": [archive.version for archive in archives], **table}
