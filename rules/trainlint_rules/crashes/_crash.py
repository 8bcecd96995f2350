"""The one way in which an exception becomes a finding."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from trainlint.model import Conditions, Crash, Finding, Reason, Remedy, Rule, Run
from trainlint_rules._names import nearest


def report_crash(rule: Rule, crash: Crash, advice: str = "", remedies: Iterable[Remedy] = ()) -> Iterator[Finding]:
    """An error where every path leads to it, and else a warning. The nearest name is better advice than `advice`."""
    conditions = Conditions()
    conditions.add(crash.reached.holds, (Reason("this raises", crash.span), *crash.reasons), crash.reached.why_unknown)
    close = nearest(crash.name, set(crash.candidates) - {crash.name}, cutoff=0.75)
    said = f"{crash.error}: {crash.message}" if crash.message else crash.error
    said = crash.message if said.startswith("SystemExit: error: ") else said  # argparse prints no traceback
    yield from rule.report(
        conditions,
        "the run",
        f"stop {crash.phase}: {said}",
        symptom=said,
        remedies=remedies,
        help=f"did you mean `{close}`?" if close else crash.advice or advice,
    )


class ReportsCrashes:
    """For a rule that reports each crash of one kind."""

    kind: ClassVar[str]
    advice: ClassVar[str] = ""

    def check_run(self, run: Run) -> Iterator[Finding]:
        assert isinstance(self, Rule)
        for crash in run.crashes:
            if crash.kind == self.kind:
                yield from report_crash(self, self.placed(crash, run), self.advice)

    def placed(self, crash: Crash, run: Run) -> Crash:
        return crash
