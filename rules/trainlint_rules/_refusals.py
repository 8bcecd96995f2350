"""Reports what a framework's own checks refuse."""

from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run, Truth


def refusal_findings(rule: Rule, run: Run, topic: str) -> Iterator[Finding]:
    for refusal in run.refusals:
        applies = refusal.applies
        if refusal.topic == topic and applies.holds >= Truth.MAYBE:
            yield rule.finding(
                "error" if refusal.error and applies.holds is Truth.YES else "warning",
                refusal.what,
                applies.reasons,
                symptom=refusal.error,
                unknowns=() if applies.known else (applies.why_unknown,),
                help=refusal.advice,
            )
