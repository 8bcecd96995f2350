"""ms-swift's defaults, presets and refusals, in each of its spellings."""

import pytest

from support.framework_runs import BROKEN_ZERO3, LLAMA, deepspeed_config, only_error, only_run, project, reported
from support.projects import write
from trainlint.engine import Checker
from trainlint.settings import Settings

TWO, THREE, FOUR = (f"ms-swift=={release} {BROKEN_ZERO3}" for release in ("2.6.1", "3.4.0", "4.6.0"))
NON_REENTRANT = """--gradient_checkpointing_kwargs '{"use_reentrant": false}'"""
BF16 = "--torch_dtype bfloat16"


def swift(flags, pins=FOUR, start="NPROC_PER_NODE=2 swift sft", model=LLAMA, **files):
    flag = "--model_id_or_path" if pins is TWO else "--model"
    return project(f"{start} {flag} {model} --dataset notes {flags}", pins, **files)


@pytest.mark.parametrize(
    ("flags", "pins", "expected"),
    [
        (BF16, FOUR, []),
        (BF16, "", []),
        (BF16, THREE, ["TL106 error"]),
        (f"{BF16} {NON_REENTRANT}", THREE, []),
        (f"{BF16} --deepspeed zero3", THREE, []),
        (f"{BF16} --deepspeed zero3 {NON_REENTRANT}", THREE, ["TL102 error"]),
        (f"{BF16} --deepspeed default-zero3", THREE, ["TL301 error"]),
        ("--dtype bf16 --sft_type lora --deepspeed default-zero3", TWO, []),
        ("--dtype fp16 --sft_type full", TWO, []),
        ("--torch_dtype float16 --tuner_type full", FOUR, ["TL204 error"]),
        ("--torch_dtype float16", FOUR, []),
        (f"{BF16} --fp16 true", FOUR, ["TL206 error"]),
        (f"{BF16} --fp16 true --deepspeed zero2", "ms-swift==3.2.2", []),
        ("--fp16 true", FOUR, []),
        (f"{BF16} --train_type lora", FOUR, ["TL404 error"]),
        (f"{BF16} --own_flag 1 --ignore_args_error true", FOUR, []),
        (f"{BF16} --val_dataset one.json two.json", FOUR, []),
        (f"{BF16} --bf16 false --fp16 true --tuner_type full", FOUR, ["TL205 error"]),
        (f"{BF16} --deepspeed zero3 --device_map auto", FOUR, ["TL307 error"]),
        (f"{BF16} --deepspeed zero3 --tuner_type full {NON_REENTRANT}", FOUR, []),
        (
            f"{BF16} --deepspeed zero3 --tuner_type full {NON_REENTRANT} --freeze_parameters mlp",
            FOUR,
            ["TL102 warning"],
        ),
        (f"{BF16} --fsdp fsdp2", FOUR, []),
        (f"{BF16} --packing true --attn_impl flash_attn", FOUR, []),
        (f"{BF16} --packing true", FOUR, ["TL303 error"]),
        (f"{BF16} --fsdp fsdp2 --deepspeed zero2", FOUR, ["TL303 error"]),
    ],
)
def test_flags(tmp_path, flags, pins, expected):
    assert reported(tmp_path, swift(flags, pins)) == expected


@pytest.mark.parametrize("variables", ["CUDA_VISIBLE_DEVICES=0,1", "CUDA_VISIBLE_DEVICES=0,1,2,3 NPROC_PER_NODE=2"])
def test_deepspeed_needs_a_process_for_each_gpu(tmp_path, variables):
    found = only_error(tmp_path, swift(f"{BF16} --deepspeed zero2", start=f"{variables} swift sft"))
    assert (found.code, found.symptom) == ("TL401", "ValueError: DeepSpeed is not compatible with `device_map`.")


@pytest.mark.parametrize(("gpus", "expected"), [("0,1,2", ["TL401 error"]), ("0,1,2,3", [])])
def test_gpus_divide_among_the_processes(tmp_path, gpus, expected):
    assert reported(tmp_path, swift(BF16, start=f"CUDA_VISIBLE_DEVICES={gpus} NPROC_PER_NODE=2 swift sft")) == expected


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        ("NPROC_PER_NODE=3", "", ["TL305 error"]),
        ("NPROC_PER_NODE=3", "--gradient_accumulation_steps 4", []),
        ("NPROC_PER_NODE=4", "", []),
        ("NPROC_PER_NODE=4", "--generation_batch_size 6", ["TL305 error"]),
        ("NNODES=2 NPROC_PER_NODE=3", "", ["TL305 warning"]),
    ],
)
def test_generations(tmp_path, variables, flags, expected):
    files = swift(f"{BF16} --rlhf_type grpo --num_generations 4 {flags}", start=f"{variables} swift rlhf")
    assert reported(tmp_path, files) == expected


