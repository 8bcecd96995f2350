"""Where the project's files lie on another machine or in an image."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from trainlint.shell.chars import UNKNOWN, Chars

if TYPE_CHECKING:
    from trainlint.shell.interpreter import Interpreter

HOME = Chars.of("~")
"""Stands for the home folder there, until a path is translated."""
_PATH = re.compile(r"(?:[-\w.]+=)?([\w~./][\w./@+-]*)")


class Mounts:
    def __init__(self, shell: Interpreter) -> None:
        self._shell = shell
        self._places: list[tuple[str, str]] = []
        self._folder = ("/", "")
        """The working directory there, and the one that stands for it here."""

    def add(self, there: str, here: str) -> None:
        self._places.insert(0, (os.path.normpath(there), here))

    def enter(self, there: str) -> None:
        state, here = self._shell.state, self.find(there)
        state.cwd, state.cwd_known = here or self._shell.start, here is not None
        self._folder = (there, state.cwd)

    def find(self, there: str) -> str | None:
        """The project's own file or folder. A later copy hides an earlier one."""
        there = os.path.normpath(there)
        for top, here in self._places:
            if there == top or there.startswith(top.rstrip("/") + "/"):
                path = os.path.normpath(os.path.join(here, there[len(top) :].lstrip("/")))
                if self._shell.workspace.exists(path):
                    return path
        return None

    def translate(self, field: Chars) -> Chars:
        """A word that names one of the project's files as it lies there, with its path here."""
        match, shell = _PATH.fullmatch(field.text), self._shell
        if not match or shell.in_project(name := match[1]):
            return field
        if name.startswith(("/", "~")):
            path = self.find(name)
            if name.endswith((".py", ".sh")):
                path = path or self._guess(name)
                shell.paths_found.append(path is not None)
        else:
            is_path = shell.state.cwd == self._folder[1] and ("/" in name or "." in name)
            path = self.find(os.path.join(self._folder[0], name)) if is_path else None
        if path is None or path == shell.state.path(Chars.of(name)):
            return field.replace("~", UNKNOWN)
        return field.slice(0, match.start(1)) + Chars.of(path).seen_at(field.slice(match.start(1)).place)

    def _guess(self, there: str) -> str | None:
        """Nothing says how the script got there, but its path ends like one of the project's."""
        shell, parts = self._shell, there.split("/")
        for count in range(1, len(parts)):
            if shell.workspace.is_file(path := os.path.join(shell.start, *parts[count:])):
                self.add("/".join(parts[:count]) or "/", shell.start)
                if count > 2:  # A folder such as /workspace is as likely to hold the project as the working one is.
                    shell.doubt = f"{there} is only presumed to be the project's {'/'.join(parts[count:])}"
                return path
        return None
