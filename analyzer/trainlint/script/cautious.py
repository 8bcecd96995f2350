"""A second opinion on an exception, from an evaluator that assumes nothing in the run's favour or against it.

The ordinary one takes defaults to hold, a `try` to succeed, one turn to stand for a loop, and outside code to leave
its arguments alone. That finds what a run is like, but any of these can lead it to an exception that never happens.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from trainlint.script.containers import Dict, List
from trainlint.script.evaluator import PERHAPS_ANYTHING, Evaluator, OutOfSteps, usable
from trainlint.script.functions import Frame, Function, Partial, Scope
from trainlint.script.imports import ProjectModule
from trainlint.script.objects import Class, Instance, Record, Super
from trainlint.script.process import Process
from trainlint.script.stdlib.argparse import Parser
from trainlint.script.stdlib.system import Environment
from trainlint.script.values import (
    MISSING,
    NONE,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    Either,
    External,
    Items,
    Native,
    Obj,
    Unknown,
    Value,
    constant,
    each,
    options,
)

_FROM_THE_LAUNCH = r"\b(get_|global_)?rank$|main_process|process_(zero|index)|world_size|num_processes|available$"
"""Of the libraries' answers, those that their models know and do not just suppose."""
_APPROXIMATED = r"^(builtins\.(next|set|frozenset)$|os\.path\.(exists|isfile|isdir)$|addict\.|box\.)"
_IMPORTS_UNSEEN = r"import_module$|__import__$|spec_from_|^(runpy|pkgutil|imp)\."
_REFLECTS = r"^(sys\.(modules|meta_path|path_hooks)|builtins\.__dict__|gettext\.install)"
_CHANGES_PATH = r"^(sys\.path\.(?!append|insert)|site\.)"
_TO_FILL_IN = re.compile(
    r"^\s*$|^[^-]*(path[/_ -](to|of)\b|path_to_|your|xxx|todo|<.*>|\.\.\.)|^\?+$|^path$", re.IGNORECASE
)
"""In a value that whoever runs the command is meant to replace."""
_MAY_BE_SKIPPED = "it may not be evaluated"
_WITH_A_TEST = (ast.If, ast.While, ast.Assert)
_TESTING = frozenset({ast.BoolOp, ast.UnaryOp, ast.IfExp, ast.Compare})
_UNSETTLED = (External, Dict, List)
_SETTLED = frozenset({Const, Unknown, Items})


