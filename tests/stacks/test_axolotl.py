"""Axolotl's defaults, forced values, overrides and refusals."""

import pytest

from framework_runs import BROKEN_ZERO3, LLAMA, only_error, only_run, project, reported

BASE = {"base_model": LLAMA, "micro_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
TRAIN = "torchrun --nproc_per_node 2 -m axolotl.cli.train train.yaml"
PINS = f"axolotl==0.9.2 {BROKEN_ZERO3}"
NEWEST = "axolotl==0.19.0 torch==2.11.0 deepspeed==0.18.8"
LORA, QLORA = {"adapter": "lora", "lora_r": 16}, {"adapter": "qlora", "load_in_4bit": True}
ZERO3, FLASH = {"deepspeed": "zero3.json", "bf16": True}, {"flash_attention": True}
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
        ({"fsdp": None, "fsdp_config": None, "deepspeed": None, "own_key": 1}, []),
        ({"fsdp": "${FSDP}", "deepspeed": "${DS}", "warmup_steps": "${STEPS}", "warmup_ratio": "${RATIO}"}, []),
    ],
)
def test_config(tmp_path, config, expected):
    assert reported(tmp_path, axolotl(config)) == expected


@pytest.mark.parametrize(
    ("config", "symptom"),
    [
        (ZERO3 | {"fsdp": ["full_shard"]}, "deepspeed and fsdp"),
        (REENTRANT | {"unfrozen_parameters": ["lm_head"]}, "partially frozen"),
        (REENTRANT | QLORA | {"rl": "dpo"}, "distributed RL"),
        (REENTRANT | {"selective_checkpointing": True}, "requires non-reentrant"),
        ({"adapter": "qlora"}, "load_in_4bit to be True"),
        ({"load_in_8bit": True}, "without setting an adapter"),
        ({"warmup_steps": 10, "warmup_ratio": 0.1}, "mutually exclusive"),
    ],
)
def test_refusal(tmp_path, config, symptom):
    assert symptom in only_error(tmp_path, axolotl(config, NEWEST)).symptom


@pytest.mark.parametrize(("release", "expected"), [("0.17.0", ["TL303 error"]), ("0.18.0", [])])
def test_refusal_that_was_dropped(tmp_path, release, expected):
    config = {"optimizer": "adamw_bnb_8bit", "fsdp_version": 2, "fsdp_config": {"offload_params": False}}
    assert reported(tmp_path, axolotl(config, f"axolotl=={release}")) == expected


@pytest.mark.parametrize(
    ("config", "pins", "reentrant"),
    [
        ({}, NEWEST, True),
        ({"unfrozen_parameters": ["lm_head"]}, NEWEST, False),
        ({"activation_offloading": "hidden_states"}, NEWEST, False),
        (REENTRANT | {"base_model": "google/gemma-4-31B"}, NEWEST, False),
        (LORA | ZERO3 | {"rl": "dpo"}, PINS, False),
        (LORA | ZERO3 | {"rl": "dpo"}, NEWEST, True),
    ],
)
def test_mode(tmp_path, config, pins, reentrant):
    assert only_run(tmp_path, axolotl(config, pins)).checkpointing.reentrant.value is reentrant


@pytest.mark.parametrize(("config", "precision"), [({}, None), (FLASH, "bf16"), ({"tf32": True}, "bf16")])
def test_automatic_bf16_needs_evidence_of_the_card(tmp_path, config, precision):
    assert only_run(tmp_path, axolotl(config)).precision.value == precision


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
