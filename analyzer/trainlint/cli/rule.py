"""`trainlint rule`."""

from __future__ import annotations

from typing import Annotated

import typer

from trainlint.cli.terminal import emit, print_failures
from trainlint.engine import Report
from trainlint.engine.reporting.selection import require_rules, specificity, unknown_rule
from trainlint.engine.reporting.suppressions import UnusedSuppression
from trainlint.output.rules import rule_list, rule_page
from trainlint.registry import load_errors, load_rules
from trainlint.settings import UsageError


def rule(name: Annotated[str, typer.Argument(metavar="[NAME|CODE]", show_default=False)] = "ALL") -> None:
    """Explain one rule, or list those with a prefix, or list all."""
    rules = require_rules(load_rules())
    chosen = [rule for rule in rules if specificity(name, rule.code, rule.name)]
    if not chosen and specificity(name, UnusedSuppression.code, UnusedSuppression.name):
        chosen = [UnusedSuppression()]  # It has a flag of its own, and is not among the rules that can be selected.
    if not chosen:
        raise UsageError(unknown_rule(name, rules))
    emit(rule_page(chosen[0]) if len(chosen) == 1 else rule_list(chosen))
    report = Report(internal_errors=tuple(load_errors()))
    print_failures(report)
    raise typer.Exit(report.exit_status())
