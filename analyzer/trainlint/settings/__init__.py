"""Settings, from `trainlint.toml` or `[tool.trainlint]` in `pyproject.toml`."""

from trainlint.settings.loading import load_settings
from trainlint.settings.values import DeclaredRun, OutputFormat, Settings, UsageError, suggestion

__all__ = ["DeclaredRun", "OutputFormat", "Settings", "UsageError", "load_settings", "suggestion"]
