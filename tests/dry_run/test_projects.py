"""Projects with a 7B config and no weights. Each one's `expected.json` says what its real run does."""

import json
import shutil
from pathlib import Path

import pytest

from support.rehearsals import rehearse

pytestmark = pytest.mark.stack
CASES = sorted((Path(__file__).parents[1] / "fixtures" / "rehearsals").iterdir())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict_is_that_of_the_real_run(case, tmp_path):
    expected = json.loads((case / "expected.json").read_text())
    status, report = rehearse(shutil.copytree(case / "project", tmp_path / "project"), "run.sh")
    (rehearsal,) = report["rehearsals"]
    assert (status, rehearsal["outcome"]) == (expected["status"], "failed" if expected["status"] else "finished")
    errors = json.dumps([finding for finding in report["findings"] if finding["severity"] == "error"])
    assert [word for word in expected["says"] if word not in errors] == []
