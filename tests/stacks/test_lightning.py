"""Lightning's strategies and precision."""

import json

import pytest

from support.framework_runs import BROKEN_ZERO3, LLAMA, only_run, project, reported
from support.projects import edited

PINS = f"lightning==2.4.0 transformers==4.46.3 peft==0.13.2 {BROKEN_ZERO3}"
LORA = "self.net = get_peft_model(self.net, LoraConfig())"
CHECKPOINTS = "self.net.gradient_checkpointing_enable({'use_reentrant': False}); " + LORA
ZERO3 = "strategy='deepspeed_stage_3', precision='bf16-mixed'"


def lightning(trainer, load="", setup="", pins=PINS, start="python go.py", **files):
    code = f"""import lightning as L, torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
class Tuner(L.LightningModule):
    def configure_model(self):
        self.net = AutoModelForCausalLM.from_pretrained("{LLAMA}", {load})
        {setup}
    def training_step(self, batch, index):
        return self.net(input_ids=batch["ids"], labels=batch["ids"]).loss
    def configure_optimizers(self):
        return [torch.optim.AdamW(self.parameters())], []
L.Trainer({trainer}).fit(Tuner())"""
    return project(start, pins, **{"go.py": code}, **files)


@pytest.mark.parametrize(
    ("trainer", "sharding", "precision"),
    [
        ("devices=1", "none", "fp32"),
        ("devices=[0, 1], precision=16", "ddp", "fp16"),
        ("devices='0,1', precision='16-mixed', accelerator='cpu'", "ddp", "bf16"),
        ("strategy=DDPStrategy(), precision='bf16-true'", "ddp", "bf16"),
        ("strategy='fsdp_cpu_offload', precision='bf16'", "fsdp1", "bf16"),
        ("strategy='deepspeed', precision='16-mixed'", "zero2", "fp16"),
        ("strategy=DeepSpeedStrategy(stage=3)", "zero3", "fp32"),
        ("precision='transformer-engine'", None, None),
    ],
)
def test_facts(tmp_path, trainer, sharding, precision):
    run = only_run(tmp_path, lightning(trainer))
    assert (run.sharding.value, run.precision.value) == (sharding, precision)


@pytest.mark.parametrize(
    ("trainer", "load", "setup", "expected"),
    [
        ("devices=1, precision='16-mixed'", "torch_dtype=torch.float16", "", ["TL204 error"]),
        ("devices=1, precision='16-true'", "torch_dtype=torch.float16", "", []),
        ("devices=1", "attn_implementation='flash_attention_2'", "", ["TL202 error"]),
        ("devices=1, precision='bf16-true'", "attn_implementation='flash_attention_2'", "", []),
        ("devices=1, precision='bf16-mixed'", "attn_implementation='flash_attention_2'", "", []),
        (ZERO3, "", f"{CHECKPOINTS}; self.net.train()", ["TL102 error"]),
        ("strategy='deepspeed_stage_2_offload'", "", "", ["TL310 error"]),
    ],
)
def test_findings(tmp_path, trainer, load, setup, expected):
    assert reported(tmp_path, lightning(trainer, load, setup)) == expected


def test_strategy_config_can_be_edited(tmp_path):
    cure = "trainer.strategy.config['zero_force_ds_cpu_optimizer'] = False"
    files = edited(lightning("strategy='deepspeed_stage_2_offload'"), "go.py", "L.Trainer", "trainer = L.Trainer")
    assert reported(tmp_path, edited(files, "go.py", ".fit(", f"\n{cure}\ntrainer.fit(")) == []


def test_trainer_from_flags(tmp_path):
    start = "python go.py --strategy deepspeed_stage_2 --precision bf16 --gpus 2 --max_epochs 1"
    built = "from argparse import ArgumentParser\nparser = L.Trainer.add_argparse_args(ArgumentParser())\n"
    built += "L.Trainer.from_argparse_args(parser.parse_args())"
    run = only_run(tmp_path, edited(lightning("", pins="lightning==1.9.5", start=start), "go.py", "L.Trainer()", built))
    assert (run.sharding.value, run.precision.value, run.processes.value, run.rejected) == ("zero2", "bf16", 2, ())


@pytest.mark.parametrize(
    ("arguments", "load", "expected"),
    [
        ("devices=1", "attn_implementation='flash_attention_2'", ["TL202 error"]),
        ("devices=1, precision='bf16-mixed'", "attn_implementation='flash_attention_2'", []),
        ("devices=1, precision='bf16-true'", "attn_implementation='flash_attention_2'", []),
        ("devices=1, precision='16-mixed'", "torch_dtype=torch.float16", ["TL204 error"]),
        ("strategy='deepspeed_stage_2_offload'", "", ["TL310 error"]),
    ],
)
@pytest.mark.parametrize(
    "setup",
    ["net, adam = fabric.setup(net, adam)", "net, adam = fabric.setup_module(net), fabric.setup_optimizers(adam)"],
)
def test_fabric(tmp_path, setup, arguments, load, expected):
    code = f"""import lightning as L, torch
from transformers import AutoModelForCausalLM
def main(fabric, tokens):
    with fabric.init_module():
        net = AutoModelForCausalLM.from_pretrained("{LLAMA}", {load})
    adam = torch.optim.AdamW(net.parameters())
    {setup}
    fabric.backward(net(input_ids=tokens, labels=tokens).loss)
L.Fabric({arguments}).launch(main, torch.load("tokens.pt"))"""
    assert reported(tmp_path, project("python go.py", PINS, **{"go.py": code})) == expected


@pytest.mark.parametrize(("release", "fails"), [("2.1.4", True), ("2.4.0", False)])
def test_only_early_releases_switch_to_training_mode(tmp_path, release, fails):
    files = lightning(ZERO3, setup=CHECKPOINTS, pins=PINS.replace("2.4.0", release))
    assert ("TL102 error" in reported(tmp_path, files)) is fails


@pytest.mark.parametrize(("more", "expected"), [({}, []), ({"gradient_accumulation_steps": 2}, ["TL303 error"])])
@pytest.mark.parametrize(
    ("strategy", "start"),
    [
        ("DeepSpeedStrategy(config='own.json')", "python go.py"),
        ("'deepspeed'", "PL_DEEPSPEED_CONFIG_PATH=own.json python go.py"),
    ],
)
def test_own_deepspeed_config(tmp_path, strategy, start, more, expected):
    config = json.dumps({"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}, **more})
    files = lightning(
        f"strategy={strategy}", "attn_implementation='flash_attention_2'", start=start, **{"own.json": config}
    )
    assert reported(tmp_path, files) == expected
