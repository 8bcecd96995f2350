"""Small projects, each written in another ordinary way. Their verdicts are model-labelled, and none was run.

In `fixtures/idioms/*.txt`, `=== NAME CODE VERDICT` starts a project and `--- PATH` starts a file. Words after the
path are the file's lines, which keeps a list of pins short.
"""

import re

import pytest

from support.projects import FIXTURES, lint


def projects():
    for archive in sorted((FIXTURES / "idioms").glob("*.txt")):
        for block in re.split(r"^=== ", archive.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]:
            heading, *parts = re.split(r"^--- ", block, flags=re.MULTILINE)
            name, code, verdict = heading.split()
            files = {}
            for part in parts:
                first_line, _, content = part.partition("\n")
                path, *lines = first_line.split()
                files[path] = ("\n".join(lines) or content).encode()
            yield pytest.param(files, code, verdict, id=name)


@pytest.mark.parametrize(("files", "code", "verdict"), list(projects()))
def test_verdict(tmp_path, files, code, verdict):
    findings = lint(tmp_path, files)
    severities = {finding.severity for finding in findings if finding.code == code}
    assert {finding.code for finding in findings if finding.severity == "error"} <= {code}
    assert next((level for level in ("error", "warning") if level in severities), "quiet") == verdict
