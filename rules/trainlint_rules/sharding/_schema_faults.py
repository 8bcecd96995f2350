"""Validates a DeepSpeed config against one release's JSON Schema."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trainlint.knowledge.deepspeed_schema import schema
from trainlint.model import DeepSpeedConfig, Node
from trainlint_rules._deepspeed import Keys, numeric

if TYPE_CHECKING:
    from jsonschema import ValidationError

MAX_DEPTH = 4
"""Nothing deeper is described by a schema."""


@dataclass(frozen=True)
class Fault:
    kind: Literal["unknown", "removed", "excluded", "value", "parameter", "missing-parameter"]
    keys: Keys
    detail: str = ""
    """What the value should be, the key that excludes it, or the scheduler's type."""


def schema_faults(config: DeepSpeedConfig, release: str) -> list[Fault]:
    from jsonschema import Draft202012Validator  # slow to import, and most checks meet no config

    instance = _instance(config.root, config.parser is None)
    if isinstance(instance, dict) and instance.get("bf16") is not None:
        instance.pop("bfloat16", None)  # the old name is read only in the new one's absence
    errors = Draft202012Validator(schema(release)).iter_errors(instance)
    return list(dict.fromkeys(fault for error in errors for fault in _faults(error, config)))


def _instance(node: Node, convert: bool, depth: int = 0) -> object:
    """The plain value. Where the user's code read the file, its text may have become a number on the way."""
    if isinstance(node.value, dict):
        return {key: _instance(item, convert, depth + 1) for key, item in node.value.items() if depth < MAX_DEPTH}
    if isinstance(node.value, tuple):
        return []
    return numeric(node.value) if convert else node.value


def _faults(error: "ValidationError", config: DeepSpeedConfig) -> Iterator[Fault]:
    root, keys = config.root, tuple(map(str, error.absolute_path))
    rule = error.schema if isinstance(error.schema, dict) else {}
    scheduler = str(root.fact("scheduler", "type").value)
    if "propertyNames" in error.absolute_schema_path:
        yield Fault("parameter", (*keys, str(error.instance)), scheduler)
    elif error.validator == "required":
        params = root.get(*keys)
        if params and not params.open:
            absent = (name for name in rule["required"] if name not in params.entries)
            yield from (Fault("missing-parameter", (*keys, name), scheduler) for name in absent)
    elif "x-excluded-by" in rule:
        yield Fault("excluded", (*keys[:-1], rule["x-excluded-by"]), keys[-1])
    elif error.validator in ("const", "not"):
        yield Fault("unknown" if error.validator == "const" else "removed", keys)
    elif error.instance is None and (config.generated or not root.fact(*keys).known):
        return  # This null stands for a value that is not known, or for one that the library leaves out.
    elif keys:
        bounds = {"minimum": "at least", "maximum": "at most", "exclusiveMinimum": "above", "exclusiveMaximum": "below"}
        bound = bounds.get(str(error.validator))
        yield Fault("value", keys, f"{bound} {error.validator_value}" if bound else rule.get("title", "a mapping"))
