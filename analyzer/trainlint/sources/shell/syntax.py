"""The statements of a script."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from trainlint.sources.shell.lexer import Token
from trainlint.sources.shell.limits import ScriptError


@dataclass(frozen=True, slots=True)
class Simple:
    words: tuple[Token, ...]
    redirects: tuple[Token, ...]
    tokens: list[Token]
    """All tokens of the script. Those from `following` on come after this command."""
    following: int


@dataclass(frozen=True, slots=True)
class Block:
    statements: tuple[Statement, ...] = ()
    subshell: bool = False
    redirects: tuple[Token, ...] = ()


@dataclass(frozen=True, slots=True)
class Pipeline:
    stages: tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Chain:
    """Commands joined by `&&` and `||`. Each of `rest` runs if the status so far is the given one."""

    first: Statement
    rest: tuple[tuple[bool, Statement], ...]


@dataclass(frozen=True, slots=True)
class Not:
    statement: Statement


@dataclass(frozen=True, slots=True)
class If:
    condition: Statement
    then: Statement
    otherwise: Statement


@dataclass(frozen=True, slots=True)
class Case:
    subject: Token
    arms: tuple[tuple[tuple[Token, ...], Block], ...]


@dataclass(frozen=True, slots=True)
class For:
    variable: Token
    """A name, or the whole `((start; condition; step))`."""
    items: tuple[Token, ...] | None
    body: Block


@dataclass(frozen=True, slots=True)
class While:
    condition: Statement
    body: Block


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    body: Statement


Statement: TypeAlias = Simple | Block | Pipeline | Chain | Not | If | Case | For | While | Function


def simple_commands(statement: Statement) -> Iterator[Simple]:
    """Those that can change this shell's variables."""
    inner: tuple[Statement, ...] = ()
    match statement:
        case Simple():
            yield statement
        case Block(subshell=False):
            inner = statement.statements
        case Chain():
            inner = (statement.first, *(link for _, link in statement.rest))
        case If():
            inner = (statement.then, statement.otherwise)
        case Case():
            inner = tuple(body for _, body in statement.arms)
        case For() | While():
            inner = (statement.body,)
    for one in inner:
        yield from simple_commands(one)


@dataclass(frozen=True, slots=True)
class Script:
    body: Block
    """As in bash, the statements before a syntax error still run."""
    error: ScriptError | None = None
    lost_from: int = 0
    """The offset from which bash runs nothing, if the error is certain."""
