"""Traces a kernel's inputs backwards, through helpers and callers, to a cast or a check of their dtype."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from trainlint.model import Reason
from trainlint.sites.calls import arguments_for, callers, escapes, explicit_parameters, helpers
from trainlint.sites.checks import Checks
from trainlint.sites.dtypes import Dtypes, alternatives, dtype_of, dtypes
from trainlint.sites.resolve import External, Instance, Resolver
from trainlint.sites.scopes import Binding, Scope, names_in, start_of
from trainlint.sources.python import last_name

MAX_CALL_DEPTH = 4

_FIXED_CASTS = {
    "half": Dtypes(half=True),
    "bfloat16": Dtypes(half=True),
    "float": Dtypes(wide=True),
    "double": Dtypes(wide=True),
    # Casts float32 inputs (transformers/modeling_flash_attention_utils.py, 4.57.6).
    "fa_peft_integration_check": Dtypes(chosen=True),
}


@dataclass(frozen=True)
class Guard:
    kind: Literal["check", "cast", "match"]
    """A "match" casts a tensor to the dtype of another one."""
    reason: Reason


@dataclass(frozen=True)
class _Place:
    scope: Scope
    call: ast.Call | None = None
    """In a helper, the call that leads here from `caller`."""
    caller: _Place | None = None
    trail: frozenset[str] = frozenset()
    """The names that the traced tensor has had in this scope."""
    depth: int = 0


class Guards:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._checks = Checks(resolver)
        self._traced: dict[object, Guard | None] = {}
        self._calls: dict[Scope, list[tuple[ast.Call, Scope]] | None] = {}

    def find(self, tensors: Sequence[ast.expr], scope: Scope) -> Reason | None:
        guards = [self._trace(tensor, _Place(scope)) for tensor in tensors]
        # Casting the query and key to the value's dtype undoes a rotary embedding's upcast.
        aligned = len(guards) == 3 and all(guard and guard.kind == "match" for guard in guards[:2])
        guard = guards[0] if aligned else _all(guards)
        return guard.reason if guard else None

    def _trace(self, node: ast.expr, place: _Place, index: int | None = None) -> Guard | None:
        """The guard of an expression, or of its item number `index`."""
        self._resolver.step()
        if isinstance(node, ast.Name):
            return self._name(node, place, index)
        if isinstance(node, ast.Call):
            return self._call(node, place, index)
        if isinstance(node, ast.Tuple | ast.List):
            chosen = node.elts if index is None else node.elts[index : index + 1]
            return _all(self._trace(item, place) for item in chosen)
        if isinstance(node, ast.IfExp | ast.BoolOp):
            return _any(self._trace(option, place, index) for option in alternatives(node))
        if isinstance(node, ast.GeneratorExp | ast.ListComp):
            return self._trace(node.elt, place)
        if isinstance(node, ast.BinOp):
            return self._trace(node.right if isinstance(node.left, ast.Constant | ast.Attribute) else node.left, place)
        if isinstance(node, ast.Subscript | ast.Starred | ast.NamedExpr | ast.Attribute):
            return self._trace(node.value, place)
        return None

    def _name(self, node: ast.Name, place: _Place, index: int | None) -> Guard | None:
        bindings = place.scope.reaching(node.id, start_of(node))
        for check in self._checks.before(start_of(node), place.scope):
            checked = place.scope.reaching(node.id, start_of(check.tensor)) if check.tensor.id == node.id else []
            if any(binding in bindings for binding in checked):
                return Guard("check", check.reason)
        place = replace(place, trail=place.trail | {node.id})
        return _any(self._binding(binding, place, index) for binding in bindings)

    def _binding(self, binding: Binding, place: _Place, index: int | None) -> Guard | None:
        key = binding, place.call, index
        if key not in self._traced:
            self._traced[key] = None
            inner = place if binding.scope is place.scope else _Place(binding.scope, depth=place.depth)
            if binding.kind == "parameter":
                self._traced[key] = self._parameter(binding.name, inner)
            elif binding.value:
                self._traced[key] = self._trace(
                    binding.value, inner, binding.index if binding.kind == "item" else index
                )
        return self._traced[key]

    def _parameter(self, name: str, place: _Place) -> Guard | None:
        function = place.scope
        if place.call and place.caller:
            return _all(self._trace(node, place.caller) for node in arguments_for(name, function, place.call))
        if place.depth >= MAX_CALL_DEPTH or name == "self" or (calls := self._all_calls(function)) is None:
            return None
        guards = [
            _all(
                self._trace(node, _Place(scope, depth=place.depth + 1)) for node in arguments_for(name, function, call)
            )
            for call, scope in calls
        ]
        if not guards:
            return self._inherited(function)
        return guards[0] if all(guards) else None

    def _all_calls(self, function: Scope) -> list[tuple[ast.Call, Scope]] | None:
        """None where some cannot be seen."""
        if function not in self._calls:
            self._calls[function] = None if escapes(function) else [*callers(function, self._resolver)]
        return self._calls[function]

    def _inherited(self, method: Scope) -> Guard | None:
        """transformers' `...FlashAttention2.forward` casts, and then calls this method (4.35 to 4.42)."""
        if method.name == "_flash_attention_forward" and method.parent and method.parent.node:
            for base in self._resolver.lineage(method.parent):
                if (
                    isinstance(base, External)
                    and base.name.startswith("transformers.")
                    and "FlashAttention2" in base.name
                ):
                    return Guard("cast", method.reason("the base class casts the inputs", method.parent.node))
        return None

    def _call(self, call: ast.Call, place: _Place, index: int | None) -> Guard | None:
        target = self._cast_target(call, place.scope)
        if target != Dtypes():
            return self._cast(call, target, place)
        if last_name(call.func) == "map" and len(call.args) == 2:
            return self._call(ast.copy_location(ast.Call(call.args[0], call.args[1:], []), call), place, None)
        if place.depth < MAX_CALL_DEPTH and (functions := helpers(call, place.scope, self._resolver)):
            if guard := _any(self._returned(function, call, place, index) for function in functions):
                return guard
            if any(self._upcasts(function) for function in functions):
                return None
        return self._passed_through(call, place, index)

    def _upcasts(self, function: Scope) -> bool:
        returned = [node for node in function.returns if isinstance(node, ast.Call)]
        return any(self._cast_target(node, function) == Dtypes(wide=True) for node in returned)

    def _returned(self, function: Scope, call: ast.Call, place: _Place, index: int | None) -> Guard | None:
        own = explicit_parameters(function, call)[index or 0 :][:1]
        inner = _Place(function, call, place, frozenset(own), place.depth + 1)
        return _any(self._trace(node, inner, index) for node in function.returns)

    def _passed_through(self, call: ast.Call, place: _Place, index: int | None) -> Guard | None:
        """Any other call is taken to keep the dtype of its receiver, or of its matching argument."""
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        owners = self._resolver.values(receiver, place.scope) if receiver else []
        is_layer = any(isinstance(owner, Instance) for owner in owners) or (receiver and last_name(receiver) == "self")
        if receiver and not is_layer and (guard := self._trace(receiver, place)):
            return guard
        if not call.args or (receiver and not is_layer and None in owners and last_name(call.func) != "update"):
            return None
        position = index if index is not None and index < len(call.args) else 0
        guard = self._trace(call.args[position], place)
        # What a projection returns depends on its weights and on autocast as well.
        is_projection = is_layer and len(call.args) == 1 and not helpers(call, place.scope, self._resolver)
        return None if guard and is_projection and guard.kind == "match" else guard

    def _cast_target(self, call: ast.Call, scope: Scope) -> Dtypes:
        name = last_name(call.func)
        if name in _FIXED_CASTS and (isinstance(call.func, ast.Attribute) or _FIXED_CASTS[name].chosen):
            return _FIXED_CASTS[name]
        if name == "type_as" and call.args:
            return dtype_of(call.args[0], scope)
        given = [keyword.value for keyword in call.keywords if keyword.arg == "dtype"]
        given += call.args if name in ("to", "type") else []
        return dtypes(ast.Tuple(given, ast.Load()), scope, self._resolver)

    def _cast(self, call: ast.Call, target: Dtypes, place: _Place) -> Guard | None:
        reason = place.scope.reason("it is cast here", call)
        if target.half or target.chosen:
            return Guard("cast", reason)
        for tensor, scope in target.tensors:
            if guard := self._trace(tensor, place if scope is place.scope else _Place(scope, depth=place.depth)):
                return guard
            # A cast back to a tensor's own earlier dtype guards nothing.
            if tensor.id not in place.trail and tensor.id not in names_in(call.func):
                return Guard("match", reason)
        return None


def _any(guards: Iterable[Guard | None]) -> Guard | None:
    return next(filter(None, guards), None)


def _all(guards: Iterable[Guard | None]) -> Guard | None:
    """Tensors that must agree in dtype are guarded by a check of any one, or by a cast of each."""
    found = list(guards)
    check = _any(guard for guard in found if guard and guard.kind == "check")
    return check or (found[0] if found and all(found) else None)
