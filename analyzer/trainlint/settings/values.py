"""The settings as plain data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from trainlint.model import Severity, Span

OutputFormat: TypeAlias = Literal["full", "concise", "json", "github", "sarif"]


class UsageError(Exception):
    """A setting, option or baseline is wrong, so the check cannot be made."""

    def __init__(self, reason: str, span: Span | None = None) -> None:
        super().__init__(reason, span)
        self.reason, self.span = reason, span

    def __str__(self) -> str:
        if self.span is None:
            return self.reason
        position = "" if self.span == Span(self.span.path) else f":{self.span.line}:{self.span.column}"
        return f"{self.span.path}{position}: {self.reason}"


@dataclass(frozen=True)
class DeclaredRun:
    """One `[[runs]]` table: a `command`, or a `script` and `config` of which one may be left out."""

    cwd: str
    command: tuple[str, ...] = ()
    script: str | None = None
    config: str | None = None
    deepspeed: str | None = None
    accelerate_config: str | None = None
    gpu: str | None = None


@dataclass(frozen=True)
class Settings:
    """Paths are absolute. Patterns are relative to `root`, or without it to each checked project's folder."""

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    per_file_ignores: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    fail_on: Severity = "error"
    strict: bool = False
    target: tuple[str, ...] = ()
    python: str | None = None
    gpu: str | None = None
    baseline: str | None = None
    output_format: OutputFormat = "full"
    runs: tuple[DeclaredRun, ...] = ()
    deepspeed: str | None = None
    accelerate_config: str | None = None
    report_unused_suppressions: bool = False
    root: str | None = None
    source: str | None = None
    """The file that the settings came from."""
    places: Mapping[str, Span] = field(default_factory=dict)
    """Where that file spells each text value."""
    model_folders: Mapping[str, str] = field(default_factory=dict)

    def under(self, given: Mapping[str, Any]) -> Settings:
        """With what a command or an editor was `given`. Lists are added to, and the rest is replaced."""
        lists = {name: (*getattr(self, name), *given.get(name, ())) for name in ("ignore", "exclude", "target")}
        return replace(self, **{**given, **lists})

    def error(self, value: str, reason: str) -> UsageError:
        return UsageError(reason, self.places.get(value))


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """The end of a message that names the nearest choice, if one is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(typed, list(choices), n=1)
    return f"; did you mean `{nearest[0]}`?" if nearest else ""
