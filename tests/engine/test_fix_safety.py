"""A safe fix keeps the behaviour of every run, whatever the callee turns out to be, and stays inside the project."""

import subprocess

import pytest

from support.command_line import EXAMPLE, MODEL, run
from support.projects import held_remedies, read, write
from trainlint.engine import Checker
from trainlint.engine.remedies.trials import Trials
from trainlint.model import Reason, Remedy, Rule, SetValue

IMPORT = "from torch.utils.checkpoint import checkpoint\n"
FORWARD = "def forward(block, x):\n    return checkpoint(block, x)\n"
HOLDER = IMPORT + "class Net:\n    def __init__(self):\n        self.{0} = checkpoint\n    def forward(self, x):\n"
HOLDER += "        return self.{0}(self.block, x)\n"
TRAIN = """
    import sys
    from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments
    (args,) = HfArgumentParser(TrainingArguments).{}
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    Trainer(model=model, args=args, train_dataset=[], eval_dataset=[]).train()
"""
FROM_YAML, FROM_FLAGS = TRAIN.format("parse_yaml_file(sys.argv[1])"), TRAIN.format("parse_args_into_dataclasses()")
NEW, OLD = "transformers==4.57.6\n", "transformers==4.38.2\n"
OLD_KEY = "output_dir: out\nevaluation_strategy: steps\n"


def safety(root, files, name="model.py"):
    """Of the first fix for the one finding in that file."""
    fixes = [remedy for remedy in held_remedies(write(root, files) / name, "TL101") if remedy.edits]
    assert bool(Checker().fix([str(root / name)]).contents) == any(fix.safe for fix in fixes)
    return "absent" if not fixes else "safe" if fixes[0].safe else "unsafe"


CALLEES = {
    "torch's": (IMPORT + FORWARD, "safe"),
    "none without torch": (f"try:\n    {IMPORT}except ImportError:\n    checkpoint = None\n{FORWARD}", "safe"),
    "a star import before it": ("from tools import *\n" + IMPORT + FORWARD, "safe"),
    "a star import after it": (IMPORT + "from tools import *\n" + FORWARD, "unsafe"),
    "a parameter's default": (IMPORT + FORWARD.replace("x):", "x, checkpoint=checkpoint):"), "unsafe"),
    "an attribute": (HOLDER.format("recompute"), "unsafe"),
    "bound by transformers": (HOLDER.format("_gradient_checkpointing_func"), "absent"),
    "DeepSpeed's if installed": (
        f"try:\n    from deepspeed.checkpointing import checkpoint\nexcept ImportError:\n    {IMPORT}{FORWARD}",
        "absent",
    ),
    "a fallback": (f"try:\n    {IMPORT}except ImportError:\n    checkpoint = lambda f, x: f(x)\n{FORWARD}", "absent"),
    "rebound later in a loop": (
        f"{IMPORT}import megatron\nfor f in blocks:\n    x = checkpoint(f, x)\n    checkpoint = megatron.checkpoint\n",
        "absent",
    ),
    "rebound by a function": (
        f"{IMPORT}import megatron\n{FORWARD}def use():\n    global checkpoint\n    checkpoint = megatron.checkpoint\n",
        "absent",
    ),
    "the handler for an old torch": (
        IMPORT + "try:\n    checkpoint(f, x, use_reentrant=False)\nexcept TypeError:\n    checkpoint(f, x)\n",
        "absent",
    ),
    "after a return for a new torch": (
        IMPORT
        + "def g(f):\n    if NEW:\n        return checkpoint(f, use_reentrant=False)\n    return checkpoint(f)\n",
        "unsafe",
    ),
}


@pytest.mark.parametrize(("code", "expected"), CALLEES.values(), ids=CALLEES)
def test_what_the_callee_can_be(tmp_path, code, expected):
    assert safety(tmp_path, {"model.py": code}) == expected


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("import torch.utils.checkpoint\ntorch.utils.checkpoint.checkpoint = mine\n", "unsafe"),
        ("import model\nmodel.checkpoint = mine\n", "unsafe"),
        ("import torch.utils.checkpoint as c\nsetattr(c, 'checkpoint', mine)\n", "unsafe"),
        ("from unittest import mock\nmock.patch('torch.utils.checkpoint.checkpoint', mine).start()\n", "unsafe"),
        ("args = parse()\nargs.checkpoint = 'last'\n# model.checkpoint = mine\n", "safe"),
    ],
)
def test_a_patch_elsewhere_in_the_project(tmp_path, other, expected):
    assert safety(tmp_path, {"model.py": IMPORT + FORWARD, "other.py": other}) == expected


@pytest.mark.parametrize(("pin", "expected"), [("==2.1.0", "safe"), (">=1.8", "unsafe"), ("==1.10.2", "absent")])
def test_the_torch_of_a_run_that_was_not_asked_about(tmp_path, pin, expected):
    files = {"model.py": IMPORT + FORWARD, "trainlint.toml": ""}
    for name, torch in {"a": "==2.9.1", "b": pin}.items():
        files[f"{name}/train.py"] = FROM_FLAGS.replace("import sys", "import model")
        files[f"{name}/requirements.txt"] = f"torch{torch}\n"
        files[f"{name}/run.sh"] = f"PYTHONPATH=. python {name}/train.py --output_dir out\n"
    assert safety(tmp_path, files) == expected


