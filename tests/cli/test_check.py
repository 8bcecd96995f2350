import os
import re
import signal

import pytest

from support.command_line import EXAMPLE, MODEL, REPOSITORY, check, run, spawn, start, without
from support.projects import edited, read, write
from trainlint import __version__
from trainlint.engine import pipeline

UNLAUNCHED = without(EXAMPLE, "train.sh")
PARSING = "(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()"
SELF_CONTAINED = edited(UNLAUNCHED, "train.py", PARSING, 'args = TrainingArguments("out", bf16=True)')
WITH_ARGUMENTS = {
    **UNLAUNCHED,
    "train.py": "import sys\n" + EXAMPLE["train.py"].replace("args_into_dataclasses()", "yaml_file(sys.argv[1])"),
    "arguments.yaml": "output_dir: out\nbf16: true\ndeepspeed: ds_config.json\n",
}
LAUNCH = ["torchrun", "--nproc_per_node", "2", "train.py", "--output_dir", "o", "--bf16", "True"]


def test_example_is_one_run_with_one_error(tmp_path):
    result = check(write(tmp_path, EXAMPLE))
    (finding,) = result.json["findings"]
    assert (result.status, result.entries, result.err) == (1, ["train.sh:2"], "")
    assert (finding["code"], finding["severity"], finding["path"], finding["line"]) == (
        "TL102",
        "error",
        "train.py",
        13,
    )
    assert {"ds_config.json", "requirements.txt"} <= {place["path"] for place in finding["related"]}


@pytest.mark.parametrize(
    ("files", "arguments", "status"),
    [
        (EXAMPLE, ["--exit-zero"], 0),
        (EXAMPLE, ["--target", "deepspeed==0.19.3"], 0),
        (EXAMPLE, ["--ignore", "TL1"], 0),
        (EXAMPLE, ["missing.py", "--exit-zero"], 2),
        ({"m.py": MODEL}, [], 0),
        ({"m.py": MODEL}, ["--fail-on", "warning"], 1),
        ({}, [], 0),
    ],
)
def test_exit_status(tmp_path, files, arguments, status):
    assert check(write(tmp_path, files), *arguments).status == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.py"], "gone.py: no such file or directory"),
        (["bad.py"], "bad.py:1:"),
        (["bad.json"], "bad.json:1:"),
        (["notes.rst"], "notes.rst: not a kind of file"),
        (["--deepspeed", "gone.json"], "gone.json: no such file or directory"),
        (["--", "ls"], "<command line>: "),
    ],
)
def test_what_cannot_be_checked_gets_one_line_and_hides_nothing(tmp_path, arguments, message):
    write(tmp_path, {"m.py": MODEL, "bad.py": "def f(:\n", "bad.json": '{"a": [1', "notes.rst": "# Notes\n"})
    result = check(tmp_path, "m.py", *arguments)
    assert (result.status, result.codes) == (2, ["TL101"])
    assert result.err.startswith(f"error: {message}")
    assert result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--select", "zero3-non-reentrant-checkpoints"], "did you mean `zero3-non-reentrant-checkpoint`?"),
        (["--target", "deepspeed=what"], "deepspeed"),
        (["--gpu", "abacus"], "unknown GPU `abacus`"),
        (["--python", "nowhere/python"], "is not a Python interpreter or environment"),
        (["--baseline", "none.json"], "none.json: no such file or directory; --write-baseline"),
        (["--config", "none.toml"], "none.toml: no such file or directory"),
    ],
)
def test_bad_option(tmp_path, arguments, message):
    result = check(tmp_path, *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_discovered_file_that_does_not_parse_is_listed_and_does_not_fail(tmp_path):
    files = {"m.py": MODEL, "ds.json": '{"zero_optimization": {', "other.py": "print 'not about training'\n"}
    result = check(write(tmp_path, files))
    assert (result.status, result.codes) == (0, ["TL101"])
    assert [problem["path"] for problem in result.json["unchecked"]] == ["ds.json", "other.py"]


@pytest.mark.parametrize("code", ["def main(:\n", "import torch\nloss.backward(:\nmain()\n"])
def test_project_whose_only_file_does_not_parse(tmp_path, code):
    result = check(write(tmp_path, {"train.py": f"import os\n{code}"}))
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert re.match(r"error: train\.py:[23]:\d+: \w", result.err)


def test_file_that_a_run_needs_and_that_does_not_parse_is_a_finding(tmp_path):
    result = check(write(tmp_path, {**EXAMPLE, "ds_config.json": '{"zero_optimization": {'}))
    assert (result.status, "TL001" in result.codes) == (1, True)


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        (SELF_CONTAINED, ["train.py", "ds_config.json"]),
        (SELF_CONTAINED, ["train.py", "--deepspeed", "ds_config.json"]),
        (UNLAUNCHED, ["--", *LAUNCH, "--deepspeed", "ds_config.json"]),
        (UNLAUNCHED, ["--deepspeed", "ds_config.json", "--", *LAUNCH]),
        (WITH_ARGUMENTS, ["train.py", "arguments.yaml"]),
    ],
)
def test_ways_to_link_a_config(tmp_path, files, arguments):
    result = check(write(tmp_path, files), *arguments)
    assert (result.status, result.codes, len(result.entries)) == (1, ["TL102"], 1)


