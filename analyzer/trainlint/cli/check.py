"""`trainlint check`."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from trainlint.cli import options
from trainlint.cli.terminal import ProgressLine, complain, emit, print_failures, print_report
from trainlint.engine import Checker, Report
from trainlint.engine.caching.cache import cache_folder
from trainlint.engine.caching.workers import Workers, available_cores
from trainlint.engine.discovery.scope import Scope
from trainlint.masking import mask
from trainlint.model import Problem
from trainlint.output.text import counted, printable, relative
from trainlint.settings import Settings, UsageError, load_settings
from trainlint.sources.discovery import project_root

if TYPE_CHECKING:
    from trainlint.engine.remedies.fixing import Fixed

DEFAULT_BASELINE = "trainlint-baseline.json"

Fix = Annotated[bool, typer.Option("--fix", help="Apply the fixes that keep the run's behaviour.")]
UnsafeFixes = Annotated[bool, typer.Option("--unsafe-fixes", help="Include the fixes that change it.")]
Diff = Annotated[bool, typer.Option("--diff", help="Print the fixes and write nothing. Exit with 1 if there are any.")]
Affected = Annotated[
    bool, typer.Option("--affected", help="Take the paths as changed files, and report on the runs that read them.")
]
Baseline = Annotated[str | None, typer.Option(metavar="FILE", help="Leave out the findings that this file lists.")]
WriteBaseline = Annotated[bool, typer.Option("--write-baseline", help="Accept today's findings into the baseline.")]
ReportUnused = Annotated[
    bool, typer.Option("--report-unused-suppressions", help="Warn of comments that suppress nothing.")
]
Strict = Annotated[
    bool | None, typer.Option("--strict/--no-strict", help="Exit with 2 unless every training run was followed.")
]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")]


def check(
    context: typer.Context,
    paths: options.Paths = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    exclude: options.Exclude = None,
    output_format: options.OutputFormat = None,
    fail_on: options.FailOn = None,
    exit_zero: options.ExitZero = False,
    strict: Strict = None,
    fix: Fix = False,
    unsafe_fixes: UnsafeFixes = False,
    diff: Diff = False,
    target: options.Target = None,
    python: options.Python = None,
    model_folder: options.ModelFolder = None,
    gpu: options.Gpu = None,
    deepspeed: options.DeepSpeed = None,
    accelerate_config: options.AccelerateConfig = None,
    affected: Affected = False,
    baseline: Baseline = None,
    write_baseline: WriteBaseline = False,
    report_unused_suppressions: ReportUnused = False,
    config: options.Config = None,
    no_cache: NoCache = False,
) -> None:
    """Lint the training runs in these files and folders, or the launch command after `--`."""
    if write_baseline and (affected or diff):
        raise UsageError("--write-baseline cannot be combined with --affected or --diff")
    tops, changed = ([], [*(paths or ()), *_deleted_in_commit()]) if affected else (paths or [], None)
    settings = options.settings_from(**{**context.params, "paths": tops})
    checker = Checker(
        replace(settings, baseline=None) if write_baseline else settings,
        cache=None if no_cache else cache_folder(),
        workers=Workers(available_cores(), ProgressLine()),
    )
    fixed = checker.fix(tops, context.obj, changed, unsafe=unsafe_fixes) if fix or diff else None
    unwritten = _apply(fixed) if fixed and not diff else ()
    if write_baseline and not unwritten:
        path = settings.baseline or os.path.abspath(DEFAULT_BASELINE)
        _write_baseline(path, checker.begin(tops, context.obj), checker, load_settings(tops, config))
        raise typer.Exit(0)
    report = checker.check(tops, context.obj, changed)
    report = replace(report, failures=(*report.failures, *unwritten))
    if fixed and diff:
        status = _print_diff(fixed, report)
    else:
        report = report.strictly() if settings.strict else report
        print_report(report, settings.output_format)
        status = report.exit_status(settings.fail_on)
    raise typer.Exit(0 if exit_zero and status == 1 else status)


def _deleted_in_commit() -> list[str]:
    """pre-commit gives its hooks only the files that still exist."""
    if not os.environ.get("PRE_COMMIT"):
        return []
    import subprocess

    refs = [os.environ.get(f"PRE_COMMIT_{end}_REF", "") for end in ("FROM", "TO")]
    command = ["git", "diff", "--name-only", "--relative", "--no-renames", "--diff-filter=D", "-z"]
    listing = subprocess.run([*command, "...".join(refs) if all(refs) else "--cached"], capture_output=True).stdout
    return os.fsdecode(listing).split("\0")[:-1]


def _apply(fixed: Fixed) -> list[Problem]:
    from trainlint.editing import write_files

    problems = write_files(fixed.contents)
    if not problems:
        emit(f"Fixed {_amount(fixed)}.\n", sys.stderr)
    return problems


def _print_diff(fixed: Fixed, report: Report) -> int:
    from trainlint.editing import unified_diff

    for path, content in fixed.contents.items():
        # Piped, it stays exact, so that `patch -p0` takes it.
        piped = not sys.stdout.isatty()
        diff = unified_diff(printable(relative(path)), fixed.originals[path], content, exact=piped)
        lines = (printable(line.removesuffix("\r")) for line in diff.split("\n"))
        emit(mask(diff).encode(errors="surrogateescape") if piped else "\n".join(lines))
        if piped and mask(diff) != diff:
            complain(f"a secret in {relative(path)} was masked, so this patch will not apply; use --fix", "warning")
    print_failures(report)
    emit(f"Would fix {_amount(fixed)}.\n", sys.stderr)
    return 2 if report.exit_status() == 2 else int(bool(fixed.contents))


def _amount(fixed: Fixed) -> str:
    return f"{counted(fixed.count, 'finding')} in {counted(len(fixed.contents), 'file')}"


def _write_baseline(path: str, scope: Scope, checker: Checker, on_file: Settings) -> None:
    from trainlint.engine.reporting.accepting import write_baseline

    report, kept = write_baseline(path, scope, checker.pipeline)
    print_failures(report)
    if report.exit_status() == 2:
        raise UsageError("the check is incomplete, so no baseline was written")
    others = f", and kept {kept:,} that this check did not cover" if kept else ""
    emit(printable(f"Wrote {counted(len(report.findings), 'finding')} to {relative(path)}{others}.") + "\n")
    if on_file.baseline != path:
        setting = f'`baseline = "{os.path.relpath(path, on_file.root or project_root(path))}"`'
        place = relative(on_file.source) if on_file.source else "trainlint.toml"
        complain(f"checks and hooks ignore this file until {place} has {setting}, or they get --baseline", "note")
