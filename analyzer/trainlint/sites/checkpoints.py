"""Describes the calls that switch checkpointing on, or do it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainlint.model import CheckpointSite, EnableSite, Fact, Truth
from trainlint.sites.keywords import Keywords, entries_of, keywords_of, mode
from trainlint.sites.resolve import Expression, External, Resolver, Value, is_nothing
from trainlint.sites.scopes import Scope, end_of, start_of
from trainlint.sites.targets import CHECKPOINTS
from trainlint.sources.python import last_name

# What reentrant `checkpoint` accepts (torch/utils/checkpoint.py, 2.13.0).
_OWN_KEYWORDS = frozenset({"function", "use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"})
_SEQUENTIAL_MODE_POSITION = 3
_BOUND_BY_LIBRARIES = "_gradient_checkpointing_func"
_VERSION_TEST = re.compile(
    r"torch.*version|version.*torch|torch_?[\d_]*(?:ge|gt|le|lt|greater|less)|signature|hasattr\(torch|reentrant_?(?:arg|param|support)|(?:has|support)\w*reentrant",
    re.I | re.S,
)


class _Branch(NamedTuple):
    tests_version: bool
    """Its test is of torch's version, or it handles an exception."""
    other_arm_sets_mode: bool


def checkpoint_site(
    call: ast.Call, scope: Scope, callees: Sequence[External], candidates: Sequence[Value], resolver: Resolver
) -> CheckpointSite:
    """`callees` are the ways in which the call is likely to get to torch, and `candidates` all that it could call."""
    branches = [*_branches_around(call, scope)]
    keywords = [keywords_of([*callee.partials, (call, scope)], resolver) for callee in callees]
    modes = [_mode(call, scope, callee, given) for callee, given in zip(callees, keywords, strict=True)]
    agreed = all(other.known and other.values == modes[0].values for other in modes)
    function = callees[0].name.rpartition(".")[2]
    module = scope.file.module
    return CheckpointSite(
        module.span(call),
        module.span(call.func),
        function,
        modes[0] if agreed or len(modes) == 1 else Fact.unknown("it depends on how the callee was bound"),
        tuple(
            value.scope.reason(name, place)
            for name, (place, value) in keywords[0].given.items()
            if function == "checkpoint" and name not in _OWN_KEYWORDS and not _is_debug_off(name, value.node)
        ),
        callees[0].via,
        for_old_torch=any(map(all, branches)),
        takes_mode=_takes_mode(call, scope, candidates, branches, resolver),
        names=(function, last_name(call.func)),
    )


def enable_site(call: ast.Call, scope: Scope, resolver: Resolver) -> EnableSite:
    keywords = keywords_of([(call, scope)], resolver)
    named = [value for name, (_, value) in keywords.given.items() if name.endswith("_checkpointing_kwargs")]
    mappings = named or [Expression(argument, scope) for argument in call.args]
    entries = entries_of(mappings[0], resolver) if mappings else Keywords(open=keywords.open)
    return EnableSite(scope.file.module.span(call), entries.use_reentrant())


def _mode(call: ast.Call, scope: Scope, callee: External, keywords: Keywords) -> Fact[bool | None]:
    if callee.name.endswith("_sequential") and "use_reentrant" not in keywords.given:
        positional = [Expression(node, place) for partial, place in callee.partials for node in partial.args[1:]]
        positional += [Expression(node, scope) for node in call.args]
        if any(isinstance(argument.node, ast.Starred) for argument in positional):
            return Fact.unknown("some arguments come from a `*` sequence")
        if len(positional) > _SEQUENTIAL_MODE_POSITION:
            return mode(positional[_SEQUENTIAL_MODE_POSITION])
    return keywords.use_reentrant()


def _is_debug_off(name: str, value: ast.expr) -> bool:
    return name == "debug" and isinstance(value, ast.Constant) and value.value is False


def _takes_mode(
    call: ast.Call, scope: Scope, candidates: Sequence[Value], branches: Sequence[_Branch], resolver: Resolver
) -> Fact[bool]:
    def is_plain_torch(value: Value) -> bool:
        if not (isinstance(value, External) and value.name in CHECKPOINTS):
            return False
        return keywords_of(value.partials, resolver).use_reentrant().is_(None) is Truth.YES

    if last_name(call.func) == _BOUND_BY_LIBRARIES:
        return Fact((True, False), why_unknown="`gradient_checkpointing_enable` binds the callee to a mode of its own")
    others = [value for value in candidates if not is_nothing(value) and not is_plain_torch(value)]
    if any(others):
        return Fact((True, False), why_unknown="the callee can also be another function")
    if others:
        return Fact.maybe(True, "other code can replace the callee")
    if any(branch.tests_version or branch.other_arm_sets_mode for branch in branches) or _has_twin(call, scope):
        return Fact.maybe(True, "the call may be meant for a torch that lacks the parameter")
    return Fact.of(True)


def _has_twin(call: ast.Call, scope: Scope) -> bool:
    """Whether a branch that returns makes the same call with a mode."""
    twins = (node for value in scope.returns for node in ast.walk(value) if isinstance(node, ast.Call))
    return any(_sets_mode(twin) and [*map(ast.dump, twin.args)] == [*map(ast.dump, call.args)] for twin in twins)


def _branches_around(call: ast.Call, scope: Scope) -> Iterator[_Branch]:
    for node in scope.file.branches:
        if not start_of(node) <= start_of(call) <= end_of(node):
            continue
        if isinstance(node, ast.Try):
            for handler in node.handlers:
                if _holds(handler.body, call):
                    yield _Branch(True, any(map(_sets_mode, node.body)))
            continue
        arms = [arm if isinstance(arm, list) else [arm] for arm in (node.body, node.orelse)]
        for own, other in (arms, arms[::-1]):
            if _holds(own, call):
                yield _Branch(bool(_VERSION_TEST.search(ast.unparse(node.test))), any(map(_sets_mode, other)))


def _holds(arm: Sequence[ast.AST], call: ast.Call) -> bool:
    return bool(arm) and start_of(arm[0]) <= start_of(call) <= end_of(arm[-1])


def _sets_mode(node: ast.AST) -> bool:
    return any("use_reentrant" in (getattr(part, "arg", ""), getattr(part, "value", "")) for part in ast.walk(node))