@pytest.mark.parametrize("config", ["a.yaml", "link.yaml"])
@pytest.mark.parametrize(("pins", "fixed"), [(OLD, 0), (NEW, 1)])
def test_a_shared_config_is_tried_on_runs_that_were_not_asked_about(tmp_path, config, pins, fixed):
    files = {"a.yaml": OLD_KEY, "trainlint.toml": "", "a.sh": "python a/train.py a.yaml\n"}
    files |= {"a/train.py": FROM_YAML, "a/requirements.txt": NEW, "b/train.py": FROM_YAML, "b/requirements.txt": pins}
    write(tmp_path, {**files, "b.sh": f"python b/train.py {config}\n"})
    (tmp_path / "link.yaml").symlink_to("a.yaml")
    assert list(Checker().fix([str(tmp_path / "a.sh")], unsafe=True).contents) == [str(tmp_path / "a.yaml")] * fixed


def test_a_fix_that_changes_a_healthy_run_is_unsafe(tmp_path):
    """The bare call is reentrant on transformers 4, under ZeRO-3, and non-reentrant on 5, without it."""
    script = FROM_FLAGS.replace("    Trainer(", "    model.gradient_checkpointing_enable()\n    Trainer(")
    zero3 = '{"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto"}'
    files = {"shared.py": script, "ds.json": zero3, "trainlint.toml": "", "a/requirements.txt": NEW}
    files |= {"a/train.py": "import shared", "b/train.py": "import shared", "b/requirements.txt": "transformers==5.0.0"}
    files["a.sh"] = "PYTHONPATH=. deepspeed a/train.py --output_dir o --deepspeed ds.json\n"
    assert Checker().fix([str(write(tmp_path, files))]).count == 1
    write(tmp_path, {"b.sh": "PYTHONPATH=. python b/train.py --output_dir o\n"})
    assert Checker().fix([str(tmp_path)]).count == 0


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": FROM_YAML, "run.sh": "python train.py a.yaml", "a.yaml": OLD_KEY + "eval_strategy: epoch\n"},
        {"train.py": FROM_FLAGS, "run.sh": 'A="--eval_strategy=no"\npython train.py $A --evaluation_strategy steps'},
    ],
)
def test_a_rename_repeats_no_name(tmp_path, files):
    assert Checker().fix([str(write(tmp_path, {**files, "requirements.txt": NEW}))]).contents == {}


@pytest.mark.parametrize(
    ("link", "target", "asked"), [("m.py", "m.py", "."), ("m.py", "m.py", "m.py"), ("lib", "", "lib/m.py")]
)
def test_no_link_leads_a_fix_out_of_the_project(tmp_path, link, target, asked):
    write(tmp_path, {"project/trainlint.toml": "", "other/m.py": MODEL})
    (tmp_path / "project" / link).symlink_to(tmp_path / "other" / target)
    run(tmp_path / "project", "check", "--fix", "--unsafe-fixes", asked)
    assert read(tmp_path / "other") == {"m.py": MODEL}


def test_a_project_that_is_reached_through_a_link_is_fixed(tmp_path):
    write(tmp_path, {"project/trainlint.toml": "", "project/m.py": MODEL})
    (tmp_path / "home").symlink_to("project")
    assert Checker().fix([str(tmp_path / "home")]).count == 1


def test_many_calls_share_one_trial(tmp_path, monkeypatch):
    trials, real = [], Trials._compare
    monkeypatch.setattr(Trials, "_compare", lambda *trial: trials.append(trial) or real(*trial))
    fixed = Checker().fix([str(write(tmp_path, {"m.py": IMPORT + "x = checkpoint(f, x)\n" * 20}))])
    assert (fixed.count, len(trials)) == (20, 1)


def test_a_diff_of_a_name_with_a_space_applies(tmp_path):
    diff = run(write(tmp_path, {"my model.py": MODEL}), "check", "--diff").out
    subprocess.run(["git", "apply", "-p0"], input=diff, text=True, cwd=tmp_path, check=True)
    assert "use_reentrant=True" in read(tmp_path)["my model.py"]


def test_a_secret_beside_a_fix_is_neither_printed_nor_rewritten(tmp_path):
    source = f'{IMPORT}HF_TOKEN = "hf_{"aB3" * 12}"\n{FORWARD}'
    diff = run(write(tmp_path, {"m.py": source}), "check", "--diff").out
    assert "HF_TOKEN" not in diff
    assert "+    return checkpoint(block, x, use_reentrant=True)" in diff
    run(tmp_path, "check", "--fix")
    assert read(tmp_path) == {
        "m.py": source.replace("checkpoint(block, x)", "checkpoint(block, x, use_reentrant=True)")
    }


class ThresholdOfZero(Rule):
    code, name = "XX001", "threshold-of-zero"

    def check_run(self, run):
        threshold = run.deepspeed.config.root.get("zero_optimization", "stage3_param_persistence_threshold")
        if threshold.value == 0:
            remedy = Remedy("raise it", (SetValue(threshold.span, 1),), safe=True)
            yield self.finding("error", "it is 0", [Reason("here", threshold.span)], remedies=[remedy])


@pytest.mark.parametrize(("limit", "is_safe"), [(100, True), (1, False)])
def test_an_edit_that_was_tried_on_only_some_runs_is_offered_but_not_as_safe(tmp_path, monkeypatch, limit, is_safe):
    monkeypatch.setattr("trainlint.engine.remedies.advisor.MAX_FILES_CHECKED_FOR_ADVICE", limit)
    write(tmp_path, {**EXAMPLE, "trainlint.toml": ""})
    (finding,) = Checker().check([str(tmp_path / "train.sh")]).findings
    assert finding.help.startswith("set `use_reentrant` to true")
    assert any(remedy.edits for remedy in finding.remedies)
    (finding,) = Checker(rules=[ThresholdOfZero()]).check([str(tmp_path / "train.sh")]).findings
    assert [remedy.safe for remedy in finding.remedies if remedy.edits] == [is_safe]
