"""Replace a library's functions as soon as it is imported."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

Around = Callable[..., Any]  # takes the original, and then the call's arguments


class Replacement:
    """Stands for a built-in function or a native class. Unlike a Python function, it is never bound as a method."""

    def __init__(self, original: Any, around: Around) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._around = original, around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> str:
        return str(self._original.__name__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, self._original)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._original,)

    def __or__(self, other: Any) -> Any:
        return self._original | other

    def __ror__(self, other: Any) -> Any:
        return other | self._original


def replace_everywhere(replacements: dict[Any, Any]) -> None:
    """Also reaches the modules, classes and default arguments that already hold an original."""
    by_identity = {id(original): new for original, new in replacements.items()}
    for owner in gc.get_objects():
        if type(owner) is types.FunctionType:
            if owner.__defaults__:
                owner.__defaults__ = tuple(by_identity.get(id(value), value) for value in owner.__defaults__)
            if defaults := owner.__kwdefaults__:
                owner.__kwdefaults__ = {name: by_identity.get(id(value), value) for name, value in defaults.items()}
        elif issubclass(type(owner), (type, types.ModuleType)):
            for name, value in list(vars(owner).items()):
                if new := by_identity.get(id(value.__func__ if type(value) is staticmethod else value)):
                    setattr(owner, name, new)


def _wrap(module: types.ModuleType, dotted: str, around: Around) -> None:
    *owners, name = dotted.split(".")
    try:
        owner: Any = functools.reduce(getattr, owners, module)
        original = getattr(owner, name)
    except AttributeError:
        return  # not in this version of the library

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if not isinstance(owner, type):
        setattr(owner, name, function if isinstance(original, types.FunctionType) else Replacement(original, around))
        return
    declared = next(vars(base)[name] for base in owner.__mro__ if name in vars(base))
    unbound = isinstance(declared, (staticmethod, classmethod)) or isinstance(original, types.BuiltinFunctionType)
    setattr(owner, name, staticmethod(function) if unbound else function)


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _waiting[name]:
            action(sys.modules.get(name, module))


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()  # another hook of this kind may ask us back

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec: Any = next(filter(None, specs), None)
        finally:
            self._asking.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


_waiting: dict[str, list[Callable[[Any], object]]] = {}


def on_import(module: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module once it has been executed."""
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(module, []).append(action)
    if module in sys.modules:
        action(sys.modules[module])


def wrap(module: str, names: str, around: Around) -> None:
    """Send calls of each of `names`, such as "load Model.save", through `around`."""
    for dotted in names.split():
        on_import(module, functools.partial(_wrap, dotted=dotted, around=around))
