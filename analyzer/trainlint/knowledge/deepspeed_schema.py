"""The JSON Schema of each DeepSpeed release's config, assembled from the table's fragments."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

from trainlint.knowledge.tables import Coverage, coverage, load
from trainlint.model.versions import Version

Schema = dict[str, Any]

TORCH_SCHEDULER = r"^(?!Warmup)[A-Z]\w*(LR|Plateau|Restarts|Scheduler)$"

# pydantic converts what it can, and DeepSpeed's models drop "auto".
DEFINITIONS: Schema = {
    "bool": {
        "title": "true or false",
        "anyOf": [
            {"enum": [True, False, 0, 1]},
            {"type": "string", "pattern": "(?i)^(true|false|t|f|yes|no|y|n|on|off|0|1|auto)$"},
        ],
    },
    "int": {
        "title": "a whole number",
        "type": ["integer", "boolean", "string"],
        "pattern": r"^(auto|\s*[-+]?[\d_]+(\.0*)?\s*)$",
    },
    "number": {
        "title": "a number",
        "type": ["number", "boolean", "string"],
        "pattern": r"^(auto|\s*[-+]?([\d_.]+([eE][-+]?\d+)?|inf)\s*)$",
    },
    "unconverted": {"title": "a number", "type": ["number", "boolean", "string"], "pattern": "^auto$"},
}


@cache
def fragments(release: str) -> dict[str, Schema]:
    """The release's keys, dotted and sorted, each with its part of the schema."""
    return _in_release("keys", release)


def _in_release(part: str, release: str) -> dict[str, Schema]:
    covered = coverage("deepspeed", Version.exactly("deepspeed", release))
    found = {name: covered.values(timeline)[0] for name, timeline in load("deepspeed")[part].items()}
    return {name: fragment for name, fragment in found.items() if fragment is not None}


@cache
def schema(release: str) -> Schema:
    """The whole schema of one tabled release."""
    blocks: dict[str, Schema] = {"": {"$defs": DEFINITIONS, "type": "object"}}
    for key, fragment in fragments(release).items():
        parent, _, name = key.rpartition(".")
        blocks[key] = _lenient(fragment)
        or_null = {"if": {"type": "null"}, "else": blocks[key]}
        blocks[parent].setdefault("properties", {})[name] = or_null if "x-nullable" in fragment else blocks[key]
        for other in fragment.get("x-excludes", ()):
            set_too = {"properties": {other: {"const": "auto", "x-excluded-by": name}}}
            blocks[parent].setdefault("allOf", []).append({"if": {"required": [name]}, "then": set_too})
    schedulers = _in_release("schedulers", release)
    title = f"one of {', '.join(schedulers)}, or a class in torch.optim.lr_scheduler"
    named = {"anyOf": [{"enum": [*schedulers, None]}, {"type": "string", "pattern": TORCH_SCHEDULER}]}
    blocks["scheduler"]["properties"] = {"type": {"title": title, **named}}
    blocks["scheduler"]["allOf"] = [
        {
            "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
            "then": {"properties": {"params": part}},
        }
        for name, part in schedulers.items()
    ]
    return blocks[""]


def _lenient(fragment: Schema) -> Schema:
    if "enum" not in fragment:
        return dict(fragment)
    values = fragment["enum"]
    converted = [*map(str, values), True, False] if isinstance(values[0], int) else []
    return {"title": f"one of {', '.join(map(str, values))}", "enum": [*values, *converted, "auto"]}


def distinct_releases(covered: Coverage, keys: Iterable[str]) -> list[str]:
    """The oldest release in range, and each later one that changed how these dotted keys are checked."""
    table = load("deepspeed")
    timelines = [table["keys"].get(key, {}) for key in keys] + list(table["schedulers"].values())
    changes = {release for timeline in timelines for release in timeline}
    return [covered.releases[0], *(release for release in covered.releases[1:] if release in changes)]


@cache
def names_in(block: str) -> tuple[str, ...]:
    """The keys that any release knows in a dotted block; "" is the top level."""
    return tuple(key.rpartition(".")[2] for key in load("deepspeed")["keys"] if key.rpartition(".")[0] == block)


def releases_knowing(key: str) -> list[str]:
    everything = coverage("deepspeed", Version("deepspeed"))
    found = everything.values(load("deepspeed")["keys"].get(key, {}))
    return [one for one, part in zip(everything.releases, found, strict=True) if part is not None and "not" not in part]
