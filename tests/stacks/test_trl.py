"""What each TRL trainer does by release, and the `trl` command."""

import pytest

from support.framework_runs import BROKEN_ZERO3, LLAMA, only_error, only_run, project, reported
from support.projects import edited, write
from trainlint.engine import Checker
from trainlint.settings import Settings

LAUNCH = "torchrun --nproc_per_node 2 go.py"
RECIPE = {"model_name_or_path": LLAMA, "dataset_name": "notes", "output_dir": "out"}
WRAPPED = "get_peft_model(model, LoraConfig())"


def script(method, pins, config="", model="model, peft_config=LoraConfig()"):
    code = f"""import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import {method}Config, {method}Trainer
args = {method}Config("out", bf16=True, gradient_checkpointing=True, {config})
model = AutoModelForCausalLM.from_pretrained("{LLAMA}", torch_dtype=torch.bfloat16)
{method}Trainer(args=args, model={model}).train()"""
    return project(LAUNCH, pins, **{"go.py": code})


@pytest.mark.parametrize(
    ("method", "trl", "deepspeed", "reentrant"),
    [
        ("SFT", "0.26.2", "0.18.4", True),
        ("SFT", "0.27.0", "0.18.4", False),
        ("SFT", "0.28.0", "0.18.4", True),
        ("DPO", "1.8.0", "0.18.4", False),
        ("DPO", "1.9.0", "0.18.4", True),
        ("KTO", "1.9.0", "0.18.4", True),
        ("ORPO", "1.9.0", "0.18.4", False),
        ("SFT", "1.17.1", "0.19.3", True),
        ("SFT", "1.20.0", "0.19.3", False),
    ],
)
def test_mode_for_peft_under_zero3(tmp_path, method, trl, deepspeed, reentrant):
    files = script(method, f"trl=={trl} deepspeed=={deepspeed} transformers==4.57.6", 'deepspeed="zero3.json"')
    assert only_run(tmp_path, files).checkpointing.reentrant.value is reentrant


@pytest.mark.parametrize(
    ("method", "trl", "starved"),
    [("SFT", "0.19.1", True), ("SFT", "0.20.0", False), ("DPO", "0.15.2", False), ("GRPO", "0.15.2", True)],
)
def test_input_hook_for_a_wrapped_model(tmp_path, method, trl, starved):
    pins = f"trl=={trl} transformers==4.53.3 peft==0.15.2"
    files = script(method, pins, "ddp_find_unused_parameters=False", WRAPPED)
    assert ("TL105 error" in reported(tmp_path, files)) is starved


@pytest.mark.parametrize(("trl", "dtype"), [("1.6.0", "fp32"), ("1.7.0", "bf16")])
def test_adapter_dtype_under_zero3(tmp_path, trl, dtype):
    files = script("SFT", f"trl=={trl} peft==0.19.1", 'deepspeed="zero3.json"')
    assert only_run(tmp_path, files).model.adapter_dtype.value == dtype


@pytest.mark.parametrize(("accelerate", "expected"), [("1.1.1", ["TL405 error"]), ("1.10.1", [])])
def test_ppo_builds_a_late_accelerator(tmp_path, accelerate, expected):
    code = "from trl import PPOConfig, PPOTrainer\nPPOTrainer(PPOConfig('out', deepspeed='zero2.json')).train()"
    files = project(LAUNCH, f"trl==0.12.1 transformers==4.46.3 accelerate=={accelerate}", **{"go.py": code})
    assert reported(tmp_path, files) == expected


@pytest.mark.parametrize(
    ("start", "config", "trl", "expected"),
    [
        ("trl sft", {"env": {"A": 1}, "num_processes": 2, "datasets": []}, "0.23.1", []),
        ("trl sft", {"max_seq_length": 512}, "0.23.1", ["TL404 error"]),
        ("trl sft", {"own_key": 1}, "0.17.0", []),
        ("trl sft --own_flag 1", {}, "0.17.0", ["TL404 error"]),
        ("trl sft --num_processes 2 --learning 1e-5", {}, "0.23.1", []),
        ("trl dpo", {"beta": 0.1}, "0.23.1", []),
        ("python -m trl.scripts.sft", {"own_key": 1}, "0.23.1", []),
        ("", {"own_key": 1}, "0.23.1", []),
    ],
)
def test_names_of_the_command(tmp_path, start, config, trl, expected):
    files = project(start and f"{start} --config train.yaml", f"trl=={trl} transformers==4.56.2", RECIPE | config)
    assert reported(tmp_path, files) == expected


