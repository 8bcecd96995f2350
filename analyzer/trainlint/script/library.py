"""How the evaluator hands outside names to the code that models them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar, cast

from trainlint.script.values import NONE, Call, Value

if TYPE_CHECKING:
    from trainlint.script.objects import Instance

Context = TypeVar("Context")
Handler = TypeVar("Handler")
Registered = TypeVar("Registered", bound=Callable[..., object])


class Library(Protocol):
    """Each method gets a dotted name, and answers None where it does not know that name."""

    def call(self, name: str, call: Call) -> Value | None: ...

    def get(self, name: str) -> Value | None: ...

    def knows(self, name: str) -> bool: ...

    def allocate(self, name: str) -> Instance | None:
        """A blank instance of the class, for a call of it or of a project class that derives from it."""


class Names(Generic[Handler]):
    """Handlers by name, registered with a decorator.

    `torch.cat` matches exactly. `peft:LoraConfig` matches that ending anywhere in the package, since libraries
    export one thing by many paths. A pattern that starts with `^` is a regular expression.
    """

    def __init__(self) -> None:
        self._named: dict[str, Handler] = {}
        self._patterns: list[tuple[str, Handler]] = []
        self.find = cache(self._search)

    def __call__(self, *patterns: str) -> Callable[[Registered], Registered]:
        def register(function: Registered) -> Registered:
            handler = cast(Handler, function)
            self.find.cache_clear()
            _first.cache_clear()
            for pattern in patterns:
                if pattern.startswith("^"):
                    self._patterns.append((pattern, handler))
                else:
                    self._named[pattern] = handler
            return function

        return register

    def _search(self, name: str) -> Handler | None:
        package, *parts = name.split(".")
        for key in (name, f"{package}:{'.'.join(parts[-2:])}", f"{package}:{'.'.join(parts[-1:])}"):
            if key in self._named:
                return self._named[key]
        return next(
            (
                handler
                for pattern, handler in self._patterns
                if _may_match(pattern, package) and re.match(pattern, name)
            ),
            None,
        )


def _may_match(pattern: str, package: str) -> bool:
    """Spares compiling the patterns of packages that a script never uses."""
    head = pattern[1:].partition("\\.")[0]
    return head == package or not head.isidentifier()


class Table(Generic[Context]):
    """The functions, values and classes of one library. Handlers get a context, and the name that matched."""

    def __init__(self) -> None:
        self.function: Names[Callable[[Context, Call, str], Value | None]] = Names()
        self.value: Names[Callable[[Context, str], Value | None]] = Names()
        self.class_: Names[Callable[[Context, str], Instance | None]] = Names()


class _Handlers(NamedTuple):
    function: Any
    value: Any
    class_: Any


@cache
def _first(tables: tuple[Table[Any], ...], name: str) -> _Handlers:
    found = ([names.find(name) for names in (table.function, table.value, table.class_)] for table in tables)
    return _Handlers(*(next(filter(None, handlers), None) for handlers in zip(*found, strict=True)))


class TableLibrary(Generic[Context]):
    """A `Library` made of tables; the first that knows a name answers."""

    def __init__(self, context: Context, tables: Sequence[Table[Context]]) -> None:
        self.context = context
        self._handlers = partial(_first, tuple(tables))

    def call(self, name: str, call: Call) -> Value | None:
        handler = self._handlers(name).function
        return (handler(self.context, call, name) or NONE) if handler else None

    def get(self, name: str) -> Value | None:
        handler = self._handlers(name).value
        return handler(self.context, name) if handler else None

    def allocate(self, name: str) -> Instance | None:
        handler = self._handlers(name).class_
        return handler(self.context, name) if handler else None

    def knows(self, name: str) -> bool:
        return any(self._handlers(name))
