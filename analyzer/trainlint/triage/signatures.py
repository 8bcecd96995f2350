"""Which rules an error message points to."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainlint.model import Rule

MAX_MESSAGE_LENGTH = 6000
"""How much of a message is searched, which bounds backtracking."""


class Signatures:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._compiled: list[tuple[Rule, re.Pattern[str], re.Pattern[str]]] = []
        self.errors: list[str] = []
        for rule in rules:
            for signature in rule.signatures:
                try:
                    self._compiled.append((rule, re.compile(signature.pattern), re.compile(signature.detail)))
                except re.error as error:
                    self.errors.append(f"rule {rule.code} ({rule.name}) has a signature that is not valid: {error}")

    @property
    def patterns(self) -> list[str]:
        return [pattern.pattern for _, pattern, _ in self._compiled]

    def matching(self, message: str) -> tuple[Rule, ...]:
        """The rules that match, best first: by a detail, then by the longer stretch of text."""
        scored = [
            ((bool(detail.pattern), len(match[0])), rule)
            for rule, pattern, detail in self._compiled
            if (match := pattern.search(message)) and detail.search(message)
        ]
        return tuple(dict.fromkeys(rule for _, rule in sorted(scored, key=lambda pair: pair[0], reverse=True)))

    def resembling(self, message: str) -> tuple[Rule, ...]:
        """The rules that would match but for a detail, which the log may have lost."""
        return tuple(dict.fromkeys(rule for rule, pattern, _ in self._compiled if pattern.search(message)))
