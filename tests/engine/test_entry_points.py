"""Rules are found wherever `importlib.metadata` would find them, and one that raises hides no other."""

import os
import shutil

import pytest

from support.command_line import EXAMPLE, spawn
from support.projects import write

RULE = """
from trainlint.model import Rule

class Faulty(Rule):
    code, name = "XX001", "faulty"

    def check_run(self, run):
        raise KeyError("oops")
"""


def plugin(version, target):
    entry_points = f"[console_scripts]\nacme = absent:main\n\n[trainlint.rules]\n# old = absent\nacme = {target}\n"
    metadata = f"acme-{version}.dist-info"
    return {"acme.py": RULE, f"{metadata}/METADATA": "Name: acme\n", f"{metadata}/entry_points.txt": entry_points}


@pytest.mark.parametrize(
    ("target", "zipped"), [("acme", False), ("acme : Faulty [extra]", False), ("acme:Faulty", True)]
)
@pytest.mark.internal_error
def test_third_party_rule_that_raises(tmp_path, target, zipped):
    site, shadowed = write(tmp_path / "site", plugin(2, target)), write(tmp_path / "old", plugin(1, "absent"))
    path = os.pathsep.join([shutil.make_archive(site, "zip", site) if zipped else str(site), str(shadowed)])
    result = spawn(write(tmp_path / "project", EXAMPLE), "check", "--output-format", "json", PYTHONPATH=path)
    assert (result.status, result.codes, result.err.count("\n")) == (2, ["TL102"], 1)
    assert result.err.startswith("internal error: ")
    assert "rule XX001 (faulty) failed: KeyError" in result.err
