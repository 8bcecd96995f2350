"""Validates a DeepSpeed config against one release's JSON Schema."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trainlint.knowledge.deepspeed_schema import Schema, fragments, schema
from trainlint.model import DeepSpeedConfig, Node
from trainlint_rules._deepspeed import Keys, entries, numeric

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
    if _plainly_valid(config.root, release):
        return []
    from jsonschema import Draft202012Validator

    instance = _instance(config.root, config.parser is None)
    if isinstance(instance, dict) and instance.get("bf16") is not None:
        instance.pop("bfloat16", None)  # the old name is read only in the new one's absence
    errors = Draft202012Validator(schema(release)).iter_errors(instance)
    return list(dict.fromkeys(fault for error in errors for fault in _faults(error, config.root)))


def _instance(node: Node, convert: bool, depth: int = 0) -> object:
    """The plain value. Where the user's code read the file, its text may have become a number on the way."""
    if isinstance(node.value, dict):
        return {key: _instance(item, convert, depth + 1) for key, item in node.value.items() if depth < MAX_DEPTH}
    if isinstance(node.value, tuple):
        return []
    return numeric(node.value) if convert else node.value


def _faults(error: "ValidationError", root: Node) -> Iterator[Fault]:
    keys = tuple(map(str, error.absolute_path))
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
    elif keys:
        bounds = {"minimum": "at least", "maximum": "at most", "exclusiveMinimum": "above", "exclusiveMaximum": "below"}
        bound = bounds.get(str(error.validator))
        yield Fault("value", keys, f"{bound} {error.validator_value}" if bound else rule.get("title", "a mapping"))


def _plainly_valid(root: Node, release: str) -> bool:
    """True for the ordinary config, which saves importing jsonschema. False proves nothing."""
    known = fragments(release)
    for keys, node in entries(root):
        fragment = known.get(".".join(keys))
        if fragment is None and "additionalProperties" in known.get(".".join(keys[:-1]), {}):
            return False
        if fragment and not _plainly_fits(fragment, node.value):
            return False
    return root.get("scheduler") is None


def _plainly_fits(fragment: Schema, value: object) -> bool:
    if "not" in fragment or "x-excludes" in fragment:
        return False
    if "type" in fragment:
        return isinstance(value, dict)
    if value == "auto" or "enum" in fragment:
        return value == "auto" or value in fragment["enum"]
    if fragment["$ref"].endswith("/bool"):
        return isinstance(value, bool)
    unbounded = fragment.keys() <= {"$ref", "minimum", "exclusiveMinimum"}
    return unbounded and isinstance(value, (int, float)) and value >= 1 and value % 1 == 0
