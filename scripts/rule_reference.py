"""Writes docs/rules.md from the rules' own text."""

from pathlib import Path

from trainlint.output.rules import EVIDENCE, rule_page
from trainlint.registry import load_errors, load_rules

PAGE = Path(__file__).resolve().parents[1] / "docs" / "rules.md"
HEADER = """\
# Rules

`python scripts/rule_reference.py` writes this page from the rules' own text. `trainlint rule NAME` prints one entry.

| Code | Name | The fault | How it is known |
|---|---|---|---|
"""


def reference() -> str:
    if load_errors():
        raise SystemExit("\n".join(load_errors()))
    rules = [rule for rule in load_rules() if type(rule).__module__.startswith("trainlint_rules.")]
    rows = (
        f"| {rule.code} | [{rule.name}](#{rule.name}-{rule.code.lower()}) "
        f"| {rule.summary.replace('|', '&#124;')} | {EVIDENCE[rule.evidence]} |\n"
        for rule in rules
    )
    return "\n".join([HEADER + "".join(rows), *(rule_page(rule, level=2) for rule in rules)])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
