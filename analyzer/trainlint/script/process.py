"""What the evaluated program sees of the world around it, and what it was seen to do to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trainlint.model import Span, Versions
from trainlint.script.values import MISSING, UNKNOWN, Const, Hidden, Obj, Value, constant, options, or_else
from trainlint.sources.workspace import Workspace

CWD = Hidden("the folder that the program has changed to")
VERSIONS = Hidden("the versions as a framework narrows them")
ON_PATH = Hidden("with a folder: it was added to `sys.path`")
IMPORTED = Hidden("with an outside package: the line that imports it")
WRITTEN = Hidden("with a path: what the run has written there")


@dataclass(frozen=True)
class Process:
    """The fields are as the process starts. What the program changes is in `changes`, under the keys above."""

    workspace: Workspace
    started_in: str
    root: str
    installed: Versions
    argv: Sequence[Value] | None
    """None where no launch command gives the arguments."""
    env: Mapping[str, Value] = field(default_factory=dict)
    """MISSING marks a variable that is known to be unset."""
    python_path: Sequence[str] = ()
    libraries: frozenset[str] = frozenset()
    """Packages that are modelled and never evaluated, even where the project holds their source."""
    flags_expected: bool = False
    """With no `argv`: the script is meant to be given flags, so its defaults are not known to hold."""
    vendored: Callable[[str, set[str]], str | None] = lambda name, members: None
    """The library class of which a project class with this name and these members is a copy."""
    patchers: frozenset[str] = frozenset()
    """Packages that rewrite other libraries, so that even an import which may fail has to be remembered."""
    rank: int = 0
    local_rank: int = 0
    has_peer: bool = False
    """It is compared with another rank, so there are taken to be two where the files do not say."""
    changes: Obj = field(default_factory=Obj)

    @property
    def cwd(self) -> Value:
        return or_else(self.changes[CWD], Const(self.started_in))

    @property
    def versions(self) -> Versions:
        return constant(self.changes[VERSIONS]) or self.installed

    @property
    def search_path(self) -> list[str]:
        return [*self.python_path, *self.under(ON_PATH)]

    @property
    def imported(self) -> dict[str, Value]:
        return self.under(IMPORTED)

    def written(self, path: str | None) -> Value:
        return self.changes[WRITTEN, path] if path else MISSING

    def resolve(self, path: str) -> str | None:
        """The absolute path. Of several working directories that one counts which has it, as the others fail."""
        folders = [os.sep] if os.path.isabs(path) else [constant(folder) for folder in options(self.cwd)]
        if None in folders:
            return None
        paths = {os.path.normpath(os.path.join(folder, path)) for folder in folders}
        paths = set(filter(self.workspace.exists, paths)) if len(paths) > 1 else paths
        return paths.pop() if len(paths) == 1 else None

    def under(self, purpose: Hidden) -> dict[str, Value]:
        return {key[1]: value for key, value in self.changes.slots.items() if type(key) is tuple and key[0] is purpose}


@dataclass(frozen=True)
class Rejection:
    """A command-line word or config key that a parser refuses."""

    name: str
    span: Span | None
    parser: str
    parser_span: Span | None
    accepted: tuple[str, ...]
    certain: bool
    value: Value = UNKNOWN
    """What was given."""
    error: str = ""
    """Set where the value is refused and not the name: what the parser says."""


@dataclass(frozen=True)
class AbsentConfig:
    path: str
    role: str
    named: Value


@dataclass(frozen=True)
class UnsetVariable:
    """The program indexes `os.environ` with a name that is known to be unset."""

    name: str
    span: Span