class Cautious(Evaluator):
    cautious = True

    def __init__(self, process: Process, later: Collection[ast.AST] = (), only_decided: bool = False) -> None:
        """`later` are the functions that the run first calls behind all that is in question.

        With `only_decided`, nothing that it meets on an undecided path will count.
        """
        argv = process.argv and [*process.argv[:1], *map(_unless_placeholder, process.argv[1:])]
        env = {name: _unless_placeholder(value) for name, value in process.env.items()}
        super().__init__(replace(process, argv=argv, env=env, flags_expected=True))
        self.environment.assumes_defaults = False
        self.volatile: set[str] = set()
        self.reflects = False
        self._tests: set[ast.AST] = set()
        """Expressions of which only the truth counts."""
        self._repeating = False
        self._later, self._only_decided = later, only_decided

    def trusts(self, owner: Value, name: str = "") -> bool:
        if isinstance(owner, Scope | ProjectModule) and (self.reflects or f"builtins.{name}" in self.patches.slots):
            return False
        return (
            (not isinstance(owner, Scope) or owner.globals.fully_known)
            and owner.fully_known
            and name not in self.volatile
        )

    def perhaps(self, action: Callable[[], Value | None]) -> Value:
        results: list[Value] = []
        self.paths.branch([lambda: results.append(action() or NONE), lambda: None], _MAY_BE_SKIPPED)
        return results[0] if results else UNKNOWN

    def other_turns(self, since: tuple[int, int], turn: Callable[[], None]) -> None:
        """What one turn changed may end up as anything, and with that another turn may take other arms."""
        self._widen(since)
        if not self._repeating:
            self._repeating = True
            try:
                self.perhaps(turn)
            finally:
                self._repeating = False
            self._widen(since)

    def _widen(self, since: tuple[int, int]) -> None:
        for (owner, key), value in self.paths.changes(*since).items():
            if isinstance(owner, Dict | List):
                owner.expose()
            elif isinstance(owner, Scope | Instance) and isinstance(key, str) and not isinstance(value, Obj):
                self.write(owner, key, each(value, lambda one: UNKNOWN if isinstance(one, Const | Items) else one))

    def execute(self, body: Sequence[ast.stmt], frame: Frame) -> None:
        is_past = frame.function is not None and frame.function.node in self._later
        if is_past and not (self.paths.conditions or self.loops) and self.is_decided:
            raise OutOfSteps  # The first evaluation came this way too, so nothing is left to confirm.
        if self._only_decided and self.may_have_ended and not self.paths.conditions:
            raise OutOfSteps  # No later line is decided.
        for node in body:
            if isinstance(node, _WITH_A_TEST):
                self._tests.add(node.test)
        super().execute(body, frame)

    def evaluate(self, node: ast.expr, frame: Frame) -> Value:
        if type(node) is ast.Name:
            if node.id in ("locals", "eval"):
                frame.scope.expose()
                frame.scope.globals.expose()
            value = Evaluator.evaluate(self, node, frame)
            if node.id != "__name__" and (node.id in self.volatile or frame.scope.globals.exposed):
                value = _doubted(value)
        else:
            if type(node) in _TESTING:
                self._tests.update(_tested_in(node))
            value = Evaluator.evaluate(self, node, frame)
        if type(value) in _SETTLED:
            return value
        for one in options(value):
            if isinstance(one, _UNSETTLED):
                return each(value, partial(self._settled, node))
        return value

    def _settled(self, node: ast.expr, value: Value) -> Value:
        if isinstance(value, External):
            return UNKNOWN if node in self._tests else value  # It may be a library's switch, or None.
        is_set = isinstance(value, List) and value.is_set and not isinstance(node, ast.Set)
        if is_set or _may_have_changed(value):
            value.expose()
            return SOMETHING
        return value

    def read(self, owner: Value, name: str) -> Value:
        if isinstance(owner, Either):
            return each(usable(owner), lambda option: self.read(option, name))
        found = self.find_attribute(owner, name)
        if isinstance(owner, External) or self._knows_attribute(owner, name, found):
            return found
        if isinstance(owner, Instance) and any(isinstance(one, Unknown) for one in options(found)):
            owner.has_gaps = True  # It may be changed through this part of it.
        return PERHAPS_ANYTHING if found is MISSING else _doubted(found)

    def _knows_attribute(self, owner: Value, name: str, found: Value) -> bool:
        if isinstance(owner, Const):
            return name not in ("name", "value")  # A library's enumeration is modelled as its text.
        if isinstance(owner, ProjectModule):
            return not (owner.scope and owner.scope.exposed) and name not in self.volatile
        if isinstance(owner, Instance) and name in owner.never_has and not owner.exposed:
            return True
        if isinstance(owner, Class | Dict) or (isinstance(owner, Instance) and owner.is_plain):
            return owner.fully_known or (isinstance(owner, Dict) and found is not MISSING)
        if _is_in(_FROM_THE_LAUNCH, name) and name not in getattr(owner, "slots", ()):
            return True
        if not isinstance(owner, Instance) or owner.exposed or name not in owner.slots:
            return False
        # A library converts the text that it is given, and may call any method of a subclass.
        is_own = owner.cls is not None and (name in owner.cls.fields() or not owner.cls.fields())
        is_kept = isinstance(constant(found), int | float) or (is_own and not isinstance(found, Dict | List))
        return is_kept and not (owner.cls and name in _set_by_methods(owner.cls))

    def outside_name(self, name: str) -> Value:
        self.reflects |= _is_in(_REFLECTS, name)
        self.importer.path_is_known &= not _is_in(_CHANGES_PATH, name)
        return super().outside_name(name)

    def assign(self, owner: Value, name: str, value: Value) -> None:
        self.importer.path_is_known &= name != "path" or owner != External("sys")
        if name in ("__dict__", "__class__", "__path__"):
            owner.expose()
        if isinstance(owner, Unknown | External):
            value.expose()
        super().assign(owner, name, value)

    def call(self, callee: Value, call: Call) -> Value:
        if isinstance(callee, Function) and (callee.has_gaps or not call.written):
            # A decorator, or the library that makes this call, may pass more.
            result = super().call(callee, replace(call, more_keywords=True, written=False))
            return _doubted(result) if callee.has_gaps else result
        if not isinstance(callee, External):
            result = super().call(callee, call)
            return _doubted(result) if isinstance(callee, Instance) and not callee.cls else result
        name, result = callee.name, super().call(callee, call)
        if _is_in(_IMPORTS_UNSEEN, name) and not isinstance(result, ProjectModule):
            self.importer.expose_registries()
        if name == "builtins.getattr" and not isinstance(call.get(1), Const):
            call.get(0).expose()
        if name == "builtins.isinstance":
            is_plain = isinstance(call.get(0), Const | Dict | List) and _are_builtins(call.get(1))
            return result if is_plain or result.truth() else UNKNOWN
        if _is_in(_APPROXIMATED, name) or (name == "copy.deepcopy" and not isinstance(call.get(0), Dict | Const)):
            result.expose()
            call.expose()
            return _doubted(result)
        if name.partition(".")[0] in sys.stdlib_module_names or self.libraries[0].knows(name):
            return result
        return self._from_library(name, call, result) if self.knows(name) else result

    def _call_method(self, receiver: Value, name: str, call: Call) -> Value:
        result = super()._call_method(receiver, name, call)
        if isinstance(receiver, Const):
            return _doubted(result) if name in ("exists", "is_file", "is_dir") else result
        if isinstance(receiver, Dict) and receiver.attribute_access and name not in dir(dict):
            receiver.expose()
        if isinstance(receiver, Instance):
            is_library = not (receiver.is_plain or receiver.overrides(name) or isinstance(receiver, Parser))
        elif isinstance(receiver, Super | Class):
            is_library = isinstance(self.find_attribute(receiver, name), Native) and "parse" not in name
        else:
            is_library = not isinstance(receiver, Dict | List | External | Unknown | ProjectModule | Environment)
        return self._from_library(name, call, result) if is_library else result

    def _from_library(self, name: str, call: Call, result: Value) -> Value:
        """A model of a library leaves out most of what it does with the project's functions and objects."""
        for given in (*call.args, *call.keywords.values()):
            for one in given.items if isinstance(given, Items) else options(given):
                if isinstance(one, Function | Partial | Dict | List) or type(one) in (Instance, Record):
                    one.expose()
        return result if _is_in(_FROM_THE_LAUNCH, name) else _doubted(result)