@pytest.mark.parametrize(("release", "expected"), [("3.12.6", ["TL405 error"]), ("4.0.0", [])])
def test_version_4_drops_empty_parameter_groups(tmp_path, release, expected):
    pins = f"ms-swift=={release} torch==2.10.0 transformers==4.57.6"
    assert reported(tmp_path, swift(f"{BF16} --deepspeed zero2", pins)) == expected


def test_no_fix_rewrites_the_dtype_as_a_switch(tmp_path):
    found = only_error(tmp_path, swift(f"{BF16} --fp16 true"))
    assert {edit.text.strip().lower() for remedy in found.remedies for edit in remedy.edits} == {
        "false",
        "--bf16 false",
    }


@pytest.mark.parametrize(("attached", "generated"), [(False, True), (True, False)])
def test_only_a_preset_is_generated(tmp_path, attached, generated):
    root = write(tmp_path, swift(f"{BF16} --deepspeed zero2", **{"own.json": deepspeed_config(3)}))
    (run,) = Checker(Settings(deepspeed=str(root / "own.json") if attached else None)).runs([str(root)])
    assert run.deepspeed.config.generated is generated


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ("deepspeed='zero3'", []),
        ("deepspeed='zero3', gradient_checkpointing_kwargs={'use_reentrant': False}", ["TL102 error"]),
        ("sft_type='lora'", ["TL404 error"]),
    ],
)
def test_settings_from_python(tmp_path, keywords, expected):
    script = f"from swift import SftArguments, sft_main\nsft_main(SftArguments(model='{LLAMA}', {keywords}))"
    assert reported(tmp_path, project("", FOUR, **{"go.py": script})) == expected


@pytest.mark.parametrize(("saved", "precision"), [("bfloat16", "bf16"), ("float16", "fp16"), ("float32", "fp16")])
def test_precision_follows_the_model(tmp_path, saved, precision):
    config = {"base/config.json": f'{{"model_type": "llama", "torch_dtype": "{saved}"}}'}
    assert only_run(tmp_path, swift("", model="base", **config)).precision.value == precision


def test_precision_is_unknown_without_the_model(tmp_path):
    assert not only_run(tmp_path, swift("", model="/models/base")).precision.known


@pytest.mark.parametrize(("pins", "adapter"), [(TWO, "none"), (FOUR, "lora")])
def test_pretraining_tuner(tmp_path, pins, adapter):
    assert only_run(tmp_path, swift("", pins, start="swift pt")).model.adapter.value == adapter


def test_flag_tells_the_release(tmp_path):
    assert only_run(tmp_path, swift("--tuner_type lora", pins="")).checkpointing.reentrant.value is False


def test_config_beats_the_flags_before_4_1(tmp_path):
    files = project("swift sft --config train.yaml --lora_rank 2", "ms-swift==3.12.0", {"model": LLAMA, "lora_rank": 4})
    assert only_run(tmp_path, files).model.adapter_rank.value == 4


@pytest.mark.parametrize(("name", "expected"), [("own.yaml", ["TL303 error"]), ("own.json", [])])
def test_leading_yaml_needs_4_1(tmp_path, name, expected):
    files = project(f"swift sft {name}", "ms-swift==4.0.4", **{name: f'{{"model": "{LLAMA}"}}'})
    assert reported(tmp_path, files) == expected


@pytest.mark.parametrize(("flags", "expected"), [("", ["TL203 error"]), ("--lora_dtype bfloat16", ["TL203 warning"])])
def test_adapter_dtype(tmp_path, flags, expected):
    pins = "ms-swift==4.6.0 deepspeed==0.19.2 peft==0.18.1"
    assert reported(tmp_path, swift(f"{BF16} --deepspeed zero3 {flags}", pins)) == expected


def test_flags_beat_the_config(tmp_path):
    config = {"ENV": {"NPROC_PER_NODE": 2}, "model": LLAMA, "deepspeed": "zero2", "lora_rank": 4}
    run = only_run(tmp_path, project("swift sft train.yaml --deepspeed zero3_offload", FOUR, config))
    assert (run.sharding.value, run.processes.value, run.model.adapter_rank.value) == ("zero3", 2, 4)
