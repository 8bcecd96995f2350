"""A result never claims more than was seen, and nothing that could hold a finding is passed over in silence."""

from dataclasses import replace

import pytest

import trainlint
from support.command_line import EXAMPLE, MODEL, check, run, without
from support.projects import edited, write
from trainlint.settings import Settings

HEALTHY = edited(EXAMPLE, "ds_config.json", '"stage": 3', '"stage": 2')
LAUNCH = "torchrun --nproc_per_node 2 train.py --output_dir out --bf16 True --deepspeed ds_config.json"
TOO_DEEP = f"x = {'[' * 150}{']' * 150}\n"
OPAQUE = "from house_library import Trainer\nimport torch\n\nTrainer().train()\n"


def unchecked(result):
    return [problem["path"] for problem in result.json["unchecked"]]


@pytest.mark.parametrize(
    "files",
    [
        {**HEALTHY, "train.py": TOO_DEEP + HEALTHY["train.py"]},
        {**HEALTHY, "train.py": "import deep\n" + HEALTHY["train.py"], "deep.py": f"import torch\n{TOO_DEEP}"},
        {**HEALTHY, "ds_config.json": '{"a": ' * 150 + "1" + "}" * 150},
        {**HEALTHY, "train.sh": "#" * 2**20 + f"\n{LAUNCH}\n"},
        {**without(HEALTHY, "train.sh"), "train.py": TOO_DEEP + HEALTHY["train.py"]},
    ],
)
def test_needed_file_past_a_limit_is_no_all_clear(tmp_path, files):
    result = check(write(tmp_path, files))
    assert (result.status, "limit" in result.err) == (2, True)


@pytest.mark.parametrize(
    "more",
    [
        {"deep.py": TOO_DEEP},
        {"installer.sh": "python\n" + "#" * 2**20},
        {"prepare.sh": "python p.py", "p.py": TOO_DEEP},
    ],
)
def test_other_file_past_a_limit_does_not_fail(tmp_path, more):
    assert check(write(tmp_path, {**HEALTHY, **more})).status == 0


@pytest.mark.parametrize("arguments", [[], ["--", "bash", "train.sh"], ["--affected", "README.md"]])
def test_strict_passes_a_healthy_project(tmp_path, arguments):
    files = {**HEALTHY, "train.sh": f"python prepare.py\n{LAUNCH}\n", "prepare.py": "import house\nhouse.prepare()\n"}
    result = check(write(tmp_path, files), "--strict", *arguments)
    assert (result.status, result.err) == (0, "")


@pytest.mark.parametrize(
    "more",
    [
        {"other.py": OPAQUE},
        {"other.py": OPAQUE, "other.sh": "python other.py"},
        {"other.py": "import house\nhouse.main()\n", "other.sh": "python other.py --learning_rate 1e-4"},
        {"other.sh": "torchrun $SCRIPT"},
        {"other.sh": "torchrun /cluster/other.py"},
    ],
)
def test_run_that_was_not_followed_is_listed_and_fails_only_strict(tmp_path, more):
    plain, strict = check(write(tmp_path, {**HEALTHY, **more})), check(tmp_path, "--strict")
    assert (plain.status, {path[:6] for path in unchecked(plain)}) == (0, {"other."})
    assert (strict.status, strict.err[:13]) == (2, "error: other.")


def test_strict_fails_where_there_is_no_run(tmp_path):
    write(tmp_path, {"m.py": MODEL, "trainlint.toml": "strict = true\n"})
    assert "no training run was found" in check(tmp_path).err
    assert [check(tmp_path, *flags).status for flags in ([], ["--exit-zero"], ["--no-strict"])] == [2, 2, 0]
    assert run(tmp_path, "check", "--write-baseline").status == 0


def test_strict_in_python(tmp_path):
    report = trainlint.check(write(tmp_path, {"train.py": OPAQUE}))
    assert (report.exit_status(), len(report.unfollowed), report.strictly().exit_status()) == (0, 1, 2)
    assert trainlint.check(tmp_path, settings=replace(Settings(), strict=True)).exit_status() == 2


@pytest.mark.parametrize("files", [{}, HEALTHY, without(HEALTHY, "train.sh", "ds_config.json")])
def test_config_that_no_run_uses_is_checked_and_listed(tmp_path, files):
    spare = '{"zero_optimization": {"stage": 2, "gradient_clipping": 1}}'
    result = check(write(tmp_path, {"requirements.txt": "deepspeed==0.16.1", **files, "spare.json": spare}))
    found = [(f["code"], f["severity"]) for f in result.json["findings"] if f["path"] == "spare.json"]
    assert (result.status, found, unchecked(result)) == (0, [("TL302", "warning")], ["spare.json"])


def test_config_among_many_results_is_listed(tmp_path):
    results = {f"conf/result-{number}.json": '{"loss": 1}' for number in range(300)}
    write(tmp_path, {**results, "conf/zero3.json": EXAMPLE["ds_config.json"]})
    assert "conf/zero3.json" in unchecked(check(tmp_path))


