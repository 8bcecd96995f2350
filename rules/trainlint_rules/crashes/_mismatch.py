"""What the rules about a library's interface share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainlint.knowledge.requirements import completed
from trainlint.model import Cause, Crash, Finding, Mismatch, Remedy, Rule, Run, Truth
from trainlint_rules._names import install_accepting
from trainlint_rules.crashes._crash import report_crash


def mismatches(run: Run, kind: str) -> Iterator[tuple[Crash, Mismatch]]:
    """Not those behind a test of a version, of something else that a library answers, or of the kind of model."""
    for crash in run.crashes:
        is_tested = not crash.reached.known and crash.reached.cause in (Cause.RELEASE, Cause.LIBRARY, Cause.MODEL)
        if crash.kind == kind and crash.mismatch and not is_tested:
            yield crash, crash.mismatch


def report_mismatch(
    rule: Rule, run: Run, crash: Crash, advice: str = "", remedies: Sequence[Remedy] = ()
) -> Iterator[Finding]:
    """With no other advice, it names a release in which the line works."""
    mismatch = crash.mismatch
    assert mismatch
    advice = advice or crash.advice
    if not advice:
        install = completed(install_accepting(run.versions[mismatch.library], mismatch.free_of_it), run.versions)
        advice, remedies = (install.title, [install]) if install and install.changes else ("", [])
        is_removed = mismatch.free_of_it and run.versions[mismatch.library].at_most(mismatch.free_of_it[-1]) is Truth.NO
        if is_removed and crash.kind == "library-name":
            advice = f"do without it: {mismatch.library} {mismatch.free_of_it[-1]} is the last release that has it"
            remedies = []
    if mismatch.doubt:
        crash = replace(crash, reached=replace(crash.reached, open=True, why_unknown=mismatch.doubt))
    return report_crash(rule, replace(crash, candidates=(), advice=advice), remedies=remedies)
