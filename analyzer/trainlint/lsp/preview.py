"""A first answer to an edit of a Python file whose runs take long to evaluate.

The file's own calls are checked anew, and what the runs gave before is carried along with its lines. The whole check
follows, and corrects it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from trainlint.lsp.buffers import saved_content
from trainlint.lsp.line_edit import Carrier, LineEdit
from trainlint.lsp.project import Checked
from trainlint.sources.discovery import kind_of
from trainlint.sources.text import decode

# Work is counted in the evaluator's steps, and not timed, so that a busy machine changes nothing that is published.
QUICK_ENOUGH = 4_000
"""About 50 ms."""
STEPS_FOR_A_RUN = 600
STEPS_FOR_A_LINE = 1.5
STEPS_FOR_A_FILE_IN_SCOPE = 4


def edited_files(checked: Checked) -> list[str]:
    """The files, open now or then, that are not as they were checked."""
    now = checked.pipeline.workspace.overlay
    return [path for path in now.keys() | checked.contents if _content(path, now) != _content(path, checked.contents)]


def is_worth_previewing(checked: Checked, path: str) -> bool:
    """An edit of a config or a launch script shows only in the runs, so there is nothing to say before them."""
    if kind_of(path) != "python":
        return False
    runs = [found.run for found in checked.analysis.all_runs if path in found.files]
    lines = _content(path, checked.contents).count(b"\n") if runs else 0
    steps = sum(STEPS_FOR_A_RUN + run.steps for run in runs) + STEPS_FOR_A_FILE_IN_SCOPE * len(checked.scope.files)
    return steps + STEPS_FOR_A_LINE * lines > QUICK_ENOUGH


def previewed(checked: Checked, path: str) -> Checked:
    """Raises Overwritten where the edit changed a line that a run rests on, since its findings are then in doubt."""
    contents = dict(checked.pipeline.workspace.overlay)
    edit = LineEdit.between(*(decode(path, _content(path, state)) for state in (checked.contents, contents)))
    carrier = checked.carrier if checked.carrier and checked.carrier.path == path else Carrier(path)
    last = checked.analysis
    runs = [carrier.carried(found, edit) if path in found.files else found for found in last.runs]
    files = {file: carrier.carried(verdict, edit) for file, verdict in last.files.items() if file.path != path}
    if file := next((file for file in (*last.files, *checked.scope.files) if file.path == path), None):
        checked.pipeline.memo.begin_check()
        importers = [found.run for found in runs if found.counts and path in found.run.code]
        files[file] = checked.pipeline.check_file(file, importers)
    analysis = replace(last, all_runs=runs, runs=runs, files=files)
    report = checked.reporter.report(analysis)
    return replace(checked, contents=contents, analysis=analysis, report=report, carrier=carrier)


def _content(path: str, open_files: Mapping[str, bytes]) -> bytes:
    return open_files[path] if path in open_files else saved_content(path)
