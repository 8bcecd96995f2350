"""Finds a file's sites, parsing only the functions and statements that mention a target or an alias of one."""

from __future__ import annotations

import ast
import re
import string
from collections.abc import Iterator

from trainlint.knowledge.flash_kernels import UNPAD
from trainlint.model import CheckpointSite, EnableSite, FlashSite, Problem, SourceFile, Span, UnpadSite
from trainlint.sites import targets
from trainlint.sites.checkpoints import checkpoint_site, enable_site
from trainlint.sites.kernels import flash_site, unpad_sites
from trainlint.sites.loading import FileScopes
from trainlint.sites.resolve import Expression, External, Package, Resolver, TooComplex, Value, WaryResolver
from trainlint.sites.scopes import Binding, Scope, last_names_in, word
from trainlint.sources.python import PythonModule, last_name
from trainlint.sources.workspace import Unreadable, Workspace

_TARGET_NAME = re.compile(f"{targets.CHECKPOINT_NAME}|\\w*{targets.KERNEL_NAME}|unpad_input|(?:varlen_)?fwd")
_PREFIX = string.ascii_lowercase + string.digits + "_"
# Calls that only look at a kernel, or wrap it in a way that the resolver follows.
_NEVER_CALLS = re.compile(
    r"signature|get\w*(?:spec|attr|file|module)|hasattr|callable|is\w+|print"
    r"|partial|compile|disable|staticmethod|wraps"
)
_HANDED_ON = "this flash-attn kernel is handed to code that is not followed, so its inputs are not checked"
_TOO_COMPLEX = "too tangled to find all its checkpoint and flash-attn calls"


def scan_file(path: str, workspace: Workspace, root: str) -> SourceFile:
    resolver = Resolver(workspace, root)
    try:
        scan = _Scan(resolver.file(path), resolver)
    except Unreadable as error:
        return SourceFile(path, problems=(error.problem,))
    problems = []
    try:
        scan.run()
    except (TooComplex, RecursionError):
        problems.append(Problem(Span(path), _TOO_COMPLEX))
    problems += scan.file.problems
    if not problems and (scan.checkpoints or scan.flash_calls or scan.enable_calls or scan.aliases):
        problems += filter(None, [scan.file.module.syntax_problem()])
    return SourceFile(
        path,
        tuple(sorted(scan.checkpoints, key=_order)),
        tuple(sorted(scan.flash_calls, key=_order)),
        tuple(sorted(scan.enable_calls, key=_order)),
        tuple(problems),
        unpads=tuple(scan.unpads),
    )


