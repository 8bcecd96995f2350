"""TL102 to TL104, with a near miss for each condition, and what the checkpointing rules cite and advise."""

from pathlib import Path

import pytest

from support.projects import case, edited, lint, verdict
from support.proof_table import DORA, FROZEN_EMBEDDING, in_checkpoint
from support.recipes import (
    INPUT_GRADS,
    LORA,
    NON_REENTRANT,
    REENTRANT,
    engine,
    fsdp,
    trainer,
    zero,
)

ENABLE = "model.gradient_checkpointing_enable()"
ENABLE_TRUE = 'model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})'
ENABLE_FALSE = ENABLE_TRUE.replace("True", "False")
FROZEN_MLP = "for layer in model.model.layers:\n    layer.mlp.requires_grad_(False)"
FROZEN_NORM = "model.block.norm.requires_grad_(False)"
FROZEN_LINEAR = "model.block.linear.requires_grad_(False)"
NO_PINS = dict.fromkeys(["torch", "transformers", "peft", "accelerate", "deepspeed"])
V5 = {"transformers": "5.27.1"}
ZERO3 = {"zero_optimization": {"stage": 3}}
FALSE = in_checkpoint("x, use_reentrant=False")
BF16_DORA = f"--bf16 {NON_REENTRANT}"
OLD_PEFT = {"peft": "0.13.2"}


def fsdp2(torch):
    project = case("fsdp2-fp32-output-recompute")
    return edited(project, "requirements.txt", "torch==2.10.0", f"torch=={torch}")


CASES = {
    "TL102": {
        "lora": (zero(LORA, flags=NON_REENTRANT), "error"),
        "default of transformers 5": (zero(LORA, flags="--gradient_checkpointing", pins=V5), "error"),
        "frozen norm in own code": (engine(FROZEN_NORM, block=FALSE, config=ZERO3), "error"),
        "frozen linears under zero.Init": (zero(FROZEN_MLP, flags=NON_REENTRANT), "error"),
        "old torch, nothing frozen": (engine(block=FALSE, config=ZERO3, pins={"torch": "2.0.1"}), "error"),
        "unknown DeepSpeed": (zero(LORA, flags=NON_REENTRANT, pins={"deepspeed": None}), "warning"),
        "may be on, in either mode": (
            zero(LORA, "args.gradient_checkpointing = bool(torch.rand(1) > 0.5)", pins={"transformers": None}),
            None,
        ),
        "on, in either mode": (zero(LORA, flags="--gradient_checkpointing", pins={"transformers": None}), "warning"),
        "reentrant": (zero(INPUT_GRADS, LORA, flags=REENTRANT), None),
        "checkpointing off": (zero(LORA), None),
        "stage 2": (zero(LORA, stage=2, flags=NON_REENTRANT), None),
        "nothing frozen": (zero(flags=NON_REENTRANT), None),
        "frozen outside the blocks": (zero(FROZEN_EMBEDDING, flags=NON_REENTRANT), None),
        "fixed DeepSpeed": (zero(LORA, flags=NON_REENTRANT, pins={"deepspeed": "0.19.3"}), None),
        "frozen linears outside zero.Init": (engine(FROZEN_LINEAR, block=FALSE, config=ZERO3), None),
        "frozen linears, torch's own function": (
            zero(FROZEN_MLP, flags=NON_REENTRANT, sharding={"memory_efficient_linear": False}),
            None,
        ),
        "never trains": (edited(zero(LORA, flags=NON_REENTRANT), "train.py", "trainer.train()", ""), None),
    },
    "TL103": {
        "no pins": (zero(ENABLE, LORA, pins=NO_PINS), "warning"),
        "call on some paths": (zero(f"if torch.rand(1) > 0.5:\n    {ENABLE}", LORA, pins=NO_PINS), "warning"),
        "nothing frozen": (zero(ENABLE_FALSE), "note"),
        "reentrant by the pinned default": (zero(ENABLE, LORA), "note"),
        "reentrant as written": (zero(ENABLE_TRUE, LORA, pins=NO_PINS), None),
        "TL102 applies": (zero(ENABLE_FALSE, LORA), None),
        "stage 2": (zero(ENABLE, LORA, stage=2, pins=NO_PINS), None),
        "fixed DeepSpeed": (zero(ENABLE_FALSE, LORA, pins={"deepspeed": "0.19.3"}), None),
    },
    "TL104": {
        "DoRA, non-reentrant": (fsdp(DORA, flags=BF16_DORA, pins=OLD_PEFT), "error"),
        "DoRA, newer peft, no checkpointing": (fsdp(DORA, flags="--bf16"), "error"),
        "DoRA, unknown peft, no checkpointing": (fsdp(DORA, flags="--bf16", pins={"peft": None}), "warning"),
        "DoRA, reentrant": (fsdp(INPUT_GRADS, DORA, flags=f"--bf16 {REENTRANT}", pins=OLD_PEFT), None),
        "plain LoRA": (fsdp(LORA, flags=BF16_DORA), None),
        "no mixed precision": (fsdp(DORA, flags=NON_REENTRANT), None),
        "no FSDP": (trainer(DORA, flags=BF16_DORA), None),
        "FSDP2 skips the cast": (fsdp2("2.10.0"), "error"),
        "FSDP2 on a release that was not run": (fsdp2("2.11.0"), "warning"),
        "FSDP2 on fixed torch": (fsdp2("2.12.1"), None),
    },
}


