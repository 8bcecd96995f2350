"""Reports what a framework's own checks refuse."""

from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run, Truth


def refusal_findings(rule: Rule, run: Run, topic: str) -> Iterator[Finding]:
    for refusal in run.refusals:
        applies = refusal.applies
        if refusal.topic == topic and applies.holds >= Truth.MAYBE:
            certain = applies.holds is Truth.YES
            consequence = refusal.outcome and f"the run {'will' if certain else 'may'} {refusal.outcome}: "
            yield rule.finding(
                "error" if refusal.error and certain else "warning",
                consequence + refusal.what,
                applies.reasons,
                symptom=refusal.error,
                unknowns=() if applies.known else (applies.why_unknown,),
                help=refusal.advice,
            )
