"""What `doctor` prints, in each format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from trainlint.cli.terminal import emit, print_report, use_colour
from trainlint.engine import Report
from trainlint.model import Finding, Reason, Severity
from trainlint.output.json_report import entry_name
from trainlint.output.text import Style, counted, printable
from trainlint.registry import load_rules
from trainlint.runtime.doctor.probe import Result
from trainlint.runtime.doctor.probes.libraries import LATER_FLASH, MODULES
from trainlint.runtime.doctor.stack import Card, Library, Stack
from trainlint.settings import OutputFormat
from trainlint.triage.wording import shortened, spell_ranks

MAX_DETAIL = 330
MAX_RUNS_NAMED = 3
INDENT = " " * 9
_MEANINGS: tuple[tuple[Severity, str], ...] = (
    ("error", "would stop the job"),
    ("warning", "may stop the job"),
    ("note", "would stop a job that is set up so"),
)


def exit_status(lint_status: int, results: Sequence[Result], fail_on: Severity) -> int:
    return max(lint_status, int(any(result.fails(fail_on) for result in results)))


def print_examination(stack: Stack, report: Report | None, results: Sequence[Result], format: OutputFormat) -> None:
    """`report` is None where no run was given."""
    if format == "json":
        probes = [entry for result in results for entry in _json(result)]
        print_report(report or Report(), format, {"stack": asdict(stack), "probes": probes})
        return
    if format != "sarif":
        style = Style(use_colour())
        lines = [*_stack_lines(stack), ""] if format != "concise" else []
        lines += (line for result in results for line in _result_lines(result, style, brief=format == "concise"))
        emit("\n".join([*lines, "", _summary(stack, results), *([""] if report else [])]) + "\n")
    if format in ("github", "sarif"):
        print_report(_with_failed_probes(report or Report(), results), format)
    elif report:
        print_report(report, format)


def _json(result: Result) -> Iterator[dict[str, object]]:
    yield {
        "name": result.name,
        "status": result.status,
        "detail": result.detail,
        "setting": result.setting,
        "severity": result.severity,
        "unknowns": result.unknowns,
        "runs": [entry_name(entry) for entry in result.runs],
        "ranks": result.ranks,
    }
    for remedy in result.remedies:
        yield from _json(replace(remedy, name=f"remedy:{result.name}", runs=result.runs, ranks=result.ranks))


def _stack_lines(stack: Stack) -> Iterator[str]:
    build = {"CUDA": stack.cuda, "ROCm": stack.rocm, "NCCL": stack.nccl, "driver": stack.driver}
    rows = [("python", f"{stack.python} ({stack.interpreter} on {stack.host})")]
    rows += [
        (name, _library(stack.libraries.get(name)))
        for name in MODULES
        if name in stack.libraries or name not in LATER_FLASH
    ]
    rows += [(name, version) for name, version in build.items() if version]
    rows += [(f"GPU {index}", _card(card)) for index, card in enumerate(stack.gpus)]
    return (printable(f"{name:<14}{text}") for name, text in rows)


def _library(library: Library | None) -> str:
    if library is None:
        return "not installed"
    state = {True: "", False: ", does not import", None: ", not imported"}[library.imports]
    return (library.version or "unknown version") + state


def _card(card: Card) -> str:
    capability = f"capability {card.capability[0]}.{card.capability[1]}" if card.capability else ""
    bf16 = {True: "native bf16", False: "no native bf16", None: ""}[card.bf16]
    return ", ".join(filter(None, (card.name, capability, f"{card.memory / 2**30:.0f} GiB", bf16)))


def _result_lines(result: Result, style: Style, brief: bool) -> Iterator[str]:
    role = {"passed": "help", "skipped": "dim", "failed": result.severity}[result.status]
    title = f"{style(f'{result.status:<8}', role)} {printable(result.name)}"
    setting = f" ({result.setting})" if result.setting else ""
    if result.status != "failed":
        yield title + printable(f"{setting}: {_short(result.detail)}")
    elif brief:
        yield title + printable(f"{setting}: {result.severity}: {_short(result.detail)}")
    else:
        yield title + printable(setting)
        yield from (INDENT + printable(line) for line in (_short(result.detail), *_explanation(result)))


def _explanation(result: Result) -> Iterator[str]:
    if result.ranks:
        yield f"on {spell_ranks(result.ranks)}"
    runs = ", ".join(map(entry_name, result.runs[:MAX_RUNS_NAMED]))
    runs += f" and {more} more" if (more := len(result.runs) - MAX_RUNS_NAMED) > 0 else ""
    if result.severity == "note":
        yield "note: this matters only to a job that is set up so"
    elif result.unknowns:
        yield f"warning: {runs or 'the run'} may be set up so; not known: {', '.join(result.unknowns)}"
    elif result.severity == "warning":
        yield f"warning: {f'the run at {runs}' if runs else 'the job'} may depend on this"
    else:
        yield f"error: {f'the run at {runs}' if runs else 'the job'} depends on this"
    for remedy in result.remedies:
        outcome = "tried, and it works" if remedy.status == "passed" else f"{remedy.status}: {_short(remedy.detail)}"
        yield f"remedy: {remedy.setting} ({outcome})"


def _short(text: str) -> str:
    return shortened(text, MAX_DETAIL)


def _summary(stack: Stack, results: Sequence[Result]) -> str:
    statuses = [result.status for result in results]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    where = f" on {stack.device}" if stack.device else ""
    failed = [result.severity for result in results if result.status == "failed"]
    verdicts = [f" {counted(failed.count(level), 'failure')} {text}." for level, text in _MEANINGS if level in failed]
    if skipped := dict.fromkeys(result.name for result in results if result.status == "skipped"):
        verdicts.append(f" Not tried: {', '.join(skipped)}.")
    return f"{counted(len(results), 'probe')}{where}: {counts}.{''.join(verdicts)}"


def _with_failed_probes(report: Report, results: Sequence[Result]) -> Report:
    """Annotations and SARIF know only findings, so a failure that no finding already tells of becomes one."""
    codes = {rule.name: rule.code for rule in load_rules()}
    told = {(finding.rule, finding.severity) for finding in report.findings}
    failed = [result for result in results if result.status == "failed" and (result.name, result.severity) not in told]
    findings = [
        Finding(
            codes.get(result.name, result.name),
            result.name,
            result.severity,
            f"the probe failed: {result.detail}",
            next(iter(result.runs), None),
            result.setting,
            tuple(map(Reason, _explanation(result))),
        )
        for result in failed
    ]
    return replace(report, findings=(*report.findings, *findings))
