"""Each section of the Markdown suites gets the findings and values that are marked in it, and no other."""

import ast
import os
from collections import defaultdict

import pytest

import trainlint
from support.projects import without_placeholders, write
from support.suites import SUITES, sections
from trainlint.engine import Checker
from trainlint.model import Plan, Span
from trainlint.script import statements
from trainlint.script.convert import NotPlain, to_plain
from trainlint.script.values import MISSING, External, Unknown, options
from trainlint.settings import load_settings
from trainlint.sources.workspace import Workspace
from trainlint.stacks import evaluate_run


def described(value):
    if isinstance(value, External):
        return value.name
    if isinstance(value, Unknown):
        return "unknown"
    try:
        return repr(to_plain(value))
    except NotPlain:
        return "missing" if value is MISSING else f"<{type(value).__name__}>"


def revealed_values(root):
    """What each expression statement can give, by file and line, over every time that a run reaches it."""
    seen = defaultdict(set)

    def reveal(ev, node, frame):
        span = frame.scope.code.span(node)
        values = options(ev.evaluate(node.value, frame))
        seen[os.path.relpath(span.path, root), span.end_line].update(map(described, values))

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(statements.HANDLERS, ast.Expr, reveal)
        Checker(load_settings([root])).runs([root])
        if not seen:  # Nothing launches it, and it does not look like training.
            script = os.path.join(root, "train.py")
            evaluate_run(Plan(Span(script), root, file=script), Workspace())
    return seen


def mismatches(section, folder, is_whole=False):
    root = str(write(folder, section.project))
    findings = list(trainlint.check(root).findings)
    seen = revealed_values(root) if any(mark.kind == "revealed" for mark in section.marks) else {}

    def place(finding):
        span = finding.span or Span(root)
        return os.path.relpath(span.path, root), 1 if span.cell else span.line

    for mark in sorted(section.marks, key=lambda mark: not mark.words):
        at = (mark.path, mark.line)
        if mark.kind == "revealed":
            values = seen.get(at) or {"unreachable"}
            if values != set(mark.subject.split(" | ")):
                yield at, f"revealed {' | '.join(sorted(values))}, not {mark.subject}"
            continue
        alike = (f for f in findings if (place(f), f.severity, f.code) == (at, mark.kind, mark.subject))
        if match := next((finding for finding in alike if mark.words in finding.message), None):
            findings.remove(match)
        else:
            yield at, f"missing {mark.kind}: [{mark.subject}] {mark.words}".rstrip()
    noted = {mark.subject for mark in section.marks if mark.kind == "note"}
    for finding in findings if is_whole else without_placeholders(findings):
        if finding.severity != "note" or finding.code in noted:
            yield place(finding), f"unexpected {finding.severity}: [{finding.code}] {finding.message}"


def every_section():
    for page in sorted(SUITES.rglob("*.md")):
        name = page.relative_to(SUITES).as_posix()
        for section in sections(page.read_text(encoding="utf-8"), name):
            yield pytest.param(page, section, id=" - ".join([name, *section.titles[1:]]))


@pytest.mark.parametrize(("page", "section"), list(every_section()))
def test_section(page, section, tmp_path):
    report = []
    for (path, line), problem in mismatches(section, tmp_path, is_whole=page.parent.name == "crashes"):
        source = section.project.get(path, b"").decode().splitlines()[line - 1 : line]
        report += [f"{path}:{line}: {problem}", *(f"    {text.strip()}" for text in source)]
    if report:
        pytest.fail("\n".join([f"{page}:{section.line}", *report]), pytrace=False)


def test_the_contributor_guides_example_passes(tmp_path):
    example = (SUITES.parents[1] / "CONTRIBUTING.md").read_text(encoding="utf-8").split("````")[1]
    problems = [list(mismatches(section, tmp_path / str(section.line))) for section in sections(example)]
    assert problems == [[], []]


BOTH = 'import transformers as t\nt.Trainer(m, t.TrainingArguments("o", fp16=True, bf16=True)).train()'


@pytest.mark.parametrize(
    ("code", "problems"),
    [
        (f'{BOTH}  # error: [TL206] "bf16"', []),
        (BOTH, ["unexpected error"]),
        (f"{BOTH}  # warning: [TL206]", ["missing warning", "unexpected error"]),
        (f'{BOTH}  # error: [TL206] "other words"', ["missing error", "unexpected error"]),
        (f"# error: [TL206]\n{BOTH}", ["missing error", "unexpected error"]),
        (f"{BOTH}  # error: [TL206]  # error: [TL206]", ["missing error"]),
        ("1 + 1  # revealed: 3", ["revealed 2, not 3"]),
        ("if False:\n    1  # revealed: 1", ["revealed unreachable, not 1"]),
    ],
)
def test_a_wrong_mark_fails(code, problems, tmp_path):
    (section,) = sections(f"# Title\n\n```python\n{code}\n```\n")
    assert [problem.partition(":")[0] for _, problem in mismatches(section, tmp_path)] == problems


@pytest.mark.parametrize(
    "body",
    [
        "Only words.",
        "```python\nx = 1\n",
        "```python\nx = 1  # error: TL206\n```",
        "```yaml\nx: 1\n```",
        "```python\nx = 1\n```\n## Changed\n```diff\n-x = 2\n```",
    ],
)
def test_a_malformed_suite_is_refused_with_its_line(body):
    with pytest.raises(ValueError, match=r"^suite:\d+: "):
        sections(f"# Title\n{body}\n")
