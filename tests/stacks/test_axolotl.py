"""Axolotl's defaults, forced values, overrides and refusals."""

import pytest

from support.framework_runs import BROKEN_ZERO3, LLAMA, only_error, only_run, project, reported

BASE = {"base_model": LLAMA, "micro_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
TRAIN = "torchrun --nproc_per_node 2 -m axolotl.cli.train train.yaml"
PINS = f"axolotl==0.9.2 {BROKEN_ZERO3}"
NEWEST = "axolotl==0.19.0 torch==2.11.0 deepspeed==0.18.8"
LORA, QLORA = {"adapter": "lora", "lora_r": 16}, {"adapter": "qlora", "load_in_4bit": True}
ZERO3, FLASH = {"deepspeed": "zero3.json", "bf16": True}, {"flash_attention": True}
FSDP2 = {"fsdp_version": 2, "fsdp_config": {"offload_params": False}}
REENTRANT, NON_REENTRANT = ({"gradient_checkpointing_kwargs": {"use_reentrant": mode}} for mode in (True, False))


def axolotl(config, pins=PINS, command=TRAIN):
    return project(command, pins, BASE | config)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LORA | ZERO3, []),
        (LORA | ZERO3 | NON_REENTRANT, ["TL102 error"]),
        (LORA | FLASH | {"deepspeed": "zero3.json"}, []),
        (LORA | {"ddp_find_unused_parameters": True}, ["TL106 error"]),
        (LORA | {"model_kwargs": {"use_cache": False}}, ["TL404 error"]),
        (LORA | {"model_config": {"use_cache": False}}, []),
        (FLASH | {"bf16": False}, ["TL202 error"]),
        ({"fp16": True}, ["TL204 error"]),
        (LORA | {"fp16": True}, []),
        ({"fp16": True, "bf16": True}, ["TL206 warning"]),
        ({"fsdp": ["full_shard"], "fsdp_config": {"fsdp_activation_checkpointing": True}}, ["TL108 error"]),
        (ZERO3 | NON_REENTRANT | {"unfrozen_parameters": ["model.layers.0"]}, ["TL102 warning"]),
        (LORA | REENTRANT | {"rl": "dpo", "ddp_find_unused_parameters": False}, ["TL106 error"]),
        ({"use_reentrant": False}, ["TL110 warning"]),
        ({"fsdp": None, "fsdp_config": None, "deepspeed": None, "own_key": 1}, []),
        ({"fsdp": "${FSDP}", "deepspeed": "${DS}", "warmup_steps": "${STEPS}", "warmup_ratio": "${RATIO}"}, []),
    ],
)
def test_config(tmp_path, config, expected):
    assert reported(tmp_path, axolotl(config)) == expected


@pytest.mark.parametrize(
    ("release", "config", "reentrant"),
    [
        ("0.20.0", LORA, True),
        ("0.20.0", {"adapter": "mixlora"}, False),
        ("0.21.0", LORA, False),
        ("0.21.0", LORA | ZERO3, True),
        ("0.21.0", LORA | {"gradient_checkpointing_kwargs": {"preserve_rng_state": False}}, False),
        ("0.21.0", LORA | REENTRANT, True),
        ("0.17.0", LORA | {"activation_offloading": True}, False),
        ("0.18.0", {"activation_offloading": True}, False),
        ("0.18.0", LORA | {"activation_offloading": True}, None),
    ],
)
def test_the_mode_by_release(tmp_path, release, config, reentrant):
    assert only_run(tmp_path, axolotl(config, f"axolotl=={release}")).checkpointing.reentrant.value is reentrant


@pytest.mark.parametrize(
    ("config", "symptom"),
    [
        (ZERO3 | {"fsdp": ["full_shard"]}, "deepspeed and fsdp"),
        (REENTRANT | {"unfrozen_parameters": ["lm_head"]}, "partially frozen"),
        (REENTRANT | QLORA | {"rl": "dpo"}, "distributed RL"),
        (REENTRANT | {"selective_checkpointing": True}, "requires non-reentrant"),
        (QLORA | FSDP2 | {"rl": "dpo"}, "FSDP2 does not support load_in_8bit"),
        ({"adapter": "qlora"}, "load_in_4bit to be True"),
        ({"load_in_8bit": True}, "without setting an adapter"),
        ({"warmup_steps": 10, "warmup_ratio": 0.1}, "mutually exclusive"),
    ],
)
def test_refusal(tmp_path, config, symptom):
    assert symptom in only_error(tmp_path, axolotl(config, NEWEST)).symptom


@pytest.mark.parametrize(
    ("config", "refuses", "accepts"),
    [
        (FSDP2 | {"optimizer": "adamw_bnb_8bit"}, "0.17.0", "0.18.0"),
        (QLORA | FSDP2 | {"fsdp_config": {"fsdp_cpu_ram_efficient_loading": True}}, "0.19.0", "0.20.0"),
        ({"fsdp": ["full_shard"], "fsdp_config": {"offload_params": False}}, "0.20.0", "0.19.0"),
        (ZERO3 | {"torch_compile": True}, "0.12.2", "0.13.1"),
        ({"rl": "kto"}, "0.7.0", "0.8.0"),
    ],
)
def test_refusal_follows_the_release(tmp_path, config, refuses, accepts):
    assert reported(tmp_path, axolotl(config, f"axolotl=={refuses}")) == ["TL303 error"]
    assert reported(tmp_path, axolotl(config, f"axolotl=={accepts}")) == []


