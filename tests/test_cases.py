"""Every case in fixtures/cases gets the verdict that its case.json states."""

import json
import os
import shutil

import pytest

import trainlint
from support.projects import CASES

RANK = {"note": 0, "warning": 1, "error": 2}
PROJECTS = sorted(twin for twin in CASES.glob("*/*/*") if twin.is_dir())


def check(project, tmp_path, monkeypatch):
    for name in ("HF_HOME", "MODELSCOPE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "no-cache"))
    copy = shutil.copytree(project, tmp_path / "project")
    report = trainlint.check([str(copy)])
    assert not report.internal_errors
    return copy, report.findings


@pytest.mark.parametrize("project", PROJECTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_verdict(project, tmp_path, monkeypatch):
    case = json.loads((project.parent / "case.json").read_text())
    copy, findings = check(project, tmp_path, monkeypatch)
    if project.name == "broken":
        cited = {
            os.path.relpath(span.path, copy)
            for finding in findings
            if finding.rule in case["rules"] and RANK[finding.severity] >= RANK[case["severity"]]
            for span in (finding.span, *(reason.span for reason in finding.related))
            if span
        }
        assert cited & set(case["files"])
    else:
        must_not_warn = () if case["fixed_may_warn"] else case["rules"]
        alarms = [f for f in findings if f.severity == "error" or (f.severity == "warning" and f.rule in must_not_warn)]
        assert alarms == []
