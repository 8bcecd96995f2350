"""Every case in fixtures/cases gets the verdict that its case.json states.

`broken/` must get a finding of one of `rules`, at `severity` or above, that cites one of `files`; with no `rules`, of
any rule that fires less in `fixed/`. `fixed/` and `healthy/` must get no error, and no warning of those rules.
"""

import json
import os
import shutil
from collections import Counter

import pytest

import trainlint
from support.projects import CASES
from trainlint.registry import SEVERITY_ORDER


def check(project, tmp_path):
    """Each finding, with the files that it cites."""
    copy = shutil.copytree(project, tmp_path / project.name / "project")
    report = trainlint.check([str(copy)])
    assert report.exit_status() != 2
    return [
        (finding, {os.path.relpath(place.span.path, copy) for place in (finding, *finding.related) if place.span})
        for finding in report.findings
    ]


@pytest.mark.parametrize("path", sorted(CASES.glob("*/*/case.json")), ids=lambda path: path.parent.name)
def test_verdict(path, tmp_path, monkeypatch):
    for name in ("HF_HOME", "MODELSCOPE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "no-cache"))
    case = json.loads(path.read_text())
    found = {twin.name: check(twin, tmp_path) for twin in path.parent.iterdir() if twin.is_dir()}
    broken = found.pop("broken", None)
    sound = [finding for findings in found.values() for finding, _ in findings]
    fired = Counter(finding.rule for finding, _ in broken or ())
    if broken is not None:
        rules = case["rules"] or fired - Counter(finding.rule for finding in sound)
        least = SEVERITY_ORDER[case["severity"]]
        cited = [
            files for finding, files in broken if finding.rule in rules and SEVERITY_ORDER[finding.severity] >= least
        ]
        assert set(case["files"]) & set().union(*cited)
    quiet = () if case.get("fixed_may_warn") else case["rules"] or fired or {finding.rule for finding in sound}
    assert [f for f in sound if f.severity == "error" or (f.severity == "warning" and f.rule in quiet)] == []
