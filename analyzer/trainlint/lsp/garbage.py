"""Collects garbage between checks. Left to itself, the collector stalls an edit for longer than a check takes."""

from __future__ import annotations

import gc

CHECKS_BETWEEN_FULL_COLLECTIONS = 100


class Collector:
    def __init__(self) -> None:
        self._checks = 0

    def after_check(self, is_idle: bool) -> None:
        """A full collection walks every parse, so it waits for a pause in the typing."""
        self._checks += not is_idle
        is_due = is_idle and self._checks >= CHECKS_BETWEEN_FULL_COLLECTIONS
        gc.collect(2 if is_due else 1)
        if is_due:
            self._checks = 0
