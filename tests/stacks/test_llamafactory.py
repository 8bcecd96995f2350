"""LLaMA-Factory's defaults, overrides and refusals."""

import pytest

from support.framework_runs import BROKEN_ZERO3, LLAMA, deepspeed_config, only_error, only_run, project, reported

BASE = {"model_name_or_path": LLAMA, "stage": "sft", "do_train": True, "dataset": "notes", "bf16": True}
TRAIN = "FORCE_TORCHRUN=1 NPROC_PER_NODE=2 llamafactory-cli train train.yaml"
PINS = f"llamafactory==0.9.3 transformers==4.51.3 peft==0.15.2 {BROKEN_ZERO3}"
ZERO3, FULL = {"deepspeed": "zero3.json"}, {"finetuning_type": "full"}
ENTRY = {"go.py": "from llamafactory.train.tuner import run_exp\nrun_exp()"}


def factory(config, command=TRAIN, pins=PINS, **files):
    return project(command, pins, BASE | config, **files)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, []),
        (ZERO3, []),
        (ZERO3 | {"use_reentrant_gc": False}, ["TL102 error"]),
        (ZERO3 | FULL | {"use_reentrant_gc": False}, []),
        (ZERO3 | {"use_reentrant_gc": False, "gradient_checkpointing": True}, ["TL110 warning"]),
        ({"gradient_checkpointing": False}, ["TL110 warning"]),
        ({"ddp_find_unused_parameters": True}, ["TL106 error"]),
        ({"fp16": True}, ["TL206 error"]),
        (FULL | {"bf16": False, "fp16": True}, []),
        (FULL | {"bf16": False, "flash_attn": "fa2"}, ["TL202 error"]),
        (FULL | {"bf16": False, "flash_attn": "fa2", "pure_bf16": True}, []),
        ({"deepspeed": "absent.json"}, ["TL301 error"]),
        ({"lora_rnk": 8}, ["TL404 error"]),
        (ZERO3 | {"quantization_bit": 4}, []),
        (ZERO3 | {"model_name_or_path": "Qwen/Qwen2.5-7B-Instruct-AWQ"}, ["TL308 warning"]),
    ],
)
def test_config(tmp_path, config, expected):
    assert reported(tmp_path, factory(config)) == expected


@pytest.mark.parametrize(
    ("config", "code", "symptom"),
    [
        (ZERO3 | {"pure_bf16": True}, "TL303", "`pure_bf16` is incompatible"),
        (ZERO3 | {"predict_with_generate": True}, "TL303", "`predict_with_generate` is incompatible"),
        (ZERO3 | {"pissa_init": True}, "TL303", "PiSSA"),
        (FULL | {"deepspeed": "zero2.json", "use_galore": True}, "TL303", "GaLore"),
        (FULL | {"use_badam": True}, "TL303", "only supports DeepSpeed ZeRO-3"),
        (FULL | {"quantization_bit": 4}, "TL303", "Quantization is only compatible"),
        ({"pissa_init": True, "quantization_bit": 4}, "TL303", "for a quantized model"),
        ({"streaming": True}, "TL303", "`max_steps`"),
        (ZERO3 | {"quantization_bit": 8}, "TL308", "Only 4-bit"),
        (ZERO3 | {"quantization_bit": 8, "quantization_method": "hqq"}, "TL308", "HQQ"),
    ],
)
def test_refusal(tmp_path, config, code, symptom):
    found = only_error(tmp_path, factory(config))
    assert (found.code, symptom in found.symptom) == (code, True)
    assert found.span.path.endswith("train.yaml")


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ("llamafactory==0.8.3", []),
        ("llamafactory==0.9.0", ["TL303 error"]),
        ("", ["TL303 warning"]),
        ("llamafactory==9.0.0", ["TL303 warning"]),
    ],
)
def test_refusal_follows_the_release(tmp_path, pins, expected):
    files = factory(ZERO3 | FULL | {"predict_with_generate": True}, pins=pins)
    assert [found for found in reported(tmp_path, files) if "TL303" in found] == expected


