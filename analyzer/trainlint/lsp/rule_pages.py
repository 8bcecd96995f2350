"""The page that a diagnostic's code links to."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from trainlint.engine.caching.cache import cache_folder
from trainlint.output.rules import rule_page
from trainlint.registry import load_rules


@cache
def rule_link(code: str) -> str | None:
    """The URI of the rule's text, written to the cache folder; None where that cannot be done."""
    rule = next((rule for rule in load_rules() if rule.code == code), None)
    if rule is None:
        return None
    page = Path(cache_folder(), "rules", f"{code}.md").absolute()
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(rule_page(rule), encoding="utf-8")
    except OSError:
        return None
    return page.as_uri()
