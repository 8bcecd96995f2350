"""`def` and `class`. They are evaluated when first used, unless a decorator may register them somewhere."""

from __future__ import annotations

import ast
from functools import partial
from typing import TYPE_CHECKING

from trainlint.script.functions import Decorated, Descriptor, Frame, Function, Scope, guessed_context
from trainlint.script.names import lookup, set_name
from trainlint.script.objects import Class, Lazy
from trainlint.script.values import (
    MISSING,
    UNKNOWN,
    Call,
    Either,
    External,
    Obj,
    Site,
    Unknown,
    Value,
    expose_all,
    options,
)
from trainlint.sources.python import Definition, last_name
from trainlint.sources.workspace import Unreadable

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator

Node = Definition | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_HOOKS = frozenset({"__new__", "__init_subclass__", "__setattr__", "__getattribute__", "__get__", "__set_name__"})
_ACCESSORS = (".setter", ".deleter")


def define(ev: Evaluator, node: Node, frame: Frame) -> None:
    build = partial(_build, ev, node, frame)
    decorators = node.decorators if isinstance(node, Definition) else map(ast.unparse, node.decorator_list)
    accessor = next((decorator for decorator in decorators if decorator.endswith(_ACCESSORS)), None)
    if accessor and not isinstance(node, ast.ClassDef):
        closure = frame.scope.parent or frame.scope
        set_name(ev, accessor, Function(node, closure, frame.owner), frame.scope)
    elif not isinstance(node, Definition):
        set_name(ev, node.name, build(), frame.scope)
    else:
        heads = (lookup(ev, decorator.partition(".")[0], frame.scope) for decorator in node.decorators)
        is_own = (head is not MISSING and not isinstance(head, External | Unknown) for head in heads)
        # `class Trainer(Trainer)` must read its base before it takes the name.
        shadows = node.is_class and lookup(ev, node.name, frame.scope) is not MISSING
        eager = ev.cautious or shadows or (not frame.owner and any(is_own))
        set_name(ev, node.name, build() if eager else Lazy(partial(ev.as_on_import, build)), frame.scope)


def _build(ev: Evaluator, definition: Node, frame: Frame) -> Value:
    # A method does not see its class's names.
    closure = frame.scope.parent if isinstance(frame.scope, Class) and frame.scope.parent else frame.scope
    owner = frame.owner or (frame.function.owner if frame.function else None)
    if isinstance(definition, Definition) and not definition.is_class and not definition.decorators:
        return Function(definition, closure, owner)
    try:
        node = definition.parse() if isinstance(definition, Definition) else definition
    except Unreadable as error:
        ev.unreadable(error.problem)
        return Unknown(f"{definition.name} does not parse")
    value = _class(ev, node, frame, closure) if isinstance(node, ast.ClassDef) else Function(node, closure, owner)
    for decorator in reversed(node.decorator_list):
        result = ev.call(ev.evaluate(decorator, frame), Call([value], site=Site(frame.scope.code, decorator)))
        # An unknown decorator is taken to leave the function's behaviour as it is.
        if not any(isinstance(option, Unknown) for option in options(result)):
            value = result
            continue
        if isinstance(value, Obj):
            value.has_gaps = True
        if isinstance(decorator, ast.Name | ast.Attribute) and "property" in ast.unparse(decorator):
            value = Descriptor("property", value)
        elif isinstance(value, Function) and (manager := guessed_context(ev, UNKNOWN, decorator, frame)).truth():
            value = Decorated(value, manager)
    return value


def _class(ev: Evaluator, node: ast.ClassDef, frame: Frame, closure: Scope) -> Value:
    members = {getattr(statement, "name", "") for statement in node.body}
    if original := ev.process.vendored(node.name, members):
        return External(original)
    bases = [ev.evaluate(base, frame) for base in node.bases]
    cls = Class(node.name, [options(base)[0] for base in bases], closure, Site(frame.scope.code, node))
    ev.execute(node.body, Frame(cls, owner=cls))
    is_customised = any(last_name(keyword.value) != "ABCMeta" for keyword in node.keywords) or any(
        isinstance(entry, Class) and not _HOOKS.isdisjoint(entry.slots) for entry in cls.mro
    )
    if ev.cautious and (is_customised or any(isinstance(base, Either) for base in bases)):
        expose_all((cls, *(ev.evaluate(keyword.value, frame) for keyword in node.keywords)))
    return cls
