"""Step into the libraries' functions, in a way that tells their exceptions from ours."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

confinement: Any = importlib.import_module("trainlint_confinement")  # Fails in a process that is not confined.
on_import: Callable[[str, Callable[[Any], object]], None] = confinement.patching.on_import
_LIBRARY = re.compile(r"/(trainlint|transformers|accelerate|deepspeed|peft|trl|llamafactory|axolotl|swift)(?=/)")
_F = TypeVar("_F", bound=Callable[..., Any])


@functools.cache
def in_project(path: str) -> bool:
    """Model code that transformers has copied to its cache is the user's too; a library's clone is not."""
    is_library = any(os.path.isfile(f"{path[: found.end()]}/__init__.py") for found in _LIBRARY.finditer(path))
    is_source = not is_library and os.path.isfile(path)
    return is_source and ("/transformers_modules/" in path or confinement.notes.in_project(path))


def for_the_job(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that the job asked for. An exception from any other call of ours is not held against the job."""
    return function(*args, **kwargs)


def replace(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` takes the original, and then the call's arguments. A name that this release lacks is passed over."""
    if (declared := inspect.getattr_static(owner, name, None)) is None:
        return
    kind = type(declared) if isinstance(declared, (classmethod, staticmethod)) else None
    function = declared.__func__ if kind else declared
    original = functools.wraps(function)(functools.partial(for_the_job, function))

    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, kind(replacement) if kind else replacement)


def around(modules: str, names: str) -> Callable[[_F], _F]:
    """Send calls of `names`, such as "load Model.save", through the function, once their module is imported."""

    def register(function: _F) -> _F:
        def patch(module: Any) -> None:
            for dotted in names.split():
                owner, _, name = dotted.rpartition(".")
                if holder := getattr(module, owner, None) if owner else module:
                    replace(holder, name, function)

        for module in modules.split():
            on_import(module, patch)
        return function

    return register


def answer(modules: str, names: str, value: Any) -> None:
    around(modules, names)(lambda *args, **kwargs: value)


def named(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    bound: inspect.BoundArguments = for_the_job(inspect.signature(original).bind, *args, **kwargs)
    return bound
