"""Checks a settings table against the schema, and words the first fault with its position."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from trainlint.model import Span
from trainlint.settings.values import UsageError, suggestion
from trainlint.sources.text import Text

_TYPES = {"array": "a list", "boolean": "true or false", "object": "a table", "string": "a string"}


def validate(table: Any, text: Text) -> None:
    schema = json.loads(Path(__file__).with_name("schema.json").read_text(encoding="utf-8"))
    error = next(iter(Draft202012Validator(schema).iter_errors(table)), None)
    if error is not None:
        keys, reason = _explain(error)
        raise UsageError(reason, _locate(keys, text))


def table_start(text: Text) -> int:
    """Where our settings start: other tools in a `pyproject.toml` have keys of the same names."""
    return max(text.content.find("tool.trainlint"), 0) if text.path.endswith("pyproject.toml") else 0


def _explain(error: ValidationError) -> tuple[list[str | int], str]:
    keys = list(error.absolute_path)
    name = next((f"`{key}`" for key in reversed(keys) if isinstance(key, str)), "`tool.trainlint`")
    subject = f"each item of {name}" if keys and isinstance(keys[-1], int) else name
    schema: Any = error.schema
    found: Any = error.instance
    if error.validator == "additionalProperties":
        typed = next(key for key in found if key not in schema["properties"])
        return [*keys, typed], f"unknown setting `{typed}`{suggestion(typed, schema['properties'])}"
    if error.validator == "enum":
        return keys, f"{name} must be one of {', '.join(schema['enum'])}{suggestion(str(found), schema['enum'])}"
    if error.validator == "type":
        return keys, f"{subject} must be {_TYPES[schema['type']]}"
    if error.validator == "minLength":
        return keys, f"{subject} must not be empty"
    return keys, "a run needs either a `command`, or a `script` or `config`"


def _locate(keys: Sequence[str | int], text: Text) -> Span:
    """tomllib keeps no positions, so each key is searched for after the one before it."""
    start = end = table_start(text)
    pattern = None
    for key in keys:
        if isinstance(key, str):
            pattern = re.compile(rf"""(?<![\w-]){re.escape(key)}(?=["']?[ \t]*[=.\]])""")
        for _ in range(key if isinstance(key, int) else 1):
            # An index counts `[[runs]]` headers; the items of an inline list stay at their key.
            if isinstance(key, int) and not text.content.startswith("]]", end):
                break
            if pattern and (match := pattern.search(text.content, end)):
                start, end = match.span()
    return text.span(start, end)