def test_sharing_a_folder_is_no_link(tmp_path):
    result = check(write(tmp_path, UNLAUNCHED))
    assert (result.status, result.entries) == (0, ["train.py"])


@pytest.mark.parametrize(
    ("files", "table"),
    [
        (SELF_CONTAINED, 'script = "train.py"\ndeepspeed = "ds_config.json"'),
        (WITH_ARGUMENTS, 'script = "train.py"\nconfig = "arguments.yaml"'),
        (UNLAUNCHED, f'command = "{" ".join(LAUNCH)} --deepspeed ds_config.json"'),
    ],
)
def test_declared_run(tmp_path, files, table):
    result = check(write(tmp_path, {**files, "pyproject.toml": f"[[tool.trainlint.runs]]\n{table}\n"}))
    assert (result.status, result.codes, len(result.entries)) == (1, ["TL102"], 1)


def test_named_config_never_displaces_a_launch_scripts_own(tmp_path):
    files = {**edited(EXAMPLE, "ds_config.json", '"stage": 3', '"stage": 2'), "z3.json": EXAMPLE["ds_config.json"]}
    result = check(write(tmp_path, files), "train.sh", "z3.json")
    assert (result.status, [problem["path"] for problem in result.json["unchecked"]]) == (0, ["z3.json"])


def test_named_config_fills_a_launch_scripts_gap(tmp_path):
    write(tmp_path, edited(EXAMPLE, "train.sh", "ds_config.json", '"$1"'))
    assert check(tmp_path, "train.sh", "ds_config.json").codes == ["TL102"]


@pytest.mark.parametrize(
    "arguments", [["train.py", "a.yaml"], ["train.sh", "a.yaml"], ["--accelerate-config", "a.yaml"]]
)
def test_attached_accelerate_config(tmp_path, arguments):
    config = "distributed_type: DEEPSPEED\nnum_processes: 4\ndeepspeed_config:\n  zero_stage: 2\n"
    write(tmp_path, {**SELF_CONTAINED, "train.sh": "accelerate launch train.py\n", "a.yaml": config})
    (shown,) = run(tmp_path, "show", "--output-format", "json", *arguments).json["runs"]
    assert [shown["settings"][name]["value"] for name in ("processes", "sharding")] == [4, "zero2"]
    assert shown["unchecked"] == []


def test_config_alone_checks_the_runs_that_use_it(tmp_path):
    write(tmp_path, {**EXAMPLE, "m.py": MODEL, "spare.json": EXAMPLE["ds_config.json"]})
    assert check(tmp_path, "ds_config.json").codes == ["TL102"]
    result = check(tmp_path, "spare.json")
    assert (result.codes, [problem["path"] for problem in result.json["unchecked"]]) == ([], ["spare.json"])


