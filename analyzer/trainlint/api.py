"""`trainlint.check()`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TypeAlias

from trainlint.engine import Checker, Report
from trainlint.masking import masked
from trainlint.settings import Settings, load_settings

PathLike: TypeAlias = str | os.PathLike[str]


def check(
    paths: PathLike | Sequence[PathLike] = (), *, command: Sequence[str] = (), settings: Settings | None = None
) -> Report:
    """Lint files and folders, or a launch command, as `trainlint check` does. Nothing is printed or cached.

    `settings` default to the project's own. Raises `trainlint.settings.UsageError` if they are wrong.
    """
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    settings = settings or load_settings(names)
    report = Checker(settings).check(names, command)
    shown: Report = masked(report.strictly() if settings.strict else report)
    return shown
