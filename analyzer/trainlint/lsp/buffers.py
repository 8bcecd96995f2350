"""The editor's open files, and which text of each is analysed.

A half-typed file is analysed as it was when it last parsed, so its findings, and those that it causes elsewhere, stay.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from trainlint.lsp.line_edit import LineEdit
from trainlint.model import Problem
from trainlint.sources.discovery import kind_of
from trainlint.sources.documents import read_document
from trainlint.sources.notebook import read_notebook
from trainlint.sources.python import read_module
from trainlint.sources.shell.parser import parse
from trainlint.sources.text import Text, decode
from trainlint.sources.workspace import Unreadable, Workspace


@dataclass(frozen=True)
class Buffer:
    uri: str
    version: int
    text: Text


@dataclass(frozen=True)
class Held:
    """The earlier text that stands in for a buffer which does not parse."""

    problem: Problem
    edit: LineEdit
    """From the earlier text to the buffer."""


class Buffers:
    """Keeps `workspace.overlay` in step with the editor."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.open: Mapping[str, Buffer] = {}
        self.held: dict[str, Held] = {}
        self._parsed: dict[str, bytes] = {}
        self._were_on_disk: set[str] = set()

    def update(self, buffers: Mapping[str, Buffer]) -> None:
        for path in self.open.keys() - buffers.keys():
            self._drop(path)
            self._were_on_disk.discard(path)
        for path, buffer in buffers.items():
            if os.path.exists(path):
                self._were_on_disk.add(path)
            elif path in self._were_on_disk:
                # The file was deleted under its open tab, and a run would not find it.
                self._drop(path)
                continue
            if self.open.get(path) is not buffer or path not in self.workspace.overlay:
                self._load(buffer.text)
        self.open = buffers

    def _drop(self, path: str) -> None:
        for table in (self.workspace.overlay, self.held, self._parsed):
            table.pop(path, None)

    def _load(self, text: Text) -> None:
        path, saved = text.path, saved_content(text.path)
        content = self.workspace.overlay[path] = _as_saved(text, saved)
        self.held.pop(path, None)
        problem = syntax_problem(path, self.workspace)
        if problem is None:
            self._parsed[path] = content
            return
        if path not in self._parsed and saved and not syntax_problem(path, self.workspace.with_overlay({path: saved})):
            self._parsed[path] = saved
        if path in self._parsed:
            self.workspace.overlay[path] = self._parsed[path]
            self.held[path] = Held(problem, LineEdit.between(decode(path, self._parsed[path]), text))


def syntax_problem(path: str, workspace: Workspace) -> Problem | None:
    try:
        match kind_of(path):
            case "python":
                return read_module(workspace, path).syntax_problem()
            case "config":
                return read_document(workspace, path).problem
            case "notebook":
                read_notebook(workspace, path)
            case "shell":
                # CRLF line ends are a fault for a rule to report, and no sign of a half-typed script.
                text = Text(path, workspace.parsed(path, decode).content.replace("\r\n", "\n"))
                if error := parse(text.content).error:
                    return Problem(text.span(error.offset, error.offset), error.reason)
    except Unreadable as error:
        return error.problem
    return None


def saved_content(path: str) -> bytes:
    try:
        return Workspace().read_bytes(path)
    except Unreadable:
        return b""


def _as_saved(text: Text, saved: bytes) -> bytes:
    """In the file's own encoding, with its byte order mark: editors hide both, and either can stop a config loading."""
    try:
        content = decode(text.path, saved).encode(text.content)
        if decode(text.path, content).content == text.content:
            return content
    except ValueError:
        pass
    return text.content.encode(errors="replace")
