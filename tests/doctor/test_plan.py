"""Which probes a run gets. Nothing here needs torch."""

import ast
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from trainlint.model import (
    Cast,
    Checkpointing,
    CheckpointUse,
    DeepSpeed,
    Fact,
    FlashUse,
    Fsdp,
    Model,
    Run,
    Span,
)
from trainlint.registry import load_rules
from trainlint.runtime.doctor import probes
from trainlint.runtime.doctor.hazards import HAZARDS
from trainlint.runtime.doctor.plan import plan_probes
from trainlint.runtime.doctor.stack import Card, Stack

of = Fact.of
CPU = Stack("python", "host", "3.11.0", device="cpu")
V100 = replace(CPU, device="cuda:0", gpus=[Card("Tesla V100", [7, 0], 2**34, False)])
ENTRY = Span("/job/train.sh", 2)
TL102 = "zero3-non-reentrant-checkpoint"


def run(sharding="zero3", reentrant=False, frozen="other", adapter="lora", active=None, **facts):
    use = CheckpointUse("model", None, active or of(True), of(reentrant), of(frozen), starved=of(False))
    settings = {
        "entry": ENTRY,
        "sharding": of(sharding) if isinstance(sharding, str) else sharding,
        "precision": of("bf16"),
        "grad_scaler": of(False),
        "model": Model(dtype=of("bf16"), adapter=of(adapter), adapter_dtype=of("bf16"), head_size=of(80)),
        "checkpointing": Checkpointing(of(True), of(reentrant), (use,)),
        "deepspeed": DeepSpeed(zero_init=of(True)),
    }
    return Run(**{**settings, **facts})


def scaled(**facts):
    model = Model(dtype=of("bf16"), adapter=of("none"), **facts)
    return run("none", frozen="none", precision=of("fp16"), grad_scaler=of(True), model=model)


def steps(*runs, stack=CPU):
    return [probe for probe in plan_probes(runs, stack) if probe.function == "training.train"]


RUNS = {
    "LoRA under ZeRO-3": (run(), TL102, "error"),
    "its reentrant twin": (run(reentrant=True), "training-step", "error"),
    "a full fine-tune": (run(frozen="none", adapter="none"), "training-step", "error"),
    "adapters outside the blocks": (run(frozen="none"), "training-step", "error"),
    "stage 2": (run("zero2"), "training-step", "error"),
    "an unknown precision, which plays no part": (run(precision=Fact()), TL102, "error"),
    "perhaps stage 3": (run(Fact.maybe("zero3", "a flag decides")), TL102, "warning"),
    "perhaps checkpointing": (run(active=Fact.maybe(True, "a flag decides")), TL102, "warning"),
    "linear layers frozen, under a config that is not known": (run(frozen="linear", adapter="none"), TL102, "warning"),
    "DoRA under FSDP": (
        run("fsdp1", adapter="dora", fsdp=Fsdp(of("bf16"), of(True))),
        "fsdp-recompute-mismatch",
        "error",
    ),
    "a scaler over bf16 weights": (scaled(trainable_bf16=of(True)), "grad-scaler-bf16-params", "error"),
    "a scaler over fp16 weights, which is TL204's alone": (scaled(trainable_fp16=of(True)), "training-step", "error"),
    "nothing known": (Run(), "training-step", "warning"),
}


@pytest.mark.parametrize(("given", "name", "severity"), RUNS.values(), ids=RUNS)
def test_a_failure_counts_only_where_the_run_is_known_to_have_the_setting(given, name, severity):
    (probe,) = steps(given)
    assert (probe.name, probe.severity, bool(probe.unknowns)) == (name, severity, severity == "warning")


def test_the_probe_takes_the_runs_settings():
    (probe,) = steps(run(precision=of("fp16")))
    assert probe.setting == "ZeRO-3, fp16, LoRA in bf16, non-reentrant checkpointing"
    assert (probe.libraries, probe.runs) == (("deepspeed", "peft"), (ENTRY,))
    assert probe.remedies[0].arguments == {**probe.arguments, "checkpoint": "reentrant"}


def test_two_hazards_are_probed_apart():
    casts = (Cast(ENTRY, of("fp16"), of(True)),)
    found = steps(run(precision=of("fp32"), deepspeed=DeepSpeed(zero_init=of(True), casts=casts)))
    assert [(probe.name, probe.arguments["checkpoint"], probe.arguments["cast"]) for probe in found] == [
        (TL102, "non-reentrant", ""),
        ("zero3-dtype-mismatch", "reentrant", "fp16"),
    ]


def test_runs_with_equal_settings_share_a_probe():
    other = Span("/job/other.sh", 5)
    assert [probe.runs for probe in steps(run(), run(entry=other))] == [(ENTRY, other)]


@pytest.mark.parametrize(("fp32", "dtype", "remedies"), [(False, "bf16", []), (True, "fp32", ["bf16"])])
def test_flash_attention_gets_the_runs_dtype_and_head_size(fp32, dtype, remedies):
    given = run(flash_calls=(FlashUse(None, of(True), of(fp32)),), flash_fp32=of(fp32))
    (probe,) = [probe for probe in plan_probes([given], CPU) if probe.name == "flash-attn"]
    assert (probe.arguments, probe.severity) == ({"library": "flash-attn", "dtype": dtype, "head_size": 80}, "error")
    assert [remedy.arguments["dtype"] for remedy in probe.remedies] == remedies


@pytest.mark.parametrize(("stack", "half"), [(CPU, "bf16"), (V100, "fp16")])
def test_with_no_run_hazards_are_notes_in_a_precision_that_the_card_has(stack, half):
    assert [(probe.name, probe.severity, probe.arguments["precision"]) for probe in steps(stack=stack)] == [
        ("fsdp-recompute-mismatch", "note", half),
        (TL102, "note", half),
        ("zero3-dtype-mismatch", "note", "fp32"),
    ]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Model(attention=of("flash_attention_3")), "flash-attn-3"),
        (Model(attention=of("flash_attention_4")), "flash-attn-4"),
        (Model(attention=of("sdpa")), "sdpa"),
        (Model(quantization=of("4bit")), "bitsandbytes"),
    ],
)
def test_the_kernels_that_a_run_uses_are_tried(model, name):
    found = {probe.name for probe in plan_probes([run(model=model)], CPU) if probe.severity == "error" and probe.runs}
    assert found - {"bf16-matmul", TL102} == {name}


def test_hazards_are_named_after_rules():
    assert {hazard.rule for hazard in HAZARDS} <= {rule.name for rule in load_rules()}


@pytest.mark.parametrize("path", sorted(Path(probes.__file__).parent.glob("*.py")), ids=lambda path: path.name)
def test_probes_need_only_python_3_9_and_the_training_libraries(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    allowed = {*sys.stdlib_module_names, "torch", "deepspeed", "peft", "bitsandbytes", "triton"}
    assert {module.partition(".")[0] for module in modules} <= allowed
