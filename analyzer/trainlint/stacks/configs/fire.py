"""Fire: each word of the command picks a member of what the last one gave, or is an argument of it.

Read from `core.py` and `parser.py` of Fire 0.7, and compared with it in the tests.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace

from trainlint.model import Crash, Reason
from trainlint.script.containers import Dict
from trainlint.script.convert import from_plain
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Function, Partial
from trainlint.script.imports import ProjectModule
from trainlint.script.library import Table
from trainlint.script.objects import Class, Instance
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.commands import defaults_of
from trainlint.script.values import (
    MISSING,
    UNKNOWN,
    Call,
    Const,
    Unknown,
    Value,
    constant,
    doubt_of,
    is_none,
    join,
    or_else,
    reasons_of,
)
from trainlint.stacks.configs.omegaconf import last_key_span

MAX_LITERAL = 2_000
_FLAG = re.compile("--|-[a-zA-Z]")

table: Table[Evaluator] = Table()


@table.function("fire.Fire", "fire.core.Fire")
def _fire(ev: Evaluator, call: Call, name: str) -> Value:
    component, given = call.get(0, "component"), call.get(1, "command")
    words = command_line.words(ev) if is_none(given) else ev.elements(given)
    texts = [constant(word) for word in words.items]
    if "--help" in texts or "-h" in texts[-1:]:
        return UNKNOWN
    component = ev.importer.load("") or UNKNOWN if is_none(component) else component
    # Fire's own flags come after the last `--`.
    end = len(texts) - 1 - texts[::-1].index("--") if "--" in texts else len(texts)
    unread = [word for word in words.items[end:] if not isinstance(word, Const)]
    doubt = command_line.NO_LAUNCH if words.sampled else doubt_of(*unread) if unread else ""
    rest = list(words.items[:end])
    while True:
        if signature := _Signature.of(ev, component):
            stop = next((index for index, word in enumerate(rest) if constant(word) == "-"), len(rest))
            arguments, left = signature.bind(rest[:stop], doubt, call)
            component, rest = ev.call(component, arguments), left + rest[stop + 1 :]
            if not rest or not isinstance(component, Instance | Dict):
                break
        elif rest and isinstance(key := constant(rest[0]), str) and not _FLAG.match(key):
            component, rest = _member(ev, component, key), rest[1:]
        else:
            return UNKNOWN
    rest = [word for word in rest if not re.match("--local.rank", str(constant(word)))]
    if is_none(component) and rest and all(isinstance(word, Const) for word in rest):
        _refuse_leftover(ev, rest[0], signature, call)
    return component


def _member(ev: Evaluator, owner: Value, key: str) -> Value:
    if not isinstance(owner, Dict):
        return ev.attribute(owner, key.replace("-", "_")) if isinstance(owner, Instance | ProjectModule) else UNKNOWN
    return or_else(or_else(owner.lookup(key), owner.lookup(key.replace("-", "_"))), UNKNOWN)


def _refuse_leftover(ev: Evaluator, word: Value, signature: _Signature, call: Call) -> None:
    """Fire looks at a word that the function did not take only when that has returned."""
    flag, reasons = constant(word).partition("=")[0], (Reason("Fire runs the function without it", call.span),)
    there = tuple(f"--{name}" for name in signature.defaults)
    crash = Crash("refusal", "FireError", f"Could not consume arg: {flag}", reasons, flag, there, "leave it out")
    ev.suspect(replace(crash, span=command_line.span_of(word)), call.site)


class _Signature:
    def __init__(self, ev: Evaluator, defaults: Mapping[str, Value], spec: ast.arguments | None) -> None:
        self.ev, self.defaults, self.spec = ev, defaults, spec
        self.positional = [name for name in defaults if not spec or name not in (one.arg for one in spec.kwonlyargs)]
        self.is_sure = True

    @staticmethod
    def of(ev: Evaluator, callee: Value) -> _Signature | None:
        """None for what is no function, method or class of the project."""
        is_class = isinstance(callee, Class)
        function = callee.member("__init__") if isinstance(callee, Class) else getattr(callee, "function", callee)
        if isinstance(callee, Class) and function is MISSING:
            found = _Signature(ev, defaults_of(ev, callee), None)
        elif isinstance(function, Function) and function.nodes():
            skipped = 1 if is_class else len(callee.bound.args) if isinstance(callee, Partial) else 0
            found = _Signature(ev, dict(list(defaults_of(ev, function).items())[skipped:]), function.node.args)
            found.is_sure = not function.has_gaps and not (isinstance(callee, Partial) and callee.bound.keywords)
        else:
            return None
        found.positional = [] if is_class else found.positional
        found.is_sure &= not isinstance(callee, Class) or callee.wholly_own
        return found

    def bind(self, words: list[Value], doubt: str, call: Call) -> tuple[Call, list[Value]]:
        """The arguments, and the words that are left."""
        ev, arguments = self.ev, Call(site=call.site, written=self.is_sure)
        plain, strays = self._take_flags(words, arguments)
        if unread := [word for word in plain if not isinstance(word, Const)]:
            doubt, plain = doubt_of(*unread), plain[: plain.index(unread[0])]
        for name in self.positional:
            if name not in arguments.keywords and plain:
                arguments.keywords[name] = _parsed(plain.pop(0))
        lacking = [name for name, value in self.defaults.items() if value is MISSING and name not in arguments.keywords]
        if ev.process.argv is None and not lacking and not ev.process.flags_expected:
            doubt = ""  # With no launch command, the defaults are taken to hold.
        doubt = doubt or ("" if self.is_sure or not strays else "a decorator may take more flags")
        if lacking and not doubt and self.is_sure:
            message = f"The function received no value for the required argument: {lacking[0]}"
            ev.suspect(Crash("flag", "FireError", message, advice=f"pass `--{lacking[0]}`"), call.site)
        for name, default in self.defaults.items():
            if name not in arguments.keywords:
                unknown = Unknown(doubt or f"{name} is not passed", exists=default is MISSING)
                arguments.keywords[name] = or_else(join((default, unknown), doubt) if doubt else default, unknown)
        arguments.args = [arguments.keywords.pop(name) for name in self.positional]
        if self.spec and self.spec.vararg:
            arguments.args, arguments.more_args, plain = [*arguments.args, *map(_parsed, plain)], bool(doubt), []
        arguments.more_keywords = bool(doubt and self.spec and self.spec.kwarg)
        return arguments, [*plain, *strays] if self.is_sure and not unread else plain

    def _take_flags(self, words: list[Value], arguments: Call) -> tuple[list[Value], list[Value]]:
        """Gives the plain words, and the flags that name no parameter with their values."""
        plain: list[Value] = []
        strays: list[Value] = []
        queue, takes_any = list(words), bool(self.spec and self.spec.kwarg)
        while queue:
            word = queue.pop(0)
            flag, value = command_line.split_assignment(word)
            if not _FLAG.match(flag):
                plain.append(word)
                continue
            key, taken = flag.lstrip("-").replace("-", "_"), [word]
            if not value and queue and not _FLAG.match(str(constant(queue[0]) or "")):
                taken.append(value := queue.pop(0))
            elif not value:
                is_off = key not in self.defaults and key.startswith("no")
                key, value = (
                    key[2:] if is_off else key,
                    Const(not is_off, reasons_of(word), getattr(word, "literal", None)),
                )
            if len(key) == 1 and key not in self.defaults and not takes_any:
                key = next((name for name in self.defaults if name[0] == key), key)
            if key in self.defaults or takes_any:
                arguments.keywords[key] = _parsed(value)
                arguments.keyword_spans.update({key: span} if (span := last_key_span(word)) else {})
            else:
                strays += taken
        return plain, strays


class _BareWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(node.id)


def _parsed(word: Value) -> Value:
    """A Python literal in which a bare word is a string, or else the text. So `false` is a string, and true."""
    if not isinstance(word, Const) or not isinstance(word.value, str) or len(word.value) > MAX_LITERAL:
        return word if isinstance(constant(word), bool) else Unknown(doubt_of(word))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(word.value, mode="eval")
        value = word.value if isinstance(tree.body, ast.BinOp) else ast.literal_eval(_BareWords().visit(tree))
    except (SyntaxError, ValueError):
        value = word.value
    except (TypeError, RecursionError, MemoryError):
        return UNKNOWN
    if isinstance(value, dict | list | tuple | set):
        return UNKNOWN if isinstance(value, set) else from_plain(value, word.reasons)
    return Const(value, word.reasons, word.literal)