class _Scan:
    def __init__(self, file: FileScopes, resolver: Resolver) -> None:
        self.file = file
        self.aliases: set[str] = set()
        """The names that stand for a target, or for something that gives one."""
        self.checkpoints: list[CheckpointSite] = []
        self.flash_calls: list[FlashSite] = []
        self.enable_calls: list[EnableSite] = []
        self.unpads: list[UnpadSite] = []
        self._handed: set[ast.expr] = set()
        self._resolver = resolver
        self._wary = WaryResolver(resolver)

    def run(self) -> None:
        self.file.load_pieces(self.file.module.ask(_pieces_to_start_from))
        while found := self._new_aliases():
            self.aliases |= found
            for name in sorted(found):
                self.file.load_matches(word(name))
        for call, scope in [*self.file.calls]:
            if last_name(call.func) in targets.ENABLE_METHODS:
                self.enable_calls.append(enable_site(call, scope, self._resolver))
            elif self._may_lead_to_target(call.func):
                self._add_site(call, scope)

    def _new_aliases(self) -> set[str]:
        for call, scope in [*self.file.calls]:
            arguments: list[tuple[int | str, ast.expr]] = [*enumerate(call.args)]
            arguments += ((keyword.arg or "", keyword.value) for keyword in call.keywords)
            for slot, argument in arguments if not _NEVER_CALLS.fullmatch(last_name(call.func)) else ():
                if argument not in self._handed and self._is_kernel(argument, scope):
                    self._hand_on(argument, scope, [*self._resolver.receivers(call, scope, slot)])
        return {binding.name for binding in [*self.file.bindings] if self._is_new_alias(binding)}

    def _is_kernel(self, node: ast.expr, scope: Scope) -> bool:
        values = self._resolver.values(node, scope) if self._may_lead_to_target(node) else ()
        return any(isinstance(value, External) and targets.is_kernel(value.name) for value in values)

    def _hand_on(self, kernel: ast.expr, scope: Scope, parameters: list[Binding]) -> None:
        self._handed.add(kernel)
        for parameter in parameters:
            parameter.passed += ((kernel, scope),)
        if not parameters:
            self.file.problems.append(Problem(self.file.module.span(kernel), _HANDED_ON))

    def _is_new_alias(self, binding: Binding) -> bool:
        if binding.name in self.aliases or binding.name == "*":
            return False
        if binding.kind == "import":
            if not targets.is_hinted_import(f"{binding.imported} {binding.name}"):
                return False
        elif binding.kind == "definition":
            if not any(map(self._may_lead_to_target, self.file.inner[binding.node].returns)):
                return False
        elif not (binding.passed or (binding.value and self._may_lead_to_target(binding.value))):
            return False
        return any(map(self._gives_target, self._resolver.binding(binding)))

    def _gives_target(self, value: Value, depth: int = 2) -> bool:
        """Whether it is one, or a function or table that gives one."""
        inner: list[Value] = []
        if isinstance(value, Scope):
            inner = self._resolver.returned(value)
        elif isinstance(value, Expression):
            entries = value.node.values if isinstance(value.node, ast.Dict) else getattr(value.node, "elts", ())
            inner = [found for entry in entries for found in self._resolver.values(entry, value.scope)]
        is_target = isinstance(value, External) and targets.is_target(value.name)
        return is_target or isinstance(value, Package) or any(depth and self._gives_target(v, depth - 1) for v in inner)

    def _may_lead_to_target(self, node: ast.expr) -> bool:
        names = last_names_in(node)
        return not self.aliases.isdisjoint(names) or any(map(_TARGET_NAME.fullmatch, names))

    def _add_site(self, call: ast.Call, scope: Scope) -> None:
        callees = [value for value in self._resolver.values(call.func, scope) if isinstance(value, External)]
        if checkpoints := [callee for callee in callees if callee.name in targets.CHECKPOINTS]:
            candidates = self._wary.values(call.func, scope)
            self.checkpoints.append(checkpoint_site(call, scope, checkpoints, candidates, self._resolver))
        elif kernels := [callee for callee in callees if targets.is_kernel(callee.name)]:
            candidates = self._wary.values(call.func, scope)
            self.flash_calls.append(flash_site(call, scope, kernels[0], candidates, self._resolver))
        elif [callee.name for callee in callees] == [UNPAD]:
            self.unpads += unpad_sites(call, scope, self._wary)


def _pieces_to_start_from(module: PythonModule, _: str) -> list[int]:
    return module.pieces_at(_first_mentions(module.masked, module.text.content))


def _first_mentions(masked: str, code: str) -> Iterator[int]:
    starred = False
    for names in re.finditer(targets.IMPORT, masked):
        statement = masked[masked.rfind("\n", 0, names.start()) + 1 : names.end()]
        starred |= "*" in statement
        if targets.is_hinted_import(statement):
            yield names.start()
    enables = re.finditer(targets.ENABLE_NAME + r"(?<!def gradient_checkpointing_enable)\s*\(", masked)
    quoted = re.finditer(targets.KERNEL_NAME + "[\"']", code)  # For `getattr`.
    yield from (name.start() for name in (*enables, *quoted))
    for pattern in (targets.CHECKPOINT_NAME, targets.KERNEL_NAME, r"unpad_input\b", r"fwd\b"):
        for name in re.finditer(pattern + r"(?![ \t]*[.[])", masked):
            prefix = _PREFIX if pattern is targets.KERNEL_NAME else ""
            before = masked[max(name.start() - 200, 0) : name.start()].rstrip(prefix).rstrip(" \t\n\\")
            if starred or (before.endswith(".") and not before.endswith(("import torch.utils.", "from torch.utils."))):
                yield name.start()


def _order(site: CheckpointSite | FlashSite | EnableSite) -> tuple[int, Span]:
    return site.span.cell, site.span
