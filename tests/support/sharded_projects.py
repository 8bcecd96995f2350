"""Small healthy projects, one for each way of starting DeepSpeed, which a test breaks in one place."""

import json

import pytest

from support.projects import lint

PINS = {"torch": "2.6.0", "transformers": "4.57.6", "accelerate": "1.10.1", "deepspeed": "0.19.2", "peft": "0.17.1"}
AUTO = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
OFFLOAD = {"stage": 2, "offload_optimizer": {"device": "cpu"}}

TRAINER = """
import torch
import transformers
from peft import LoraConfig, get_peft_model

(args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
model = transformers.LlamaForCausalLM.from_pretrained("org/base"{load})
{before}
trainer = transformers.Trainer(model=model, args=args, train_dataset=torch.load("data.pt"))
trainer.train()
{after}
"""
ENGINE = """
import deepspeed
import torch

model = torch.nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(model=model, config={config}, {initialize})
engine.backward(engine(torch.ones(8)).sum())
engine.step()
{after}
"""
ACCELERATE = """
import torch
import transformers
from accelerate import Accelerator

accelerator = Accelerator()
model = {model}
loader = torch.utils.data.DataLoader(torch.load("data.pt"), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).loss)
        optimizer.step()
        optimizer.zero_grad()
"""
LLAMA = 'transformers.LlamaForCausalLM.from_pretrained("org/base")'
TORCH_ADAM = "optimizer=torch.optim.AdamW(model.parameters())"


def table(cases):
    """Parametrises a test by `{name: (project, expected verdict)}`."""
    return pytest.mark.parametrize(("files", "expected"), cases.values(), ids=cases)


def requirements(pins):
    """A pin is a release, a specifier such as `>=1.0`, or None for a library that is not listed."""
    listed = {name: pin for name, pin in (PINS | (pins or {})).items() if pin is not None}
    return "".join(f"{name}{'==' if pin[0].isdigit() else ''}{pin}\n" for name, pin in listed.items())


def _json(config, base):
    if isinstance(config, str):
        return config
    merged = {**base, "zero_optimization": {"stage": 2}, **(config or {})}
    return json.dumps({key: value for key, value in merged.items() if value is not None}, indent=2)


def zero(**keys):
    return {"zero_optimization": {"stage": 2, **keys}}


def trainer(config=None, flags="", pins=None, load="", before="", after="", launch="torchrun --nproc_per_node 2"):
    """`config` is the JSON's text, or top-level keys to set (None removes one), or False for no DeepSpeed."""
    deepspeed = "" if config is False else "--deepspeed ds.json"
    return {
        "run.sh": f"#!/bin/bash\n{launch} train.py --output_dir out {deepspeed} {flags}\n",
        "train.py": TRAINER.format(load=load and f", {load}", before=before, after=after),
        "requirements.txt": requirements(pins),
        **({} if config is False else {"ds.json": _json(config, AUTO)}),
    }


def engine(config=None, pins=None, initialize=TORCH_ADAM, after="", gpus="--num_gpus 2", inline=None):
    return {
        "run.sh": f"#!/bin/bash\ndeepspeed {gpus} train.py\n",
        "train.py": ENGINE.format(config=inline or '"ds.json"', initialize=initialize, after=after),
        "ds.json": _json(config, {"train_micro_batch_size_per_gpu": 2}),
        "requirements.txt": requirements(pins),
    }


def accelerate_yaml(kind="DEEPSPEED", top="", block="deepspeed_config", **keys):
    entries = "".join(f"  {key}: {value}\n" for key, value in keys.items())
    return f"compute_environment: LOCAL_MACHINE\ndistributed_type: {kind}\nnum_processes: 2\n{top}\n{block}:\n{entries}"


def accelerated(config=None, yaml=None, pins=None, model=LLAMA, flags=""):
    return {
        "run.sh": f"#!/bin/bash\naccelerate launch --config_file accelerate.yaml {flags} train.py\n",
        "accelerate.yaml": yaml or accelerate_yaml(deepspeed_config_file="ds.json"),
        "train.py": ACCELERATE.format(model=model),
        "ds.json": _json(config, AUTO),
        "requirements.txt": requirements(pins),
    }


def only(root, files, code):
    """The rule's one finding."""
    (finding,) = (finding for finding in lint(root, files) if finding.code == code)
    return finding
