"""The table of the classes that each of transformers' architectures is built from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tables.archive import Archive

# Model code runs to a million lines a release, and only its class headers and imports matter, so it is not parsed.
MODEL_FILE = re.compile(
    r"transformers/models/(?:deprecated/)?(?P<folder>\w+)/"
    r"(?!__init__|modeling_(tf|flax)_|modular_|convert_|tokenization_|feature_extraction_|\w*processing_)\w+\.py"
)
CLASS = re.compile(r"\nclass (\w+)(?:\(([^)]*)\))?:")
NOT_A_MODULE = re.compile(r"Output|Cache|Enum|TypedDict|Kwargs|Config|autograd\.Function|LogitsProcessor")
MODEL_TYPE = re.compile(r"\n    model_type(?:: str)? = \"([^\"]+)\"")
SIBLING_IMPORT = re.compile(r"from (?:\.\.|\.\.\.models\.|transformers\.models\.)(\w+)(\.\w+)? import (\([^)]*\)|.*)")
EMBEDS_ANY = re.compile(
    r"(AutoModel\w*|AutoBackbone)\._?from_config|load_backbone\(|timm\.create_model|MODEL_\w*MAPPING\["
)


@dataclass
class Architecture:
    types: set[str] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)
    uses: set[str] = field(default_factory=set)
    """The other folders that it imports model code from."""
    open: bool = False
    """It embeds whichever model its config names."""

    def read(self, source: str) -> None:
        self.classes |= {name for name, bases in CLASS.findall(source) if bases and not NOT_A_MODULE.search(bases)}
        for folder, module, names in SIBLING_IMPORT.findall(source):
            if "configuration" not in module and not all(name.endswith("Config") for name in re.findall(r"\w+", names)):
                self.uses.add(folder)
        self.open = self.open or EMBEDS_ANY.search(source) is not None


def layer_table(archives: Sequence[Archive]) -> dict[str, object]:
    """The union over the releases, by folder."""
    found: dict[str, Architecture] = defaultdict(Architecture)
    seen: set[int] = set()
    for archive in archives:
        for path, source in archive.sources(MODEL_FILE.fullmatch).items():
            if hash((path, source)) in seen:
                continue
            seen.add(hash((path, source)))
            *_, folder, name = path.split("/")
            if name.startswith("configuration_"):
                found[folder].types.update(MODEL_TYPE.findall(source))
            else:
                found[folder].read(source)
    models = {folder: one for folder, one in sorted(found.items()) if one.types and one.classes and folder != "auto"}
    return {
        folder: {
            "types": sorted(one.types, key=lambda name: (name.replace("-", "_") != folder, len(name), name)),
            "classes": sorted(one.classes),
            "uses": sorted(one.uses & models.keys() - {folder}),
            "open": one.open,
        }
        for folder, one in models.items()
    }
