"""What the evaluated program sees of the world around it, and what it was seen to do to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from trainlint.model import Problem, Reason, Span, Versions
from trainlint.script.values import UNKNOWN, Value
from trainlint.sources.workspace import Workspace


@dataclass
class Process:
    workspace: Workspace
    cwd: str
    root: str
    versions: Versions
    argv: list[Value] | None
    """None where no launch command gives the arguments."""
    env: dict[str, Value] = field(default_factory=dict)
    """MISSING marks a variable that is known to be unset."""
    search_path: list[str] = field(default_factory=list)
    libraries: frozenset[str] = frozenset()
    """Packages that are modelled and never evaluated, even where the project holds their source."""
    flags_expected: bool = False
    """With no `argv`: the script is meant to be given flags, so its defaults are not known to hold."""
    vendored: Callable[[str, set[str]], str | None] = lambda name, members: None
    """The library class of which a project class with this name and these members is a copy."""
    written: dict[str, Value] = field(default_factory=dict)
    """Files that the run itself writes, with their content."""
    imported: dict[str, Reason] = field(default_factory=dict)
    """The outside packages that it imports."""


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


Event = Rejection | AbsentConfig | UnsetVariable | Problem
"""A Problem here is a file that the program needs and that does not parse."""

Listener = Callable[[Event], None]
