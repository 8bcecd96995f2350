"""Which rules are reported, and where."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from trainlint.model import Finding, Rule
from trainlint.registry import ENTRY_POINT_GROUP, load_errors
from trainlint.settings import Settings, UsageError, suggestion
from trainlint.sources.ignores import matches


def specificity(selector: str, code: str, name: str) -> int:
    """How closely a code, a prefix of codes, a name or `ALL` picks a rule; 0 if it does not."""
    if selector.lower() == name:
        return len(code) + 1
    if selector.upper() == "ALL":
        return 1
    return len(selector) + 1 if selector and code.upper().startswith(selector.upper()) else 0


def unknown_rule(selector: str, rules: Sequence[Rule]) -> str:
    return f"unknown rule `{selector}`{suggestion(selector, (word for r in rules for word in (r.code, r.name)))}"


def require_rules(rules: Sequence[Rule]) -> Sequence[Rule]:
    """With no rules, every project would pass."""
    if not rules:
        cause = "; ".join(load_errors()) or f"nothing is installed under the {ENTRY_POINT_GROUP} entry point"
        raise UsageError(f"no rules were found: {cause}")
    return rules


class Selection:
    """As in ruff, the more specific of a `select` and an `ignore` wins, and `ignore` wins a tie."""

    def __init__(self, settings: Settings, rules: Sequence[Rule], root: str) -> None:
        self._root = root
        self._per_file = settings.per_file_ignores
        per_file = (selector for selectors in self._per_file.values() for selector in selectors)
        for selector in (*settings.select, *settings.ignore, *per_file):
            if not any(specificity(selector, rule.code, rule.name) for rule in rules):
                raise settings.error(selector, unknown_rule(selector, rules))
        self.codes = {
            rule.code
            for rule in rules
            if _closest(settings.select or ["ALL"], rule.code, rule.name)
            > _closest(settings.ignore, rule.code, rule.name)
        }

    def ignored_in_file(self, finding: Finding) -> bool:
        """Like a suppression comment, a pattern applies at any of the lines that the finding cites."""
        patterns = [
            glob for glob, selectors in self._per_file.items() if _closest(selectors, finding.code, finding.rule)
        ]
        return bool(patterns) and any(matches(span.path, patterns, self._root) for span in finding.cited)


def _closest(selectors: Iterable[str], code: str, name: str) -> int:
    return max((specificity(selector, code, name) for selector in selectors), default=0)
