"""TL001, TL202, TL203 and TL206: a broken project, its fixed twin, and a near miss for each condition."""

import pytest

from support.projects import case, edited, lint, verdict
from support.proof_table import AUTO_THRESHOLD, BF16_LOAD, DORA, SMALL_LORA, through_accelerate
from support.recipes import LORA, engine, loop, trainer, zero

FP16_LOAD = "dtype=torch.float16"
FLASH = 'attn_implementation="flash_attention_2"'
OLD_DEEPSPEED = {"deepspeed": "0.10.1"}
ON, OFF, AUTO = {"enabled": True}, {"enabled": False}, {"enabled": "auto"}


def adapters(lora=SMALL_LORA, sharding=AUTO_THRESHOLD, **slots):
    return zero(lora, load=BF16_LOAD, flags="--bf16", sharding=sharding, **slots)


def launched_in_bf16(fp16_enabled):
    project = edited(through_accelerate(), "run.sh", "launch", "launch --mixed_precision bf16")
    return edited(project, "ds.json", '"fp16": {\n    "enabled": "auto"', f'"fp16": {{\n    "enabled": {fp16_enabled}')


CASES = {
    "TL001": {
        "script": (loop("if True print(model)"), "error"),
        "imported module": (loop("import helpers", files={"helpers.py": "def broken(:\n"}), "error"),
        "DeepSpeed config": ({**zero(), "ds.json": '{"zero_optimization": {'}, "error"),
        "a file that no run needs": (loop(files={"old.py": "def broken(:\n"}), None),
    },
    "TL202": {
        "fp32 load": (trainer(load=FLASH), "error"),
        "forward pass only": (case("qwen-config-selects-flash-fp32-load"), "error"),
        "TorchScript rotary": (case("glm4-flash-8bit"), "error"),
        "k-bit upcast": (case("qlora-flash-patch-fp32-norms"), "error"),
        "half load": (trainer(load=f"{FLASH}, {BF16_LOAD}"), None),
        "autocast": (trainer(load=FLASH, flags="--bf16"), None),
        "SDPA": (trainer(load='attn_implementation="sdpa"'), None),
    },
    "TL203": {
        "cast": (zero("model.half()", pins=OLD_DEEPSPEED), "error"),
        "cast while loading": (case("qwen-self-cast-bf16-under-fp16-zero3"), "error"),
        "cast, unknown DeepSpeed": (zero("model.half()", pins={"deepspeed": None}), "warning"),
        "cast, fp16 on": (zero("model.half()", flags="--fp16", pins=OLD_DEEPSPEED), None),
        "cast to the shards' dtype": (zero("model.float()", pins=OLD_DEEPSPEED), None),
        "cast, fixed DeepSpeed": (zero("model.half()", pins={"deepspeed": "0.10.2"}), None),
        "cast, stage 2": (zero("model.half()", stage=2, pins=OLD_DEEPSPEED), None),
        "small adapters": (adapters(), "error"),
        "adapters under a fixed threshold": (adapters(LORA, {"stage3_param_persistence_threshold": 1e5}), "error"),
        "only narrow adapters could be small enough": (adapters(LORA), "warning"),
        "large adapters": (adapters(LORA.replace("r=16", "r=256")), None),
        "DoRA's magnitude": (adapters(DORA.replace("r=16", "r=256")), "error"),
        "one process": (adapters(launcher="torchrun --nproc_per_node 1"), None),
        "nothing stays gathered": (adapters(sharding={**AUTO_THRESHOLD, "model_persistence_threshold": 0}), None),
        "threshold 0": (adapters(sharding={}), None),
        "adapters in bf16": (adapters(SMALL_LORA.replace('"]))', '"]), autocast_adapter_dtype=False)')), None),
        "adapters, earlier DeepSpeed": (adapters(pins={"deepspeed": "0.18.9"}), None),
        "adapters, unknown DeepSpeed": (adapters(pins={"deepspeed": None}), None),
    },
    "TL206": {
        "both arguments": (trainer(flags="--fp16 --bf16"), "error"),
        "one argument": (trainer(flags="--fp16 false --bf16"), None),
        "both blocks": (engine(config={"fp16": ON, "bf16": ON}), "error"),
        "old block name": (engine(config={"fp16": ON, "bfloat16": ON}), "error"),
        "one block": (engine(config={"fp16": OFF, "bf16": ON}), None),
        "unfilled auto": (engine(config={"fp16": AUTO, "bf16": AUTO}, pins={"deepspeed": "0.15.4"}), "error"),
        "unfilled auto, newer DeepSpeed": (engine(config={"fp16": AUTO, "bf16": AUTO}), None),
        "auto under Trainer": (zero(flags="--bf16", pins={"deepspeed": "0.15.4"}), None),
        "arguments against config": (zero(flags="--bf16", config={"fp16": ON}), "error"),
        "arguments with config": (zero(flags="--fp16", config={"fp16": ON}), None),
        "launcher against config": (launched_in_bf16("true"), "error"),
        "launcher with config": (launched_in_bf16("false"), None),
    },
}


@pytest.mark.parametrize(("code", "name"), [(code, name) for code in CASES for name in CASES[code]])
def test_verdict(code, name, tmp_path):
    project, expected = CASES[code][name]
    assert verdict(tmp_path, project, code) == expected


@pytest.mark.parametrize(
    ("project", "specific", "general"),
    [
        (case("qlora-flash-patch-fp32-norms"), "TL202", "TL201"),
        (zero(flags="--bf16", config={"fp16": ON, "bf16": OFF}), "TL206", "TL304"),
    ],
    ids=["flash", "precision"],
)
def test_one_fault_is_reported_once(project, specific, general, tmp_path):
    codes = [finding.code for finding in lint(tmp_path, project)]
    assert codes.count(specific) == 1
    assert general not in codes


@pytest.mark.parametrize(
    ("project", "code", "title"),
    [
        (trainer(load=FP16_LOAD, flags="--fp16"), "TL204", "load the model in float32"),
        (trainer(load=BF16_LOAD, flags="--fp16"), "TL205", "train in bf16 instead of fp16"),
        (trainer(load=FLASH), "TL202", "use `sdpa` attention"),
        (zero("model.half()", pins=OLD_DEEPSPEED), "TL203", "turn `fp16` on"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_first_remedy_that_holds(project, code, title, tmp_path):
    (finding,) = [finding for finding in lint(tmp_path, project) if finding.code == code]
    assert finding.remedies[0].title == title
