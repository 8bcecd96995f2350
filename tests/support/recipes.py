"""Small training projects that really train on the CPU stack, with slots for planting a fault.

Each builder gives `{relative path: text}`, as `projects.write` takes it.
"""

import json
import textwrap

PINS = {"torch": "2.13.0", "transformers": "4.57.6", "peft": "0.17.1", "accelerate": "1.10.1", "deepspeed": "0.19.2"}
TORCHRUN = "torchrun --nproc_per_node 2"
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
LORA = 'model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))'
INPUT_GRADS = "model.enable_input_require_grads()"
REENTRANT = """--gradient_checkpointing --gradient_checkpointing_kwargs '{"use_reentrant": true}'"""
NON_REENTRANT = REENTRANT.replace("true", "false")

TRAINER_SCRIPT = """\
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = AutoModelForCausalLM.from_pretrained("base"{load})
{setup}
data = [dict(input_ids=row, labels=row) for row in torch.randint(0, 64, (32, 8))]
trainer = Trainer(model=model, args=args, train_dataset=data{trainer})
trainer.train()
{after}
"""

LOOP_SCRIPT = """\
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.linear = nn.Linear(8, 8)

    def forward(self, x, scale=1.0):
        return x + scale * self.linear(self.norm(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.block = Block()
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        x = self.stem(x)
        x = {block}
        return self.head(x).pow(2).mean()


{before}
model = Net()
{setup}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.0)
{wrap}
for x in torch.randn(3, 2, 8):
{step}
"""
PLAIN_STEP = "loss = model(x)\nloss.backward()\noptimizer.step()\noptimizer.zero_grad()"
ENGINE_STEP = "loss = engine(x)\nengine.backward(loss)\nengine.step()"
PROCESS_GROUP = 'torch.distributed.init_process_group("gloo")'
FSDP_START = f"from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard, wrap\n\n{PROCESS_GROUP}"
FULLY_SHARD = "fully_shard(model.block)\nfully_shard(model)"


def _project(script, command, pins, files):
    pinned = {**PINS, **(pins or {})}
    return {
        "train.py": script,
        "run.sh": f"#!/bin/bash\n{command}\n",
        "requirements.txt": "".join(f"{name}=={version}\n" for name, version in pinned.items() if version),
        **{name: text if isinstance(text, str) else json.dumps(text, indent=2) for name, text in files.items()},
    }


def trainer(*setup, flags="", launcher="python", load="", options="", after="", pins=None, files=None):
    """A tiny Llama under transformers' Trainer. `setup` are lines after the load; a pin of None is left out."""
    script = TRAINER_SCRIPT.format(
        load=load and f", {load}", setup="\n".join(setup), trainer=options and f", {options}", after=after
    )
    common = "--output_dir out --max_steps 3 --learning_rate 0.01 --save_strategy no --report_to none"
    command = f"{launcher} train.py {common} \\\n    --per_device_train_batch_size 2 {flags}".rstrip()
    return _project(script, command, pins, {"base/config.json": LLAMA, **(files or {})})


def zero(*setup, stage=3, flags="", config=None, sharding=None, **slots):
    """`trainer` under DeepSpeed, on two ranks. `config` changes top-level keys, and None removes one."""
    whole = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "fp16": {"enabled": "auto"},
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **(sharding or {})},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": "auto"}},
        **(config or {}),
    }
    files = {"ds.json": {key: value for key, value in whole.items() if value is not None}, **slots.pop("files", {})}
    return trainer(*setup, flags=f"--deepspeed ds.json {flags}", files=files, **{"launcher": TORCHRUN, **slots})


def fsdp(*setup, flags="", config=None, **slots):
    """`trainer` under FSDP1, on two ranks."""
    whole = {
        "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"],
        "sync_module_states": False,
        "use_orig_params": False,
        **(config or {}),
    }
    flags = f'--fsdp "full_shard auto_wrap" --fsdp_config fsdp.json {flags}'
    return trainer(*setup, flags=flags, launcher=TORCHRUN, files={"fsdp.json": whole}, **slots)


def loop(*setup, block="self.block(x)", before="", wrap="", step=PLAIN_STEP, launcher="python", pins=None, files=None):
    """A plain torch model and loop. `block` is how the model calls its middle block."""
    script = LOOP_SCRIPT.format(
        block=block, before=before, setup="\n".join(setup), wrap=wrap, step=textwrap.indent(step, "    ")
    )
    return _project(script, f"{launcher} train.py", pins, files or {})


def ddp(*setup, options="", **slots):
    wrap = f"model = nn.parallel.DistributedDataParallel(model, {options})"
    return loop(*setup, wrap=wrap, **{"before": PROCESS_GROUP, "launcher": TORCHRUN, **slots})


def flattened(*setup, options="", is_late=False, **slots):
    """`loop` under FSDP1, with the middle block as a unit. If it `is_late`, the optimizer is built first."""
    policy = "auto_wrap_policy=wrap.ModuleWrapPolicy({Block})"
    wrap = f'model = FullyShardedDataParallel(model, {policy}, device_id=torch.device("cpu"), {options})'
    slots = {"before": FSDP_START, "launcher": TORCHRUN, **slots}
    return loop(*setup, wrap=wrap, **slots) if is_late else loop(*setup, wrap, **slots)


def sharded(*setup, **slots):
    """`loop` under FSDP2."""
    return loop(*setup, FULLY_SHARD, **{"before": FSDP_START, "launcher": TORCHRUN, **slots})


def ending_in(project, *lines):
    return {**project, "train.py": project["train.py"] + "\n".join([*lines, ""])}


def engine(*setup, config=None, **slots):
    """`loop` under a bare `deepspeed.initialize`."""
    whole = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}, **(config or {})}
    wrap = 'engine, _, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config="ds.json")'
    defaults = {"before": "import deepspeed", "launcher": TORCHRUN, "step": ENGINE_STEP, "wrap": wrap}
    return loop(*setup, files={"ds.json": whole}, **{**defaults, **slots})
