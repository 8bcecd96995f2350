"""What TL404, TL405 and TL410 advise, and what their fixes write."""

import pytest

import trainlint
from support import command_line, projects
from trainlint.knowledge.requirements import completed
from trainlint.model import Cause, Versions
from trainlint.sources.pins import parse_target
from trainlint_rules._names import install

PARSING = """import sys
from transformers import AutoModel, HfArgumentParser, Trainer, TrainingArguments
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
Trainer(model=AutoModel.from_pretrained("gpt2"), args=args).train()
"""


def flags(words, pins="transformers==5.27.1"):
    return {"train.py": PARSING, "run.sh": f"python train.py {words}\n", "requirements.txt": pins.replace(" ", "\n")}


def keys(text):
    script = PARSING.replace("parse_args_into_dataclasses()", "parse_yaml_file(sys.argv[1])")
    return flags("a.yaml") | {"train.py": script, "a.yaml": f"output_dir: out\n{text}\n"}


def keywords(text):
    script = PARSING.replace(
        "HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()", f"[TrainingArguments({text})]"
    )
    return flags("") | {"train.py": script}


def fixed(root, files, *options):
    projects.write(root, files)
    command_line.run(root, "check", "--fix", *options)
    return projects.read(root)


@pytest.mark.parametrize(
    ("project", "before", "after"),
    [
        (flags, "--warmup_ratio 0.03", "--warmup_steps 0.03"),
        (flags, "--group_by_length True", "--train_sampling_strategy group_by_length"),
        (flags, "--group_by_length --seed 1", "--train_sampling_strategy group_by_length --seed 1"),
        (flags, "--group_by_length=False --seed 1", "--seed 1"),
        (keys, "warmup_ratio: 0.1", "warmup_steps: 0.1"),
        (keys, "group_by_length: true", "train_sampling_strategy: group_by_length"),
        (keywords, "warmup_ratio=0.1", "warmup_steps=0.1"),
        (keywords, "group_by_length=True", 'train_sampling_strategy="group_by_length"'),
    ],
)
def test_a_safe_fix_rewrites_a_removed_argument(tmp_path, project, before, after):
    assert fixed(tmp_path, project(before)) == project(after)


@pytest.mark.parametrize(
    "words",
    [
        "--warmup_ratio 1.0",
        "--warmup_ratio 0.1 --warmup_steps 100",
        "--warmup_ratio $RATIO",
        "--group_by_length $GROUP",
        "--group_by_length True --train_sampling_strategy sequential",
        "--evaluation_strategy no --eval_strategy steps",
    ],
)
def test_no_safe_fix_where_behaviour_may_change(tmp_path, words):
    assert fixed(tmp_path, flags(words)) == flags(words)


def test_a_rename_mends_the_script_that_reads_it(tmp_path):
    def reading(name):
        return projects.edited(keywords(f"{name}='no'"), "train.py", "\nTrainer(", f"\nprint(args.{name})\nTrainer(")

    assert fixed(tmp_path, reading("evaluation_strategy")) == reading("eval_strategy")


@pytest.mark.parametrize(
    ("project", "before", "after"),
    [
        (flags, "--max_steps 1e4", "--max_steps 10000"),
        (flags, "-bf16 True", "--bf16 True"),
        (flags, "\N{EN DASH}bf16 True", "--bf16 True"),
        (keys, "save_strategy: no", 'save_strategy: "no"'),
        (keywords, "save_strategy='epochs'", "save_strategy='epoch'"),
    ],
)
def test_an_unsafe_fix_writes_what_was_meant(tmp_path, project, before, after):
    assert fixed(tmp_path, project(before), "--unsafe-fixes") == project(after)


def trl(call):
    script = f"import trl\ntrl.DPOTrainer('org/base', args=trl.{call}).train()\n"
    return {"train.py": script, "requirements.txt": "trl==1.20.0\ntransformers==5.27.1\n"}


@pytest.mark.parametrize(
    ("files", "replacement"),
    [
        (flags("--logging_dir logs"), "TENSORBOARD_LOGGING_DIR"),
        (flags("--warmup_ratio 1.0"), "warmup_steps"),
        (trl("DPOConfig(max_prompt_length=512)"), "filter overlong prompts"),
        (trl("DPOConfig(rpo_alpha=1.0)"), "loss_weights"),
    ],
)
def test_the_replacement_is_named_and_no_downgrade(tmp_path, files, replacement):
    (finding,) = projects.lint(tmp_path, files)
    assert replacement in finding.help and "install" not in finding.help


def test_one_release_serves_all_of_a_runs_arguments(tmp_path):
    found = projects.lint(tmp_path, flags("--eval_on_start True --use_liger_kernel True", "transformers==4.40.2"))
    assert [finding.help for finding in found] == ["remove it, or install transformers 4.45.0"] * 2


@pytest.mark.parametrize(
    ("pins", "asked", "along"),
    [
        ("peft==0.17.1 torch==2.13.0 accelerate==1.10.1", "transformers 5.1.0", " with peft 0.18.0"),
        ("peft>=0.10 torch>=2.0", "transformers 5.1.0", ""),
        ("torch==2.2.2 accelerate==0.34.2", "transformers 5.1.0", " with torch 2.4.0 and accelerate 1.1.0"),
        ("trl==0.19.1", "transformers 5.1.0", " with trl 0.27.2"),
        ("transformers==4.46.3", "trl 0.24.0", " with transformers 4.56.2"),
        ("deepspeed==0.14.0", "torch 2.12.1", " with deepspeed 0.14.4"),
        ("transformers==5.1.0", "peft 0.13.2", " with transformers 4.57.6"),
    ],
)
def test_an_install_names_the_pins_that_move_with_it(pins, asked, along):
    versions = Versions({version.library: version for version in map(parse_target, pins.split())})
    remedy = completed(install(*asked.split()), versions)
    assert remedy.title == f"install {asked}{along}"
    assert completed(remedy, versions) == remedy


@pytest.mark.parametrize(
    ("words", "pins", "listed"),
    [
        ("--evaluation_strategy no", "", 1),
        ("--optim adamw_hf", "", 1),
        ("--evaluation_strategy no", "transformers>=4.40", 1),
        ("--eval_strategy no", "transformers>=4.40", 0),
        ("--eval_strategy no --eval_on_start True", "", 1),
        ("--seed 1", "", 0),
    ],
)
def test_what_depends_on_an_unknown_release_is_listed(tmp_path, words, pins, listed):
    report = trainlint.check([str(projects.write(tmp_path, flags(words, pins)))])
    assert [problem.cause for problem in report.unchecked] == [Cause.RELEASE] * listed and not report.findings


@pytest.mark.parametrize(("line", "count"), [("    own_key: int = 1", 0), ('    """\n    own_key: a word\n    """', 1)])
def test_only_code_declares_an_argument_in_a_copy_of_a_library(tmp_path, line, count):
    copy = "third_party/transformers/transformers"
    files = flags("--own_key 1") | {f"{copy}/__init__.py": "", f"{copy}/training_args.py": f"class A:\n{line}\n"}
    assert len(projects.lint(tmp_path, files)) == count
