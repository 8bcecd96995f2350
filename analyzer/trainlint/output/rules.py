"""The rules' own text as reference pages."""

from __future__ import annotations

from collections.abc import Sequence

from trainlint.model import Rule

EVIDENCE = {"cpu": "run on a CPU", "gpu": "run on a GPU", "source": "read from source"}


def rule_page(rule: Rule, level: int = 1) -> str:
    """Markdown, under a heading of that level."""
    heading = f"{'#' * level} {rule.name} ({rule.code})"
    return f"{heading}\n\n{rule.explanation}\n\nHow it is known: {EVIDENCE[rule.evidence]}.\n"


def rule_list(rules: Sequence[Rule]) -> str:
    longest = max(len(rule.name) for rule in rules)
    return "".join(f"{rule.code}  {rule.name:<{longest}}  {rule.summary}\n" for rule in rules)