@pytest.mark.parametrize(("code", "name"), [(code, name) for code in CASES for name in CASES[code]])
def test_verdict(code, name, tmp_path):
    project, expected = CASES[code][name]
    assert verdict(tmp_path, project, code) == expected


def only(code, root, project):
    (finding,) = [finding for finding in lint(root, project) if finding.code == code]
    return finding


def cited_lines(finding):
    spans = filter(None, [finding.span, *(reason.span for reason in finding.related)])
    return [Path(span.path).read_text().splitlines()[span.line - 1].strip() for span in spans]


def test_an_enable_call_is_cited_with_the_stage(tmp_path):
    lines = cited_lines(only("TL103", tmp_path, zero(ENABLE, LORA, pins=NO_PINS)))
    assert lines[0] == ENABLE
    assert '"stage": 3,' in lines


def test_a_zero3_crash_cites_mode_stage_adapter_and_pin(tmp_path):
    lines = cited_lines(only("TL102", tmp_path, zero(ENABLE_FALSE, LORA)))
    assert lines[0] == ENABLE_FALSE
    assert {'"stage": 3,', LORA, "deepspeed==0.19.2"} <= set(lines)


def test_a_default_mode_is_reported_at_the_switch_and_not_at_the_pin(tmp_path):
    lines = cited_lines(only("TL102", tmp_path, zero(LORA, flags="--gradient_checkpointing", pins=V5)))
    assert lines[0].endswith("--gradient_checkpointing")
    assert "transformers==5.27.1" in lines


def test_the_reentrant_remedy_brings_input_gradients_where_it_needs_them(tmp_path):
    titles = [remedy.title for remedy in only("TL102", tmp_path, zero(LORA, flags=NON_REENTRANT)).remedies]
    assert titles[0] == "set `use_reentrant` to true and call `enable_input_require_grads()`"
    assert "set `use_reentrant` to true" not in titles


@pytest.mark.parametrize(("peft", "offered"), [("0.13.2", True), ("0.17.1", False)])
def test_reentrant_is_offered_for_dora_only_where_it_trains(peft, offered, tmp_path):
    finding = only("TL104", tmp_path, fsdp(INPUT_GRADS, DORA, flags=BF16_DORA, pins={"peft": peft}))
    assert ("set `use_reentrant` to true" in [remedy.title for remedy in finding.remedies]) == offered


@pytest.mark.parametrize(
    ("setup", "symptom"), [(LORA, "RuntimeError: element 0"), (FROZEN_EMBEDDING, "UserWarning: None of the inputs")]
)
def test_starved_blocks_crash_or_fail_silently(setup, symptom, tmp_path):
    assert only("TL105", tmp_path, trainer(setup, flags=REENTRANT)).symptom.startswith(symptom)