@pytest.mark.parametrize(
    ("zero", "found"),
    [('"stage": 3, "gradient_clipping": 1', [("TL302", "warning")]), ('"stage": 3, "reduce_bucket_size": "auto"', [])],
)
def test_config_that_no_run_uses_is_checked_when_named(tmp_path, zero, found):
    write(tmp_path, {"ds.json": f'{{"zero_optimization": {{{zero}}}}}', "requirements.txt": "deepspeed==0.16.1"})
    assert [(f["code"], f["severity"]) for f in check(tmp_path, "ds.json").json["findings"]] == found


ENABLE = "model.gradient_checkpointing_enable()"
TRAIN = "Trainer(model, TrainingArguments('out', deepspeed='ds.json')).train()"


@pytest.mark.parametrize("arguments", [["train.py", "ds.json"], ["."]])
@pytest.mark.parametrize(
    "code",
    [
        f"{ENABLE}\n{TRAIN}",
        f"{ENABLE}\narguments = TrainingArguments('out', deepspeed='ds.json')",
        f"def never_called(): {ENABLE}; {TRAIN}",
    ],
)
def test_enable_call_and_config_alone_cite_each_other(tmp_path, code, arguments):
    head = "from transformers import AutoModel, Trainer, TrainingArguments\nmodel = AutoModel.from_pretrained('gpt2')"
    write(tmp_path, {"train.py": f"{head}\n{code}\n", "ds.json": EXAMPLE["ds_config.json"]})
    (finding,) = check(tmp_path, *arguments).json["findings"]
    assert (finding["code"], finding["path"], finding["line"]) == ("TL103", "train.py", 3)
    stage = next(n for n, line in enumerate(EXAMPLE["ds_config.json"].splitlines(), 1) if '"stage"' in line)
    assert ("ds.json", stage) in [(reason["path"], reason["line"]) for reason in finding["related"]]


def test_modeling_file_with_a_config_is_a_run(tmp_path):
    write(tmp_path, {"m.py": MODEL, "ds.json": EXAMPLE["ds_config.json"]})
    assert check(tmp_path, "m.py", "ds.json").entries == ["m.py"]


@pytest.mark.parametrize(
    ("more", "entries"),
    [
        ({"prepare.sh": "python prepare.py\n", "prepare.py": "print(1)\n"}, ["train.sh:2"]),
        ({"all.sh": "bash train.sh\n"}, ["train.sh:2"]),
        ({"again.sh": EXAMPLE["train.sh"]}, ["again.sh:2", "train.sh:2"]),
    ],
)
def test_runs_are_counted_once_and_share_a_finding(tmp_path, more, entries):
    result = check(write(tmp_path, {**EXAMPLE, **more}))
    assert (result.entries, result.codes) == (entries, ["TL102"])


def test_script_that_another_imports_is_no_run(tmp_path):
    outer = "import torch\nfrom train import main\n\nmain()\ntorch.ones(1, requires_grad=True).backward()\n"
    assert check(write(tmp_path, {**UNLAUNCHED, "outer.py": outer})).entries == ["outer.py"]


@pytest.mark.parametrize(
    ("changed", "codes"),
    [(["ds_config.json"], ["TL102"]), (["m.py"], ["TL101"]), (["README.md", "deleted.py"], []), ([], [])],
)
def test_affected(tmp_path, changed, codes):
    result = check(write(tmp_path, {**EXAMPLE, "m.py": MODEL, "README.md": ""}), "--affected", *changed)
    assert (result.codes, result.status) == (codes, int("TL102" in codes))


