"""The command that an image starts, by the Dockerfile reference. Only its last stage counts."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator

from trainlint.launch.carriers import Job
from trainlint.launch.carriers.embedded import export, extent, prepare, read_source, unquoted
from trainlint.model import Span
from trainlint.shell.chars import EMPTY, UNKNOWN, Chars, Source
from trainlint.shell.command import Command
from trainlint.shell.interpreter import Interpreter
from trainlint.shell.mounts import Mounts
from trainlint.shell.state import Variable
from trainlint.sources.workspace import Workspace

_CONTINUATION = r"\\[ \t]*\n(?:[ \t]*(?:#[^\n]*)?\n)*"
_INSTRUCTION = re.compile(
    r"""^[ \t]*([A-Za-z]+)[ \t]+([^\n]*?(?<=[ \t])<<-?["']?([A-Za-z_]\w*)(?s:.*?)(?:\n\3$|\Z)|"""
    rf"(?:{_CONTINUATION}|[^\n])*)",
    re.MULTILINE,
)
_WORD = r"""(?:"(?:[^"\\]|\\.)*"?|'[^']*'?|[^\s"'])+"""
_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)([^}]*)\})")


def jobs(path: str, workspace: Workspace, root: str) -> Iterator[Job]:
    source = read_source(workspace, path)

    def follow(shell: Interpreter) -> None:
        image = Image(shell, source)
        words = [*image.entrypoint, *image.command]
        if not image.holds_project:
            shell.doubt = "the image is not seen to hold the project's files"
        shell.start_program(words, extent(words, Span(path)))
        # `docker run` adds to an entry point, and a command that stops at its script is left for a job to complete.
        shell.forwards_arguments |= not image.command or any(map(_stops_at_script, shell.commands))

    yield Job(follow, is_elsewhere=True)


def _stops_at_script(command: Command) -> bool:
    *before, last = (field.text for field in command.fields)
    return last.endswith(".py") or before[-1:] == ["-m"]


class Image:
    """Leaves the shell as a container starts: in its folder, with its variables. `shell.start` is the build context."""

    def __init__(self, shell: Interpreter, source: Source | None) -> None:
        self._shell = shell
        self.mounts = shell.mounts = Mounts(shell)
        self.entrypoint: list[Chars] = []
        self.command: list[Chars] = []
        self.holds_project = False
        self._own_command: list[Chars] = []
        """An entry point drops the command that its stage inherited."""
        self._folder = "/"
        self._arguments: dict[str, Chars] = {}
        for name, text in _last_stage(source) if source else ():
            self._apply(name, text)
        self.mounts.enter(self._folder)

    def _apply(self, name: str, text: Chars) -> None:
        match name:
            case "ARG" | "ENV":
                self._define(text, is_exported=name == "ENV")
            case "WORKDIR":
                self._folder = os.path.join(self._folder, self._expanded(text).text)
            case "COPY" | "ADD":
                self._copy([self._expanded(word).text for word in self._listed(text) or text.find_all(_WORD)])
            case "RUN":
                self.mounts.enter(self._folder)
                prepare(self._shell, text)
            case "FROM":
                self._own_command = []
            case "CMD":
                self.command = self._own_command = self._program(text)
            case "ENTRYPOINT":
                self.entrypoint, self.command = self._program(text), self._own_command

    def _define(self, text: Chars, *, is_exported: bool) -> None:
        words = text.find_all(_WORD)
        pairs = [(word.text.partition("=")[0], word.slice((word.text + "=").index("=") + 1)) for word in words]
        if is_exported and words and "=" not in words[0].text:
            pairs = [(words[0].text, text.slice(len(words[0].text)).strip())]
        for name, value in pairs:
            if is_exported:
                export(self._shell, name, self._expanded(value))
            else:
                self._arguments[name] = self._expanded(value) if value.text else UNKNOWN

    def _expanded(self, word: Chars) -> Chars:
        word = word.slice(1, len(word.text) - 1) if re.fullmatch(r"""(["']).*\1""", word.text) else word
        parts, position = [], 0
        for match in _VARIABLE.finditer(word.text):
            name = match[1] or match[2]
            value = self._shell.state.variables.get(name, Variable()).items.get("0") or self._arguments.get(name)
            parts += [word.slice(position, match.start()), value if value and not match[3] else UNKNOWN]
            position = match.end()
        return Chars.join([*parts, word.slice(position)])

    def _copy(self, words: list[str]) -> None:
        *names, target = [word for word in words if not word.startswith("--")] or [""]
        shell, there = self._shell, os.path.join(self._folder, target)
        for name in () if any(word.startswith("--from") for word in words) else names:
            path = os.path.normpath(os.path.join(shell.start, re.sub(r"[^/]*\*[^/]*$", "", name).lstrip("/")))
            is_there = shell.in_project(path) and shell.workspace.exists(path)
            shell.paths_found.append(is_there)
            if is_there:
                is_into = shell.workspace.is_file(path) and (target.endswith(("/", ".")) or self._is_folder(there))
                self.mounts.add(os.path.join(there, os.path.basename(path)) if is_into else there, path)
                self.holds_project |= shell.workspace.is_dir(path) or path.endswith((".py", ".sh", ".yaml", ".yml"))

    def _is_folder(self, there: str) -> bool:
        return there == self._folder or self._shell.workspace.is_dir(self.mounts.find(there) or "")

    def _program(self, text: Chars) -> list[Chars]:
        listed = self._listed(text)
        return [Chars.of("sh"), Chars.of("-c"), text] if listed is None else listed

    def _listed(self, text: Chars) -> list[Chars] | None:
        """The words of the JSON form."""
        try:
            values = json.loads(text.text) if text.text.startswith("[") else None
        except (ValueError, RecursionError):
            return None
        if values is None or not all(isinstance(value, str) for value in values):
            return None
        places = (text.slice(*match.span(1)).place for match in _STRING.finditer(text.text))
        return [unquoted(value, *place) if place else EMPTY for value, place in zip(values, places, strict=False)]


def _last_stage(source: Source) -> list[tuple[str, Chars]]:
    """Its instructions, after those of the stages that it is built on."""
    code = Chars.from_source(source)
    stages: dict[str, list[tuple[str, Chars]]] = {}
    stage = first = list[tuple[str, Chars]]()
    for match in _INSTRUCTION.finditer(code.text):
        name, text = match[1].upper(), code.slice(*match.span(2))
        if name == "FROM":
            words = [word for word in text.text.lower().split() if not word.startswith("--")] or [""]
            stage = stages[words[-1]] = [*stages.get(words[0], first), (name, text)]
        elif not match[3]:
            stage.append((name, text.replace(_CONTINUATION, EMPTY).strip()))
    return stage