@pytest.mark.parametrize(
    ("command", "pins", "expected"),
    [
        (f"{TRAIN} use_reentrant_gc=false", PINS, ["TL102 error"]),
        (
            f"{TRAIN} gradient_checkpointing=true gradient_checkpointing_kwargs.use_reentrant=false",
            PINS,
            ["TL102 error"],
        ),
        (f"{TRAIN} learning_rate=1e-5", "llamafactory==0.9.2 deepspeed==0.16.4", ["TL303 error"]),
        (f"{TRAIN} --learning_rate 1e-5", PINS, ["TL303 error"]),
        (f"ALLOW_EXTRA_ARGS=1 {TRAIN} own_option=1", PINS, []),
        ("CUDA_VISIBLE_DEVICES=0 llamafactory-cli train train.yaml", PINS, ["TL401 error"]),
    ],
)
def test_command(tmp_path, command, pins, expected):
    assert reported(tmp_path, factory(ZERO3, command, pins)) == expected


@pytest.mark.parametrize(
    ("launcher", "expected"), [("deepspeed --num_gpus", ["TL401 error"]), ("torchrun --nproc_per_node", [])]
)
def test_config_must_be_the_first_argument(tmp_path, launcher, expected):
    assert reported(tmp_path, factory(ZERO3, f"{launcher} 2 go.py train.yaml", **ENTRY)) == expected


@pytest.mark.parametrize(("lean", "expected"), [(True, ["TL308 error"]), (False, [])])
def test_fsdp_shards_at_load_only_if_it_is_ram_efficient(tmp_path, lean, expected):
    launcher = f"distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n  fsdp_cpu_ram_efficient_loading: {lean}"
    command = "accelerate launch --config_file fsdp.yaml go.py train.yaml"
    assert reported(tmp_path, factory({"quantization_bit": 8}, command, **ENTRY, **{"fsdp.yaml": launcher})) == expected


@pytest.mark.parametrize(("method", "expected"), [("lora", []), ("oft", ["TL106 warning"])])
def test_ddp_is_likely_on_an_unknown_machine(tmp_path, method, expected):
    files = factory({"finetuning_type": method}, "llamafactory-cli train train.yaml", "llamafactory==0.9.4")
    assert reported(tmp_path, files) == expected


@pytest.mark.parametrize(("config", "expected"), [({}, ["TL405 error"]), ({"loraplus_lr_ratio": 16}, [])])
def test_own_optimizer_has_other_groups(tmp_path, config, expected):
    assert reported(tmp_path, factory(ZERO3 | config, pins=PINS.replace("2.5.1", "2.10.0"))) == expected


def test_settings_that_come_from_flags_are_no_evidence(tmp_path):
    script = """import sys
from llamafactory.train.tuner import run_exp
run_exp({"model_name_or_path": "m", "do_train": True, "finetuning_type": sys.argv[1],
         "disable_gradient_checkpointing": sys.argv[2] == "off"})"""
    files = project("", PINS, **{"go.py": script})
    assert only_run(tmp_path, files).framework == "llamafactory"
    assert reported(tmp_path, files) == []


def test_checkpoint_that_is_quantized_on_disk(tmp_path):
    model = {"base/config.json": '{"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}'}
    assert "PTQ" in only_error(tmp_path, factory(ZERO3 | {"model_name_or_path": "base"}, **model)).symptom


@pytest.mark.parametrize(("rate", "expected"), [(1e-4, []), (2e-4, ["TL304 error"])])
def test_rate_without_a_point_is_a_number(tmp_path, rate, expected):
    config = deepspeed_config(2, optimizer={"type": "AdamW", "params": {"lr": rate}})
    files = factory({"deepspeed": "own.json", "learning_rate": "1e-4"}, **{"own.json": config})
    assert reported(tmp_path, files) == expected


def test_settings_from_python(tmp_path):
    script = f"from llamafactory.train.tuner import run_exp\nrun_exp(args={BASE | ZERO3 | {'use_reentrant_gc': False}})"
    found = only_error(tmp_path, project("torchrun --nproc_per_node 2 go.py", PINS, **{"go.py": script}))
    assert (found.code, found.span.line) == ("TL102", 2)


def test_lone_config(tmp_path):
    run = only_run(tmp_path, factory({"quantization_bit": 4, "lora_rank": 32}, command=""))
    facts = (run.model.adapter, run.model.adapter_rank, run.model.quantization, run.checkpointing.reentrant)
    assert [fact.value for fact in facts] == ["lora", 32, "4bit", True]
