"""Reports what stops a launch before its program starts."""

from collections.abc import Iterator

from trainlint.model import Conditions, Finding, Reason, Rule, Run


def obstacle_findings(rule: Rule, run: Run, topic: str) -> Iterator[Finding]:
    for obstacle in run.launch.obstacles if run.launch else ():
        if obstacle.topic == topic:
            conditions = Conditions()
            conditions.add(obstacle.holds.holds, obstacle.holds.reasons, obstacle.holds.why_unknown)
            yield from rule.report(
                conditions,
                obstacle.subject,
                obstacle.outcome,
                also=[Reason("this launch is lost", run.entry)] if topic == "file" else [],
                symptom=obstacle.symptom,
                remedies=[obstacle.remedy] if obstacle.remedy else [],
                help=obstacle.advice,
            )
