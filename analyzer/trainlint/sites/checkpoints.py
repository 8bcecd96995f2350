"""Describes the calls that switch checkpointing on, or do it."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from trainlint.model import CheckpointSite, EnableSite, Fact
from trainlint.sites.keywords import Keywords, entries_of, keywords_of, mode
from trainlint.sites.resolve import Expression, External, Resolver
from trainlint.sites.scopes import Scope, end_of, start_of

# What reentrant `checkpoint` accepts (torch/utils/checkpoint.py, 2.13.0).
_OWN_KEYWORDS = frozenset({"function", "use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"})
_SEQUENTIAL_MODE_POSITION = 3
_VERSION_TEST = re.compile(
    r"torch.*version|version.*torch|torch_?[\d_]*(?:ge|gt|le|lt|greater|less)|signature", re.I | re.S
)


def checkpoint_site(call: ast.Call, scope: Scope, callees: Sequence[External], resolver: Resolver) -> CheckpointSite:
    """`callees` are the ways in which the call may get to torch."""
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
        for_old_torch=_is_fallback(call, scope),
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


def _is_fallback(call: ast.Call, scope: Scope) -> bool:
    """Whether the call is in one arm of a test of torch's version, and the other arm sets the mode."""
    module = scope.file.module
    for branch in scope.file.branches:
        arms = [arm if isinstance(arm, list) else [arm] for arm in (branch.body, branch.orelse)]
        for own, other in (arms, arms[::-1]):
            if (
                own
                and start_of(own[0]) <= start_of(call) <= end_of(own[-1])
                and _VERSION_TEST.search(module.source(branch.test))
                and any("use_reentrant" in module.source(node) for node in other)
            ):
                return True
    return False