def test_launch_that_the_calling_script_does_not_reach_is_checked(tmp_path):
    stages = f'if [ "$1" = a ]; then\n{LAUNCH} --seed 1\nelse\n{LAUNCH}\nfi\n'
    result = check(write(tmp_path, {**EXAMPLE, "train.sh": stages, "all.sh": "bash train.sh a\n"}))
    assert result.entries == ["train.sh:2", "train.sh:4"]


def test_training_launch_that_cannot_start_is_an_error(tmp_path):
    result = check(write(tmp_path, {**HEALTHY, "typo.sh": "python trian.py --deepspeed ds_config.json\n"}))
    assert (result.status, [finding["path"] for finding in result.json["findings"]]) == (1, ["typo.sh"])


def test_error_that_rests_on_a_guess_is_listed(tmp_path):
    recipe = "model_name_or_path: gpt2\nstage: sft\ndo_train: true\noutput_dir: o\nfp16: true\nbf16: true\n"
    files = {"a.yaml": recipe, "run.sh": "torchrun main.py a.yaml", "main.py": "import house\nhouse.main()\n"}
    result = check(write(tmp_path, files))
    assert (result.status, "precision-conflict may apply" in result.out) == (0, True)


@pytest.mark.parametrize(
    ("files", "comment"),
    [
        ({"m.py": "import torch\nimport house\nhouse.go(\n", "m.sh": "python m.py", "n.py": ""}, "# loss.backward()"),
        ({"m.py": "import torch\nimport house\nhouse.go()\n"}, "# Trainer(model).train()"),
        ({"m.py": "def go(model):\n    model.gradient_checkpointing_enable()\n"}, '# "ds_config.json"'),
        ({"m.py": 'CONFIG = "ds_config.json"\n'}, "# model.gradient_checkpointing_enable()"),
    ],
)
def test_comment_makes_no_run(tmp_path, files, comment):
    plain = check(write(tmp_path, {**without(EXAMPLE, "train.py", "train.sh"), **files}))
    commented = check(write(tmp_path, {"m.py": f"{files['m.py']}{comment}\n"}))
    assert (commented.codes, commented.entries, unchecked(commented)) == (plain.codes, plain.entries, unchecked(plain))


def cited_launches(result):
    (finding,) = result.json["findings"]
    return {place["path"] for place in finding["related"] if place["path"].endswith(".sh")}, finding["notes"]


def test_shared_fault_cites_its_launches_up_to_a_cap(tmp_path):
    write(tmp_path, {**without(EXAMPLE, "train.sh"), **{f"{number}.sh": LAUNCH for number in range(8)}})
    cited, notes = cited_launches(check(tmp_path))
    assert (cited, "2 more runs" in notes[-1]) == ({f"{number}.sh" for number in range(6)}, True)


@pytest.mark.parametrize(("commented", "left"), [("a.sh", "b.sh"), ("b.sh", "a.sh")])
def test_comment_on_one_launch_hides_only_its_own_fault(tmp_path, commented, left):
    silenced = f"{LAUNCH}  # trainlint: ignore[TL102]\n"
    write(tmp_path, {**without(EXAMPLE, "train.sh"), commented: silenced, left: LAUNCH})
    assert cited_launches(check(tmp_path))[0] == {left}
    assert check(write(tmp_path, {left: silenced})).codes == []


def test_launch_that_hands_its_model_to_an_unknown_library_is_a_run(tmp_path):
    result = check(write(tmp_path, {"n.py": OPAQUE, "n.sh": "torchrun n.py"}))
    assert [(one["entry"], one["stops"][0]["cause"]) for one in result.json["runs"]] == [("n.sh:1", "library")]
    assert "no model of the library house_library" in run(tmp_path, "show", "n.sh").out
    assert "No run was fully followed." in run(write(tmp_path, {"o.sh": "torchrun n.py"}), "check").out


def test_data_files_are_not_counted_as_checked(tmp_path):
    results = {f"result-{number}.json": '{"loss": 1}' for number in range(9)}
    assert check(write(tmp_path, HEALTHY)).json["files"] == check(write(tmp_path, results)).json["files"] == 4


@pytest.mark.parametrize(("name", "start"), [("job.yaml", "spec:\n  command: "), ("Dockerfile", "FROM x\nCMD ")])
def test_launch_outside_a_shell_script_is_listed(tmp_path, name, start):
    assert unchecked(check(write(tmp_path, {**HEALTHY, name: start + LAUNCH}))) == [name]
    assert unchecked(check(write(tmp_path, {name: f"{start}echo  # {LAUNCH}"}))) == []


@pytest.mark.parametrize(
    ("call", "is_listed"),
    [
        (f'os.system("{LAUNCH}")', True),
        ('subprocess.run(["accelerate", "launch", script])', True),
        ('subprocess.run(["pip", "install", "deepspeed", "torch"])', False),
        (f'os.system("ls")  # {LAUNCH}', False),
        (f'print("{LAUNCH}")', False),
    ],
)
def test_launch_that_python_starts_is_listed(tmp_path, call, is_listed):
    result = check(write(tmp_path, {"sweep.py": f"import os, subprocess\n{call}\n"}))
    assert {(one["path"], one["line"]) for one in result.json["unchecked"]} == (
        {("sweep.py", 2)} if is_listed else set()
    )
