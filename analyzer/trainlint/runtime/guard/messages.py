"""What the guard prints."""

import sys

from trainlint.masking import mask
from trainlint.model import Finding, Span

CHECKED = "the guard checked the first forward pass on rank 0, and found no fault"
NOT_CHECKED = "the guard did not check this job"
COMPILED = "the model is compiled, and hooks would change its graphs"


def describe(finding: Finding) -> str:
    lines = [f"{finding.severity}[{finding.code}] {finding.rule}: {finding.message}"]
    if finding.span:
        lines.append(_cite(finding.label, finding.span))
    lines += [_cite(reason.text, reason.span) for reason in finding.related]
    lines += [f"  unknown: {unknown}" for unknown in finding.unknowns]
    return mask("\n".join([*lines, f"  help: {finding.help}"] if finding.help else lines))


def _cite(text: str, span: Span | None) -> str:
    return f"  {span.path}:{span.line}: {text}" if span else f"  {text}"


def say(text: str) -> None:
    print(f"trainlint: {mask(text)}", file=sys.stderr, flush=True)
