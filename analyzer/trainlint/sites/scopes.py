"""Scopes, and which bindings of a name reach a position."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from trainlint.model import Reason
from trainlint.sources.python import last_name
from trainlint.sources.python.outline import Cut

if TYPE_CHECKING:
    from trainlint.sites.loading import FileScopes

Position: TypeAlias = tuple[int, int]
Range: TypeAlias = tuple[Position, Position]
Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Kind: TypeAlias = Literal["value", "item", "import", "definition", "parameter", "opaque"]

END: Position = (1 << 60, 0)
MAX_REMEMBERED_EXPRESSIONS = 4_096


def start_of(node: Any) -> Position:
    return node.lineno, node.col_offset


def end_of(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset


def leaves(block: list[ast.stmt]) -> bool:
    """Whether control never gets past the end of a block."""
    return bool(block) and isinstance(block[-1], ast.Return | ast.Raise | ast.Continue)


@dataclass(slots=True, eq=False)
class Block:
    """Where a statement stands: an arm of a branch, a loop's body, a comprehension, or the scope itself."""

    extent: Range = ((0, 0), END)
    unreachable: tuple[Range, ...] = ()
    """Where control cannot get from here: the other arms, and whatever follows a `return`."""

    def holds(self, position: Position) -> bool:
        return self.extent[0] <= position <= self.extent[1]

    def leads_to(self, position: Position) -> bool:
        return not any(start < position <= end for start, end in self.unreachable)


@dataclass(slots=True, eq=False)
class Binding:
    """A name, or an attribute of `owner`, getting `value` or its item number `index`."""

    name: str
    kind: Kind
    node: ast.AST
    scope: Scope
    block: Block
    since: Position
    value: ast.expr | None = None
    index: int = 0
    owner: ast.expr | None = None
    imported: str = ""
    """The dotted name, with leading dots for a relative import."""
    passed: tuple[tuple[ast.expr, Scope], ...] = ()
    """For a parameter, the arguments that hand it a kernel."""


@dataclass(eq=False)
class Scope:
    file: FileScopes
    parent: Scope | None = None
    node: Function | ast.ClassDef | None = None
    cuts: list[Cut] = field(default_factory=list)
    """The outline of a module or class, whose pieces are loaded on demand."""
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    returns: list[ast.expr] = field(default_factory=list)
    outer_names: dict[str, Scope] = field(default_factory=dict)
    """The names declared `global` or `nonlocal`."""

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "")

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @property
    def parameters(self) -> list[str]:
        """Those that can be passed by position."""
        arguments = self.node.args if isinstance(self.node, Function) else None
        return [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)] if arguments else []

    def reason(self, text: str, node: ast.AST) -> Reason:
        return Reason(text, self.file.module.span(node))

    def named(self, name: str) -> list[Binding]:
        """This scope's own bindings of a name, in source order."""
        if self.cuts:
            self.file.load_name(self, name)
        return sorted(self.bindings.get(name, ()), key=attrgetter("since"))

    def reaching(self, name: str, position: Position) -> list[Binding]:
        """The bindings that a name may have at a position, the latest first."""
        own = self.named(name)
        found = []
        for binding in reversed(own):
            if binding.scope is not self:
                found.append(binding)
            elif binding.since <= position and binding.block.leads_to(position):
                found.append(binding)
                if binding.block.holds(position):
                    return found + [other for other in own if other.scope is not self and other not in found]
        is_local = isinstance(self.node, Function) and any(binding.block.leads_to(END) for binding in own)
        return found if found or is_local else self._inherited(name)

    def _inherited(self, name: str) -> list[Binding]:
        outer = self.parent
        while outer and outer.is_class:
            outer = outer.parent
        if outer is None:
            return []
        # A function may be called at any time, so it sees what a name ends up as.
        early = self.is_class or isinstance(outer.node, Function)
        return (outer.reaching(name, start_of(self.node)) if early else []) or outer.reaching(name, END)


def word(name: str) -> str:
    """A pattern for a whole name. It starts with the name itself, which makes the search many times faster."""
    escaped = re.escape(name)
    return rf"{escaped}(?<!\w{escaped})\b"


@lru_cache(maxsize=MAX_REMEMBERED_EXPRESSIONS)
def last_names_in(node: ast.expr) -> frozenset[str]:
    """With the strings, for `getattr`. Remembered, since an edit leaves most of a file's functions as they were."""
    return frozenset(str(part.value) if type(part) is ast.Constant else last_name(part) for part in ast.walk(node))
