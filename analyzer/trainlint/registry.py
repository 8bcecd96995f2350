"""Finds the installed rules and applies them. It loads inside training jobs, so it uses the standard library alone."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from types import ModuleType

from trainlint.model import Finding, Rule, Run

ENTRY_POINT_GROUP = "trainlint.rules"
ERROR_LOG = "TRAINLINT_ERROR_LOG"
_BUILT_IN = "trainlint_rules"
SEVERITY_ORDER = {"note": 0, "warning": 1, "error": 2}


def load_rules() -> list[Rule]:
    """The rules that load, in order of code. `load_errors` tells of the others."""
    return list(_installed()[0])


def load_errors() -> list[str]:
    return list(_installed()[1])


def plugin_paths(rules: Iterable[Rule]) -> list[str]:
    """The packages and modules that hold these rules' code."""
    paths: set[str] = set()
    for top in {sys.modules[type(rule).__module__.partition(".")[0]] for rule in rules}:
        paths.update(getattr(top, "__path__", None) or filter(None, [getattr(top, "__file__", None)]))
    return sorted(paths)


def apply_rules(rules: Sequence[Rule], run: Run) -> tuple[list[Finding], list[str]]:
    """A run's findings after `supersedes`, and a message for each rule that raised."""
    findings, errors = collect(rules, lambda rule: rule.check_run(run))
    return supersede(findings, rules), errors


def collect(rules: Sequence[Rule], check: Callable[[Rule], Iterable[Finding]]) -> tuple[list[Finding], list[str]]:
    findings: list[Finding] = []
    errors = []
    for rule in rules:
        try:
            for finding in check(rule):
                if not isinstance(finding, Finding) or finding.severity not in SEVERITY_ORDER:
                    raise TypeError(f"it gave a {type(finding).__name__} that is not a valid Finding")
                findings.append(finding)
        except (Exception, SystemExit) as error:
            errors.append(f"rule {rule.code} ({rule.name}) failed: {describe(error)}")
    return findings, errors


def supersede(findings: Sequence[Finding], rules: Sequence[Rule]) -> list[Finding]:
    """Drop each general finding that a specific one covers: it is no more severe, and its line is cited there."""
    specific = {rule.code for rule in rules if rule.supersedes}
    candidates = [finding for finding in findings if finding.code in specific]
    return [finding for finding in findings if not is_superseded(finding, candidates, rules)]


def is_superseded(finding: Finding, others: Iterable[Finding], rules: Sequence[Rule]) -> bool:
    specific = {rule.code for rule in rules if finding.code in rule.supersedes}
    return any(other.code in specific and _covers(other, finding) for other in others)


def describe(error: BaseException) -> str:
    """An internal error on one line, with the place where it was raised. Its frames go to the file in ERROR_LOG."""
    import traceback

    if log := os.environ.get(ERROR_LOG):
        # Without the message, which may quote the user's files.
        with suppress(OSError), open(log, "a", encoding="utf-8") as file:
            print(*traceback.format_tb(error.__traceback__), type(error).__name__, sep="", file=file)
    frames = list(traceback.walk_tb(error.__traceback__))
    place = f" ({os.path.basename(frames[-1][0].f_code.co_filename)}:{frames[-1][1]})" if frames else ""
    return " ".join(f"{type(error).__name__}: {error}".split()) + place


def _covers(specific: Finding, general: Finding) -> bool:
    if specific is general or SEVERITY_ORDER[general.severity] > SEVERITY_ORDER[specific.severity]:
        return False
    if general.span is None:
        return True
    anchor = general.span
    return any(
        (span.path, span.cell) == (anchor.path, anchor.cell) and anchor.line <= span.line <= anchor.end_line
        for span in specific.cited
    )


@cache
def _installed() -> tuple[tuple[Rule, ...], tuple[str, ...]]:
    from importlib.metadata import entry_points

    rules: dict[str, Rule] = {}
    errors: list[str] = []
    # The built-in rules go first, so that a plugin cannot take one of their codes.
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.value != _BUILT_IN):
        try:
            for rule_class in _rule_classes(entry.load(), errors):
                _register(rule_class(), rules, errors)
        except (Exception, SystemExit) as error:
            errors.append(f"the rules in {entry.value} did not load: {describe(error)}")
    return tuple(rules[code] for code in sorted(rules)), tuple(errors)


def _register(rule: Rule, rules: dict[str, Rule], errors: list[str]) -> None:
    other = next((other for other in rules.values() if rule.code == other.code or rule.name == other.name), None)
    if other is None:
        rules[rule.code] = rule
    elif type(other) is not type(rule):
        errors.append(f"{type(rule).__module__} and {type(other).__module__} both define {rule.code} or {rule.name}")


def _rule_classes(target: object, errors: list[str]) -> Iterator[type[Rule]]:
    if isinstance(target, type) and issubclass(target, Rule):
        yield target
        return
    if not isinstance(target, ModuleType):
        raise TypeError("the entry point is not a package, a module or a Rule subclass")
    for module in (target, *_public_modules(target, errors)):
        for value in list(vars(module).values()):
            is_rule = isinstance(value, type) and issubclass(value, Rule) and hasattr(value, "code")
            if is_rule and value.__module__ == module.__name__:
                yield value


def _public_modules(package: ModuleType, errors: list[str]) -> Iterator[ModuleType]:
    import pkgutil

    # A plugin's subpackages may be its tests, so only ours are walked.
    walk = pkgutil.walk_packages if package.__name__ == _BUILT_IN else pkgutil.iter_modules
    for found in walk(getattr(package, "__path__", ()), f"{package.__name__}."):
        if found.name.rpartition(".")[2].startswith("_"):
            continue
        try:
            yield importlib.import_module(found.name)
        except (Exception, SystemExit) as error:
            errors.append(f"the rules in {found.name} did not load: {describe(error)}")