@pytest.mark.parametrize(("config", "dtype"), [({}, "fp32"), ({"peft_autocast_adapter_dtype": False}, "bf16")])
def test_adapter_dtype(tmp_path, config, dtype):
    assert only_run(tmp_path, axolotl(LORA | ZERO3 | config, NEWEST)).model.adapter_dtype.value == dtype


def test_fsdp1_suggests_an_old_release(tmp_path):
    assert reported(tmp_path, axolotl({"fsdp": ["full_shard"]}, pins="")) == []


@pytest.mark.parametrize(("release", "sharding"), [("0.19.0", "fsdp1"), ("0.20.0", "fsdp2")])
def test_default_fsdp_version(tmp_path, release, sharding):
    files = axolotl({"fsdp_config": {"offload_params": False}}, f"axolotl=={release}")
    assert only_run(tmp_path, files).sharding.value == sharding


@pytest.mark.parametrize(("release", "expected"), [("0.11.0", ["TL108 error"]), ("0.12.0", [])])
def test_offloading_replaces_the_trainers_checkpointing(tmp_path, release, expected):
    config = {"gradient_checkpointing": "offload", "fsdp": ["full_shard"]}
    config["fsdp_config"] = {"fsdp_activation_checkpointing": True}
    assert reported(tmp_path, axolotl(config, f"axolotl=={release}")) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, []),
        (FLASH | {"bf16": False}, ["TL202 error"]),
        ({"fp16": True}, ["TL204 warning"]),
        (LORA | {"ddp_find_unused_parameters": True}, ["TL106 warning"]),
    ],
)
def test_default_accelerate_config_only_casts_doubt(tmp_path, config, expected):
    assert reported(tmp_path, axolotl(config, command="axolotl train train.yaml")) == expected


@pytest.mark.parametrize(("flags", "expected"), [("", ["TL401 error"]), ("--use-ray", [])])
def test_ray_starts_the_workers(tmp_path, flags, expected):
    command = f"python -m axolotl.cli.train train.yaml {flags}"
    assert reported(tmp_path, axolotl({"fsdp": ["full_shard"]}, command=command)) == expected


@pytest.mark.parametrize(("generations", "expected"), [(4, []), (8, ["TL305 error"])])
def test_generations(tmp_path, generations, expected):
    assert reported(tmp_path, axolotl({"rl": "grpo", "trl": {"num_generations": generations}}, NEWEST)) == expected


@pytest.mark.parametrize(("release", "expected"), [("0.5.2", ["TL405 error"]), ("0.6.0", [])])
def test_release_that_patches_no_sync(tmp_path, release, expected):
    pins = f"axolotl=={release} transformers==4.47.0 accelerate==1.2.0 deepspeed==0.16.1"
    assert reported(tmp_path, axolotl(ZERO3, pins)) == expected


@pytest.mark.parametrize(
    ("config", "pins", "reentrant"),
    [
        ({}, NEWEST, True),
        ({"unfrozen_parameters": ["lm_head"]}, NEWEST, False),
        ({"activation_offloading": "hidden_states"}, NEWEST, False),
        (REENTRANT | {"base_model": "google/gemma-4-31B"}, NEWEST, False),
        ({"unfrozen_parameters": ["lm_head"]}, PINS, True),
        (LORA | ZERO3 | {"rl": "dpo"}, PINS, False),
        (LORA | ZERO3 | {"rl": "dpo"}, NEWEST, True),
    ],
)
def test_mode(tmp_path, config, pins, reentrant):
    assert only_run(tmp_path, axolotl(config, pins)).checkpointing.reentrant.value is reentrant


@pytest.mark.parametrize(
    ("config", "pins", "precision"),
    [
        ({}, "", None),
        ({}, "torch==2.2.2", None),
        ({}, "torch==2.3.1", "bf16"),
        ({}, "axolotl==0.7.0", "bf16"),
        (FLASH, "", "bf16"),
        ({"tf32": True}, "", "bf16"),
    ],
)
def test_automatic_bf16_needs_evidence(tmp_path, config, pins, precision):
    assert only_run(tmp_path, axolotl(config, pins)).precision.value == precision


def test_automatic_bf16_is_emulated_on_an_old_card(tmp_path):
    command = f"#SBATCH --gres=gpu:v100:2\n{TRAIN}"
    assert reported(tmp_path, axolotl({}, command=command)) == ["TL207 warning"]


@pytest.mark.parametrize(
    ("flags", "sharding", "enabled"),
    [
        ("--deepspeed zero2.json", "zero2", True),
        ("--no-gradient-checkpointing", "zero3", False),
        ("--deepspeed=None --fsdp-config.fsdp-version 2", "fsdp2", True),
    ],
)
def test_flags_beat_the_config(tmp_path, flags, sharding, enabled):
    run = only_run(tmp_path, axolotl(ZERO3, NEWEST, f"{TRAIN} {flags}"))
    assert (run.sharding.value, run.checkpointing.enabled.value) == (sharding, enabled)