@pytest.mark.parametrize(
    ("folder", "changed"),
    [("link", "{}/link/train.py"), ("project/conf", "ds.json"), ("project", "conf"), ("away", "../link/conf/ds.json")],
)
def test_affected_however_the_file_is_named(tmp_path, folder, changed):
    files = {**edited(EXAMPLE, "train.sh", "ds_config", "conf/ds"), "conf/ds.json": EXAMPLE["ds_config.json"]}
    (tmp_path / "link").symlink_to(write(tmp_path / "project", without(files, "ds_config.json")))
    (tmp_path / "away").mkdir()
    assert check(tmp_path / folder, "--affected", changed.format(tmp_path)).codes == ["TL102"]


def test_piped_diff_shows_no_secret(tmp_path):
    token = "hf_" + "aB3" * 12
    result = run(write(tmp_path, {"m.py": f"{MODEL.rstrip()}  # {token}\n"}), "check", "--diff")
    assert ("use_reentrant" in result.out, token in result.out, "use --fix" in result.err) == (True, False, True)


def test_show_gives_each_setting_its_line(tmp_path):
    write(tmp_path, EXAMPLE)
    (shown,) = run(tmp_path, "show", "--output-format", "json").json["runs"]
    values = {name: setting["value"] for name, setting in shown["settings"].items()}
    assert values.items() >= {"processes": 2, "sharding": "zero3", "precision": "bf16", "adapter": "lora"}.items()
    assert (values["checkpoint_mode"], shown["versions"]["deepspeed"]["value"]) == ("non-reentrant", "0.18.2")
    rows = [line.split() for line in run(tmp_path, "show").out.splitlines()]
    assert ["deepspeed", "0.18.2", "requirements.txt:2"] in rows
    assert ["gpu", "unknown", "no", "card", "is", "named;", "see", "--gpu"] in rows


@pytest.mark.parametrize(("arguments", "card"), [([], "V100"), (["--gpu", "t4"], "T4")])
def test_gpu_comes_from_the_option_or_else_the_allocation(tmp_path, arguments, card):
    write(tmp_path, edited(EXAMPLE, "train.sh", "torchrun", "#SBATCH --gres=gpu:v100:2\ntorchrun"))
    (shown,) = run(tmp_path, "show", "--output-format", "json", *arguments).json["runs"]
    assert shown["settings"]["gpu"]["value"] == card


def test_rule(tmp_path):
    page = run(tmp_path, "rule", "TL102").out
    assert page.startswith("# zero3-non-reentrant-checkpoint (TL102)\n")
    assert page == run(tmp_path, "rule", "zero3-non-reentrant-checkpoint").out
    assert run(tmp_path, "rule").out.startswith("TL001  unreadable-file")
    assert run(tmp_path, "rule", "TL999").status == 2


def test_version_as_a_module(tmp_path):
    assert spawn(tmp_path, "--version").out == f"trainlint {__version__}\n"


def test_closed_pipe_is_quiet_and_keeps_the_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    result = spawn(write(tmp_path, {"m.py": MODEL}), "check", stdout=writer)
    os.close(writer)
    assert (result.status, result.err) == (0, "")


def test_interrupt_is_quiet(tmp_path):
    os.mkfifo(tmp_path / "summary")
    process = start(tmp_path, "check", "--output-format", "github", GITHUB_STEP_SUMMARY=tmp_path / "summary")
    # Once it has printed, it waits for a reader of the summary, which never comes.
    assert process.stdout.readline().startswith("Checked")
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 130)


@pytest.mark.internal_error
def test_failed_analysis_is_reported_for_a_changed_config(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "evaluate_run", lambda plan, workspace: 1 / 0)
    result = check(write(tmp_path, EXAMPLE), "--affected", "ds_config.json")
    assert (result.status, "ZeroDivisionError" in result.err) == (2, True)


def test_the_same_lines_are_cited_every_time(tmp_path):
    """Adapters and `modules_to_save` are both trainable in fp16 here, so either could explain the finding."""
    case = REPOSITORY / "tests/fixtures/cases/reported/llama-half-weights-with-amp/broken"
    root = write(tmp_path, read(case))
    [output] = {check(root, "--no-cache").out for _ in range(16)}
    assert "these modules are trained whole" in output
