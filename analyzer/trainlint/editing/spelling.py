"""How each syntax writes a value. `old` is the text being replaced, whose style is kept."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from trainlint.editing.draft import Refused

_BOOLEANS = (("false", "true"), ("no", "yes"), ("off", "on"))
_PLAIN_YAML = re.compile(r"(?:[A-Za-z_/]|\.+/)[\w./-]*")
_YAML_WORDS = frozenset({"null", "y", "n", *(word for pair in _BOOLEANS for word in pair)})
_NOT_ASCII = re.compile(r"[^ -~]")


def nested(keys: Sequence[str], value: object, base: object = None) -> object:
    """`base` with `value` set under `keys`."""
    if not keys:
        return value
    if base is not None and not isinstance(base, dict):
        raise Refused("the value is no mapping")
    entries = base or {}
    return {**entries, keys[0]: nested(keys[1:], value, entries.get(keys[0]))}


def merged_json(source: str, keys: Sequence[str], value: object) -> str:
    """A JSON object held in a string, with `value` set under `keys`."""
    try:
        return as_json(nested(keys, value, json.loads(source)))
    except (ValueError, RecursionError):
        raise Refused("the value is no JSON object") from None


def as_boolean(value: bool, old: str) -> str:
    word = next((pair for pair in _BOOLEANS if old.lower() in pair), _BOOLEANS[0])[value]
    if not any(old.lower() in pair for pair in _BOOLEANS) or old.islower():
        return word
    return word.upper() if old.isupper() else word.title()


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise Refused("the value has no JSON form") from None


def as_python(value: object, old: str = "") -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_python(key, old)}: {as_python(item, old)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(as_python(item, old) for item in value) + "]"
    if not isinstance(value, str):
        if re.fullmatch(r"-?inf|nan|\w+\(.*|<.*", repr(value)):
            raise Refused("the value has no literal")
        return repr(value)
    if re.fullmatch(r"torch\.\w+", old) and re.fullmatch(r"(?:torch\.)?(?:b?float\d*|half)", value):
        return "torch." + value.removeprefix("torch.")
    prefers_single = old.count("'") > old.count('"')
    return repr(value) if prefers_single or '"' in value or "'" in value else f'"{repr(value)[1:-1]}"'


def as_yaml(value: object, old: str = "") -> str:
    """On one line, so that it can stand in a block or between brackets."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_yaml(key)}: {as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    if isinstance(value, bool):
        return as_boolean(value, old)
    if isinstance(value, float):
        # PyYAML reads `1e-05` as a string: a float needs its dot.
        return re.sub(r"^(-?\d+)e", r"\1.0e", re.sub("inf|nan", r".\g<0>", repr(value)))
    if not isinstance(value, str):
        return as_json(value)
    if old.startswith("'") and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    if not old.startswith('"') and _PLAIN_YAML.fullmatch(value) and value.lower() not in _YAML_WORDS:
        return value
    return _NOT_ASCII.sub(lambda at: at[0] if at[0].isprintable() else f"\\U{ord(at[0]):08x}", as_json(value))
