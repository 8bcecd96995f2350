"""What the warnings about a rank's own data foretell really happens, given such data."""

import pytest

import trainlint
from support import projects, real_runs
from support.rank_projects import PARTING


@pytest.mark.stack
@pytest.mark.parametrize("code", PARTING)
def test_one_rank_times_out(code, tmp_path):
    project = projects.write(tmp_path, PARTING[code])
    assert (code, "warning") in [(finding.code, finding.severity) for finding in trainlint.check(project).findings]
    outcome = real_runs.run(project)
    assert "Timed out waiting" in outcome.ranks[0]["error"], outcome.log