@pytest.mark.parametrize(("trl", "expected"), [("1.7.1", ["TL307 error"]), ("1.8.0", [])])
def test_command_maps_quantized_weights(tmp_path, trl, expected):
    config = RECIPE | {"use_peft": True, "load_in_4bit": True}
    files = project("trl sft --config train.yaml --accelerate_config zero3", f"trl=={trl} deepspeed==0.19.3", config)
    assert reported(tmp_path, files) == expected


@pytest.mark.parametrize(
    ("command", "trl", "attention"),
    [("sft", "0.23.1", "eager"), ("grpo", "0.23.1", "default"), ("grpo", "0.26.0", "eager")],
)
def test_only_some_commands_read_the_models_options(tmp_path, command, trl, attention):
    files = project(f"trl {command} --config train.yaml", f"trl=={trl}", RECIPE | {"attn_implementation": "eager"})
    assert only_run(tmp_path, files).model.attention.value == attention


@pytest.mark.parametrize(("trl", "expected"), [("0.25.1", []), ("0.26.0", ["TL205 error"]), ("1.20.0", [])])
def test_quantized_models_adapters_under_fp16(tmp_path, trl, expected):
    files = script("SFT", f"trl=={trl} transformers==4.57.6 peft==0.18.0", "ddp_find_unused_parameters=False")
    files = edited(edited(files, "go.py", "torch_dtype=torch.bfloat16", "load_in_4bit=True"), "go.py", "bf16", "fp16")
    assert reported(tmp_path, files) == expected


def test_preparing_quantized_weights_hooks_the_input(tmp_path):
    files = script("Reward", "trl==0.15.2 transformers==4.49.0 peft==0.14.0")
    files = edited(files, "go.py", "torch_dtype=torch.bfloat16", "load_in_4bit=True")
    assert "TL105 error" not in reported(tmp_path, files)


@pytest.mark.parametrize(
    ("config", "frameworks"), [({"packing": True}, ["trl"]), ({}, [None]), ({"beta": 0.1, "with_tracking": True}, [])]
)
def test_lone_recipe_is_trls_only_on_evidence(tmp_path, config, frameworks):
    root = write(tmp_path, project("", "", RECIPE | config))
    assert [run.framework for run in Checker(Settings()).runs([str(root)])] == frameworks


@pytest.mark.parametrize(("trl", "expected"), [("0.28.0", ["TL303 warning"]), ("0.29.0", ["TL102 error"])])
def test_early_commands_drop_the_launchers_flags(tmp_path, trl, expected):
    command = "trl dpo --config train.yaml --accelerate_config zero3 --use_peft"
    assert reported(tmp_path, project(command, f"trl=={trl} transformers==4.57.6 {BROKEN_ZERO3}", RECIPE)) == expected


@pytest.mark.parametrize(
    ("flags", "config", "processes"),
    [
        ("--accelerate_config zero2", {}, 8),
        ("--accelerate_config zero2", {"num_processes": 2}, 2),
        ("--num_processes 3", {"accelerate_config": "zero2", "num_processes": 2}, 3),
        ("--nproc_per_node 4", {}, 4),
        ("--nnodes 2", {"nproc_per_node": 4}, 8),
        ("--nnodes 2", {}, None),
    ],
)
def test_launchers_settings(tmp_path, flags, config, processes):
    run = only_run(tmp_path, project(f"trl sft --config train.yaml {flags}", "trl==1.20.0", RECIPE | config))
    assert (run.processes.value, run.rejected) == (processes, ())


def test_preset_and_flags_beat_the_recipe(tmp_path):
    config = RECIPE | {"use_peft": False, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    command = "trl sft --config train.yaml --accelerate_config zero3 --use_peft"
    found = only_error(tmp_path, project(command, f"trl==0.23.1 transformers==4.56.2 {BROKEN_ZERO3}", config))
    assert (found.code, found.span.path.endswith("train.yaml")) == ("TL102", True)
