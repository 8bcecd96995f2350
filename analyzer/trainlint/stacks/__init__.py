"""What each training library does to a run."""

from __future__ import annotations

from trainlint.model import Plan, Run
from trainlint.sources.workspace import Workspace


def evaluate_run(plan: Plan, workspace: Workspace) -> Run:
    # Imported here so that a check with no runs never loads the evaluator.
    from trainlint.stacks.run.assemble import assemble
    from trainlint.stacks.run.start import start

    return assemble(start(plan, workspace))
