import shutil
import subprocess
import sys
from collections import Counter

import pytest

from support.command_line import EXAMPLE, MODEL, check, run
from support.projects import CASES, case, edited, held_remedies, read, write
from trainlint.editing import write_files
from trainlint.engine import Checker
from trainlint.model import Reason, Remedy, Replace, Rule, SetValue, SetVersion
from trainlint.registry import load_rules
from trainlint.settings import UsageError

FIXED_MODEL = MODEL.replace("checkpoint(layer, x)", "checkpoint(layer, x, use_reentrant=True)")


class Stage3(Rule):
    """Objects to stage 3, and proposes remedies of which only some hold."""

    code, name = "XX001", "stage-3"

    def check_run(self, run):
        if run.sharding.value == "zero3" and run.versions["deepspeed"].text != "0.19.3":
            config = run.deepspeed.config.root
            stage, threshold = (node.span for node in list(config.get("zero_optimization").entries.values())[:2])
            remedies = [
                Remedy("change something else", (SetValue(threshold, 1),)),
                Remedy("make the stage unknown", (Replace(stage, "$STAGE"),)),
                Remedy("break the file", (Replace(stage, "["),)),
                Remedy("use stage 1", (SetValue(stage, 1),)),
                Remedy("use stage 2", (SetValue(stage, 2),)),
                Remedy("upgrade a little", (SetVersion("deepspeed", "0.19.1"),)),
                Remedy("upgrade", (SetVersion("deepspeed", "0.19.3"),)),
            ]
            yield self.finding("error", "stage 3", [Reason("here", stage)], remedies=remedies, help="give up")


class Stage1OnFour(Rule):
    code, name = "XX002", "stage-1-on-four"

    def check_run(self, run):
        if run.sharding.value == "zero1" and run.processes.value == 4:
            yield self.finding("error", "stage 1", run.sharding.reasons)


@pytest.mark.parametrize(
    ("processes", "advice"), [(2, "use stage 1, or use stage 2, or upgrade"), (4, "use stage 2, or upgrade")]
)
def test_only_what_cures_and_harms_no_other_run_is_offered(tmp_path, processes, advice):
    other = EXAMPLE["train.sh"].replace("node 2", f"node {processes}")
    write(tmp_path, {**EXAMPLE, "other.sh": other})
    (finding,) = Checker(rules=[Stage3(), Stage1OnFour()]).check([str(tmp_path)]).findings
    assert finding.help == advice
    assert [bool(remedy.edits) for remedy in finding.remedies][-2:] == [True, False]


def test_remedy_of_a_warning_is_tried_on_request(tmp_path):
    checker = Checker(rules=load_rules())
    (finding,) = checker.check([str(write(tmp_path, {"m.py": MODEL}))]).findings
    assert finding.remedies == ()
    offered = [(edit.text, remedy.safe) for remedy in held_remedies(tmp_path, "TL101") for edit in remedy.edits]
    assert offered == [(", use_reentrant=True", True), (", use_reentrant=False", False)]


def test_safe_fix_and_a_second_run_changes_nothing(tmp_path):
    write(tmp_path, {"a.py": MODEL + MODEL, "b.py": MODEL.replace("\n", "\r\n").encode()})
    result = check(tmp_path, "--fix")
    fixed = {"a.py": FIXED_MODEL + FIXED_MODEL, "b.py": FIXED_MODEL.replace("\n", "\r\n")}
    assert (result.codes, result.err, read(tmp_path)) == ([], "Fixed 3 findings in 2 files.\n", fixed)
    assert (check(tmp_path, "--fix").err, read(tmp_path)) == ("Fixed 0 findings in 0 files.\n", fixed)


def test_unsafe_fix_needs_its_flag(tmp_path):
    write(tmp_path, EXAMPLE)
    assert (check(tmp_path, "--fix").status, read(tmp_path)) == (1, EXAMPLE)
    assert check(tmp_path, "--fix", "--unsafe-fixes").codes == []
    assert read(tmp_path) == edited(EXAMPLE, "train.py", '"use_reentrant": False', '"use_reentrant": True')


def test_a_file_that_is_saved_during_the_trials_is_not_overwritten(tmp_path):
    class SavesDuringATrial(Rule):
        code, name = "XX003", "saves"

        def check_run(self, run):
            if run.checkpointing.reentrant.value:
                write(tmp_path, {"train.py": EXAMPLE["train.py"] + "# new work\n"})
            return ()

    checker = Checker(rules=[*load_rules(), SavesDuringATrial()])
    with pytest.raises(UsageError, match="changed while"):
        checker.fix([str(write(tmp_path, EXAMPLE))], unsafe=True)


