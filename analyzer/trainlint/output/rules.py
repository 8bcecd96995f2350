"""The rules' own text as reference pages."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainlint.model import Rule

EVIDENCE = {"cpu": "run on a CPU", "gpu": "run on a GPU", "source": "read from source"}
_FENCE_OR_HEADING = re.compile(r"(^```.*?^```)|^#+ ", re.MULTILINE | re.DOTALL)


def rule_page(rule: Rule, level: int = 1) -> str:
    """Markdown, under a heading of that level."""
    page = f"# {rule.name} ({rule.code})\n\n{rule.explanation}\n\nHow it is known: {EVIDENCE[rule.evidence]}.\n"
    return _FENCE_OR_HEADING.sub(lambda match: match[1] or "#" * (level - 1) + match[0], page)


def rule_list(rules: Sequence[Rule]) -> str:
    longest = max(len(rule.name) for rule in rules)
    return "".join(f"{rule.code}  {rule.name:<{longest}}  {rule.summary}\n" for rule in rules)
