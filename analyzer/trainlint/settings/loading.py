"""Finds the settings file and reads it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from trainlint.model import Span
from trainlint.settings.values import DeclaredRun, Settings, UsageError
from trainlint.sources.ignores import folders_up, spelt_above
from trainlint.sources.pasted import pasted_cause
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace

_OUR_TABLE = re.compile(rb"""^[ \t]*(?:\[+[ \t]*)?(?:["']?tool["']?[ \t]*\.[ \t]*)?["']?trainlint\b""", re.MULTILINE)
_STRING = re.compile(r""""([^"\n]*)"|'([^'\n]*)'""")


def load_settings(paths: Sequence[str] = (), config: str | None = None, workspace: Workspace | None = None) -> Settings:
    """The settings in `config`, or else in the nearest file at or above the folder that holds all of `paths`."""
    workspace = workspace or Workspace()
    start = os.path.commonpath([os.path.abspath(path) for path in paths or ["."]])
    nearest = (
        os.path.join(above, name) for above in folders_up(start) for name in ("trainlint.toml", "pyproject.toml")
    )
    folder, name = os.path.split(os.path.abspath(config or ""))
    for path in [os.path.join(spelt_above(folder, start), name)] if config else filter(workspace.is_file, nearest):
        try:
            content = workspace.read_bytes(path)
        except Unreadable as error:
            raise UsageError(error.problem.reason, error.problem.span) from None
        shared = os.path.basename(path) == "pyproject.toml"
        if shared and not _OUR_TABLE.search(content):
            continue
        text = decode(path, content)
        table = _parse(text)
        if shared:
            tools = table.get("tool")
            if not isinstance(tools, dict) or "trainlint" not in tools:
                continue
            table = tools["trainlint"]
        return _settings(table, text)
    return Settings()


def _parse(text: Text) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    for offset in text.odd_bytes():
        line, column = text.position(offset)
        if "#" not in _STRING.sub("", text.line(line)[:column]):
            raise UsageError("not valid TOML: the text is not UTF-8", text.span(offset, offset))
    try:
        return tomllib.loads(text.readable)
    except RecursionError:
        raise UsageError("not valid TOML: nested too deeply", Span(text.path)) from None
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        line, column = map(int, re.findall(r"\d+", place) or text.position(len(text.content)))
        offset = text.offset(line, column)
        if text.content.startswith("\r", offset) and not text.content.startswith("\r\n", offset):
            cause = "lines must end in LF or CRLF, not in CR alone"
        cause = pasted_cause(text, offset) or cause
        raise UsageError(f"not valid TOML: {cause}", Span(text.path, line, column, line, column)) from None


def _settings(table: dict[str, Any], text: Text) -> Settings:
    from trainlint.settings.validation import table_start, validate

    validate(table, text)
    root = os.path.dirname(text.path)
    strings = reversed(list(_STRING.finditer(text.content, table_start(text))))
    return Settings(
        select=tuple(table.get("select", ())),
        ignore=tuple(table.get("ignore", ())),
        exclude=tuple(table.get("exclude", ())),
        per_file_ignores={pattern: tuple(rules) for pattern, rules in table.get("per-file-ignores", {}).items()},
        fail_on=table.get("fail-on", "error"),
        strict=table.get("strict", False),
        target=tuple(table.get("target", ())),
        python=resolved(root, table.get("python")),
        gpu=table.get("gpu"),
        model_folders={name: resolved(root, path) or root for name, path in table.get("model-folders", {}).items()},
        baseline=resolved(root, table.get("baseline")),
        output_format=table.get("output-format", "full"),
        runs=tuple(_declared_run(run, root, text) for run in table.get("runs", ())),
        root=root,
        source=text.path,
        places={match[1] or match[2] or "": text.span(*match.span()) for match in strings},
    )


def _declared_run(table: dict[str, str], root: str, text: Text) -> DeclaredRun:
    import shlex

    try:
        command = tuple(shlex.split(table.get("command", "")))
    except ValueError as error:
        start = max(text.content.find(table["command"][:20]), 0)
        raise UsageError(f"`command` cannot be split: {str(error).lower()}", text.span(start, start)) from None
    files = (resolved(root, table.get(key)) for key in ("script", "config", "deepspeed", "accelerate-config"))
    script, config, deepspeed, accelerate = files
    cwd = resolved(root, table.get("cwd")) or root
    return DeclaredRun(cwd, command, script, config, deepspeed, accelerate, table.get("gpu"))


def resolved(root: str, path: str | None) -> str | None:
    return os.path.normpath(os.path.join(root, os.path.expanduser(path))) if path else None
