"""The settings that an editor sends, over those of the project."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from trainlint.settings import Settings, UsageError, load_settings
from trainlint.settings.loading import resolved
from trainlint.sources.workspace import Workspace

Options: TypeAlias = Mapping[str, Any]

_TEXTS = ("config", "python", "gpu")
_LISTS = ("target", "ignore")


def parse_options(sent: object) -> Options | None:
    """From `{"trainlint": {...}}` or the bare table. None if nothing is ours. Raises UsageError."""
    table = sent.get("trainlint", sent) if isinstance(sent, dict) else None
    if not isinstance(table, dict) or (table is sent and table.keys().isdisjoint(_TEXTS + _LISTS)):
        return None
    given = {name: table[name] for name in _TEXTS + _LISTS if table.get(name)}
    for name, value in given.items():
        if name in _TEXTS and not isinstance(value, str):
            raise UsageError(f"the editor's `{name}` setting must be text")
        if name in _LISTS and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise UsageError(f"the editor's `{name}` setting must be a list of texts")
    return given


def settings_for(top: str, options: Options, workspace: Workspace) -> Settings:
    """For a folder or a lone file. Raises UsageError."""
    folder = top if workspace.is_dir(top) else os.path.dirname(top)
    given = {
        name: resolved(folder, value) if name in ("config", "python") else value for name, value in options.items()
    }
    return load_settings([top], given.pop("config", None), workspace).under(given)