@lru_cache(maxsize=4096)
def _is_in(pattern: str, name: str) -> bool:
    return re.search(pattern, name) is not None


def _unless_placeholder(value: Value) -> Value:
    text = constant(value)
    return SOMETHING if isinstance(text, str) and _TO_FILL_IN.search(text) else value


def _doubted(value: Value) -> Value:
    """Objects stay, so that their methods are still followed."""
    if isinstance(value, Either):
        return each(value, _doubted)
    if type(value) is Items:
        return Items(tuple(map(_doubted, value.items)), value.sampled, value.length)
    if isinstance(value, Dict | List):
        value.expose()
    return UNKNOWN if isinstance(value, Const) else value


def _may_have_changed(value: Value) -> bool:
    if isinstance(value, Dict) and value.store is not value and not value.store.fully_known:
        return True
    return isinstance(value, Dict | List) and value.has_gaps


def _tested_in(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BoolOp):
        yield from node.values
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.IfExp):
        yield node.test
    elif isinstance(node, ast.Compare) and getattr(node.comparators[0], "value", ...) is None:
        yield node.left


def _are_builtins(kinds: Value) -> bool:
    listed = kinds.items if isinstance(kinds, Items) else (kinds,)
    return all(isinstance(kind, External) and kind.name.startswith("builtins.") for kind in listed)


@lru_cache(maxsize=64)
def _set_by_methods(cls: Class) -> set[str]:
    """The attributes that are assigned after construction."""
    members = (item for entry in cls.mro if isinstance(entry, Class) for item in entry.slots.items())
    methods = (getattr(one, "function", one) for name, one in members if name not in ("__init__", "__post_init__"))
    nodes = (node for method in methods if isinstance(method, Function) for node in method.nodes())
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)}
