"""Jobs that are described in YAML."""

from __future__ import annotations

from collections.abc import Iterator

from trainlint.launch.carriers import Job, kubernetes, skypilot
from trainlint.launch.carriers.embedded import read_source
from trainlint.model import Problem, Span
from trainlint.sources.config_limits import Malformed
from trainlint.sources.job_scripts import holds_launch
from trainlint.sources.workspace import Unreadable, Workspace
from trainlint.sources.yaml_reader import read_all


def jobs(path: str, workspace: Workspace, root: str) -> Iterator[Job]:
    source = read_source(workspace, path)
    try:
        documents = read_all(source.text)
    except Malformed as error:
        if not holds_launch(source.text.content.encode()):
            return  # Most often a template.
        reason = f"a launch command is not followed: {error.reason}"
        raise Unreadable(Problem(source.text.span(error.offset, error.offset), reason)) from None
    found = [
        job
        for document in documents
        for job in (*kubernetes.jobs(document, source, workspace, root), *skypilot.jobs(document, source))
    ]
    if not found and holds_launch(source.text.content.encode()):
        reason = "a launch command in this kind of YAML is not followed; give it after `--`, or declare it under `runs`"
        raise Unreadable(Problem(Span(path), reason))
    yield from found