@pytest.mark.internal_error
def test_nothing_is_fixed_when_a_run_could_not_be_analysed(tmp_path, monkeypatch):
    paths = [str(write(tmp_path, {**EXAMPLE, "m.py": MODEL}))]
    assert Checker().fix(paths).count == 1
    monkeypatch.setattr("trainlint.engine.pipeline.evaluate_run", lambda *_: 1 / 0)
    with pytest.raises(UsageError, match="could not be tried on every run"):
        Checker().fix(paths)


def test_the_run_is_not_changed_for_the_sake_of_a_note(tmp_path):
    files = case("glm4-lora-zero3")
    findings = check(write(tmp_path, files), "--fix", "--unsafe-fixes").json["findings"]
    assert {(finding["code"], finding["severity"]) for finding in findings} == {("TL201", "note")}
    model = "models/glm-4-9b-chat/modeling_chatglm.py"
    assert read(tmp_path) == edited(files, model, "use_reentrant=False", "use_reentrant=True")


@pytest.mark.parametrize("project", sorted(CASES.glob("*/*/broken")), ids=lambda project: project.parent.name)
def test_fixing_any_case_clears_what_was_offered_and_adds_no_error(tmp_path, project):
    paths = [str(shutil.copytree(project, tmp_path / "project"))]
    checker = Checker()
    before = checker.check(paths)
    offered = [finding for finding in before.findings if any(remedy.edits for remedy in finding.remedies)]
    fixed = checker.fix(paths, unsafe=True)
    assert (write_files(fixed.contents), fixed.count >= bool(offered)) == ([], True)
    after = checker.check(paths)
    assert after.internal_errors == ()
    assert not [finding for finding in after.findings if any(remedy.edits for remedy in finding.remedies)]
    assert errors(after) <= errors(before) - Counter(finding.code for finding in offered)
    assert checker.fix(paths, unsafe=True).contents == {}


def errors(report):
    return Counter(finding.code for finding in report.findings if finding.severity == "error")


def test_model_code_in_a_cache_gets_advice_and_no_edit(tmp_path):
    files = case("glm4-lora-zero3")
    snapshot = "hub/models--THUDM--glm-4-9b-chat/snapshots/1"
    cached = {name.replace("models/glm-4-9b-chat", snapshot): text for name, text in files.items()}
    write(
        tmp_path, {name: text.replace("models/glm-4-9b-chat", "THUDM/glm-4-9b-chat") for name, text in cached.items()}
    )
    (finding,) = check(tmp_path, "--select", "TL102", HF_HOME=tmp_path).json["findings"]
    assert finding["help"].startswith("copy the model to a local folder and set `use_reentrant` to true, or ")
    assert [edit["path"] for fix in finding["fixes"] for edit in fix["edits"]] == ["ds_z3_config.json"]


def test_diff_writes_nothing_and_applies(tmp_path):
    result = run(write(tmp_path, {"m.py": MODEL}), "check", "--diff")
    assert (result.status, read(tmp_path)) == (1, {"m.py": MODEL})
    subprocess.run(["git", "apply", "-p0"], input=result.out, text=True, cwd=tmp_path, check=True)
    assert (read(tmp_path), run(tmp_path, "check", "--diff").status) == ({"m.py": FIXED_MODEL}, 0)


@pytest.mark.parametrize(
    ("name", "source"),
    [("m.py", MODEL.rstrip() + "  # noqa: TL101\n"), ("hub/models--a--b/snapshots/1/m.py", MODEL)],
)
def test_suppressed_findings_and_model_caches_are_not_fixed(tmp_path, name, source):
    result = check(write(tmp_path, {name: source}), name, "--fix", "--unsafe-fixes")
    assert (result.status, read(tmp_path)) == (0, {name: source})


def test_a_piped_diff_keeps_the_files_encoding(tmp_path):
    source = f"# coding: gbk\n{MODEL}# 模型\n".encode("gbk")
    command = [sys.executable, "-m", "trainlint", "check", "--diff", "--no-cache"]
    diff = subprocess.run(command, cwd=write(tmp_path, {"m.py": source}), capture_output=True, check=False).stdout
    assert " # 模型\n".encode("gbk") in diff
