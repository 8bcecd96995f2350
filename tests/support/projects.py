"""Writes small projects and lints them, for tests that start from files."""

import textwrap
from pathlib import Path

import trainlint
from trainlint.engine import Checker
from trainlint.engine.analysis import analyse
from trainlint.engine.remedies.advisor import Advisor
from trainlint.engine.reporting.reporter import Reporter

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASES = FIXTURES / "cases"


def write(root, files):
    """Write `{relative path: text or bytes}` under `root`. Text is dedented."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
    return Path(root)


def read(root):
    """A project on disk, as `write` takes it."""
    return {str(path.relative_to(root)): path.read_bytes().decode() for path in root.rglob("*") if path.is_file()}


def case(name, twin="broken"):
    (folder,) = CASES.glob(f"*/{name}/{twin}")
    return read(folder)


def edited(files, name, old, new):
    """A copy of the project with one replacement, which must apply."""
    assert old in files[name], f"{old!r} is not in {name}"
    return {**files, name: files[name].replace(old, new)}


def lint(root, files):
    """The findings for a project."""
    return without_placeholders(trainlint.check([str(write(root, files))]).findings)


def without_placeholders(findings):
    """In a test's few lines of code, a name that nothing defines stands for any value."""
    return [finding for finding in findings if finding.code not in ("TL501", "TL502")]


def verdict(root, files, code):
    """The highest severity that the rule reports for the project, or None."""
    found = {finding.severity for finding in lint(root, files) if finding.code == code}
    return next((severity for severity in ("error", "warning", "note") if severity in found), None)


def held_remedies(path, code):
    """All the remedies that hold for the one finding of that rule, as an editor would ask for them."""
    checker = Checker()
    scope, pipeline = checker.begin([str(path)]), checker.pipeline
    analysis = analyse(scope, pipeline)
    (finding,) = [one for one in Reporter(pipeline, scope.root).report(analysis).findings if one.code == code]
    return Advisor(pipeline, analysis, scope).remedies(finding)
