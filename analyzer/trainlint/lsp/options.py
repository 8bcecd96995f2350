"""The settings that an editor sends, over those of the project."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from trainlint.settings import Settings, UsageError, load_settings
from trainlint.sources.workspace import Workspace

_TEXTS = ("config", "python", "gpu")
_LISTS = ("target", "ignore")


@dataclass(frozen=True)
class Options:
    config: str = ""
    python: str = ""
    gpu: str = ""
    target: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    @staticmethod
    def parse(sent: object) -> Options | None:
        """From `{"trainlint": {...}}` or the bare table. None if nothing is ours. Raises UsageError."""
        table = sent.get("trainlint", sent) if isinstance(sent, dict) else None
        if not isinstance(table, dict) or (table is sent and table.keys().isdisjoint(_TEXTS + _LISTS)):
            return None
        given: dict[str, Any] = {name: table[name] for name in _TEXTS + _LISTS if table.get(name)}
        for name, value in given.items():
            if name in _TEXTS and not isinstance(value, str):
                raise UsageError(f"the editor's `{name}` setting must be text")
            if name in _LISTS and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
                raise UsageError(f"the editor's `{name}` setting must be a list of texts")
        given |= {name: tuple(given.get(name, ())) for name in _LISTS}
        return Options(**given)

    def settings_for(self, top: str, workspace: Workspace) -> Settings:
        """For a folder or a lone file. Raises UsageError."""
        folder = top if workspace.is_dir(top) else os.path.dirname(top)
        config, python = (_resolved(path, folder) for path in (self.config, self.python))
        settings = load_settings([top], config, workspace)
        return replace(
            settings,
            python=python or settings.python,
            gpu=self.gpu or settings.gpu,
            target=(*settings.target, *self.target),
            ignore=(*settings.ignore, *self.ignore),
        )


def _resolved(path: str, folder: str) -> str | None:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path))) if path else None
