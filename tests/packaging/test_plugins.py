import re
import runpy
import subprocess
import sys

import pytest

from support.command_line import EXAMPLE, MODEL, REPOSITORY, spawn
from support.projects import FIXTURES, write
from trainlint.engine import Checker, pipeline
from trainlint.model import Reason, Rule, Run, Span
from trainlint.registry import apply_rules
from trainlint.settings import UsageError

GUIDE = (REPOSITORY / "docs" / "writing-a-rule.md").read_text()
RAISING = """
    from trainlint.model import Rule

    class Endless(Rule):
        code, name = "ACME002", "endless"

        def check_run(self, run):
            return self.check_run(run)
"""


@pytest.fixture
def site(tmp_path):
    """The plugin that the guide describes, built and installed by pip."""
    manifest, rule = (re.search(rf"```{kind}\n(.*?)```", GUIDE, re.DOTALL)[1] for kind in ("toml", "python"))
    source = write(tmp_path / "plugin", {"pyproject.toml": manifest, "acme_rules/__init__.py": rule})
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True, capture_output=True)
    return tmp_path / "site"


@pytest.mark.internal_error
def test_installed_plugin(tmp_path, site):
    project = write(tmp_path / "project", EXAMPLE)

    def check(*arguments):
        return spawn(project, "check", "--output-format", "json", *arguments, PYTHONPATH=site)

    findings = {finding["code"]: finding for finding in check().json["findings"]}
    assert (sorted(findings), findings["ACME001"]["help"]) == (["ACME001", "TL102"], "use ZeRO stage 2")

    # The plugin's code is part of the cache's key, so this is seen at once.
    write(site, {"acme_rules/endless.py": RAISING})
    result = check()
    assert (result.status, sorted(result.codes)) == (2, ["ACME001", "TL102"])
    assert result.err.startswith("internal error: train.sh:2: rule ACME002 (endless) failed: RecursionError")
    assert check("--ignore", "endless").status == 1

    write(site, {"acme_rules/endless.py": "import not_installed\n"})
    result = check()
    assert (result.status, sorted(result.codes)) == (2, ["ACME001", "TL102"])
    assert "the rules in acme_rules.endless did not load: ModuleNotFoundError" in result.err


def test_a_rule_written_for_the_first_release_still_fires(tmp_path):
    """The fixture is that release's example, word for word."""
    rule = runpy.run_path(str(FIXTURES / "plugins" / "first_release.py"))["Zero3WithAdapter"]
    (finding,) = Checker(rules=[rule()]).check([str(write(tmp_path, EXAMPLE))]).findings
    assert (finding.code, finding.severity, finding.help) == ("ACME001", "error", "use ZeRO stage 2")


def test_no_rules_is_no_pass(tmp_path):
    with pytest.raises(UsageError, match="no rules were found"):
        Checker(rules=[]).check([str(tmp_path)])


@pytest.mark.internal_error
def test_evaluator_that_raises_hides_no_other_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "evaluate_run", lambda plan, workspace: 1 / 0)
    report = Checker().check([str(write(tmp_path, {**EXAMPLE, "m.py": MODEL}))])
    assert (report.exit_status(), "TL101" in [finding.code for finding in report.findings]) == (2, True)
    assert "train.sh:2: the analysis failed: ZeroDivisionError" in "".join(report.internal_errors)


@pytest.mark.parametrize(
    ("severity", "line", "codes"),
    [("error", 2, ["XX001"]), ("error", 3, ["XX001", "XX002"]), ("note", 2, ["XX001", "XX002"])],
)
def test_supersedes(severity, line, codes):
    class Specific(Rule):
        code, name, supersedes = "XX001", "specific", ("XX002",)

        def check_run(self, run):
            yield self.finding(severity, "", [Reason("", Span("/a")), Reason("", Span("/b", line, 1, line))])

    class General(Rule):
        code, name = "XX002", "general"

        def check_run(self, run):
            yield self.finding("warning", "", [Reason("", Span("/b", 2, 5, 2, 9))])

    findings, errors = apply_rules([Specific(), General()], Run())
    assert ([finding.code for finding in findings], errors) == (codes, [])
