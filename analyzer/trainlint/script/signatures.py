"""Whether a call fits the parameters of the project's own function or dataclass."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trainlint.model import Crash, Reason, Span
from trainlint.script.values import Call, may_be_missing

if TYPE_CHECKING:
    from trainlint.script.evaluator import Evaluator


@dataclass(frozen=True)
class Parameters:
    positional: Sequence[str]
    named: Sequence[str]
    """Those that a keyword can give."""
    required: Sequence[str]
    more_args: bool = False
    more_keywords: bool = False

    @staticmethod
    def of(spec: ast.arguments, required: Sequence[str]) -> Parameters:
        positional = [one.arg for one in (*spec.posonlyargs, *spec.args)]
        named = [one.arg for one in (*spec.args, *spec.kwonlyargs)]
        return Parameters(positional, named, required, bool(spec.vararg), bool(spec.kwarg))

    def misfit(self, call: Call) -> tuple[str, str]:
        """What Python says of the call, and the keyword that it does not know. Both are empty where it may fit."""
        filled = self.positional[: len(call.args)]
        for name, value in call.keywords.items():
            if may_be_missing(value):
                continue
            if name not in self.named and not self.more_keywords:
                return f"got an unexpected keyword argument '{name}'", name
            if name in filled and name in self.named and not call.more_args:
                return f"got multiple values for argument '{name}'", ""
        if call.more_args:
            return "", ""
        if len(call.args) > len(self.positional) and not self.more_args:
            return f"takes {len(self.positional)} positional arguments but {len(call.args)} were given", ""
        lacking = [name for name in self.required if name not in filled and name not in call.keywords]
        if lacking and not call.more_keywords:
            count = f"{len(lacking)} required argument{'s' * (len(lacking) > 1)}"
            return f"missing {count}: {', '.join(map(repr, lacking))}", ""
        return "", ""

    def check(self, ev: Evaluator, call: Call, callee: str, defined: Callable[[], Span]) -> bool:
        """Whether the call may fit."""
        complaint, keyword = self.misfit(call)
        if complaint:
            given = [Reason("given here", call.keyword_span(keyword))] if keyword else []
            reasons = (*given, Reason(f"{callee} is defined here", defined()))
            crash = Crash("call", "TypeError", f"{callee}() {complaint}", reasons, keyword, tuple(self.named))
            ev.suspect(replace(crash, span=call.keyword_span(keyword)) if call.configured else crash, call.site)
        return not complaint
