"""A full fine-tune of a 7B model on four 40 GB cards, and edits of it."""

import json

from support.projects import edited

LLAMA = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "vocab_size": 32000, "torch_dtype": "bfloat16",
}  # fmt: skip
WEIGHTS = 6.738e9
PROJECT = {
    "model/config.json": json.dumps(LLAMA),
    "trainlint.toml": 'gpu = "a100-40gb"\n',
    "requirements.txt": "torch==2.6.0\ntransformers==4.51.3\npeft==0.15.2\naccelerate==1.6.0\ndeepspeed==0.16.7\n",
    "run.sh": "torchrun --nproc_per_node 4 train.py --output_dir out --bf16 --per_device_train_batch_size 2\n",
    "train.py": """\
import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained("model")
data = load_dataset("text").map(lambda rows: tokenizer(rows["text"], max_length=512, padding="max_length"))
model = AutoModelForCausalLM.from_pretrained("model", torch_dtype=torch.bfloat16)
# more
Trainer(model=model, args=args, train_dataset=data["train"]).train()
""",
}
ZERO = {"bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}


def script(old, new, files=PROJECT):
    return edited(files, "train.py", old, new)


def flags(more, files=PROJECT):
    return edited(files, "run.sh", "--bf16", f"--bf16 {more}")


def zero(stage, files=PROJECT, **options):
    config = ZERO | {
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, **options}
    }
    return flags("--deepspeed ds.json", files) | {"ds.json": json.dumps(config)}


def job(options, files):
    return files | {"run.sh": f"#!/bin/bash\n#SBATCH --nodes=1 --gres=gpu:4 {options}\n{files['run.sh']}"}


OFFLOADS = zero(2, offload_optimizer={"device": "cpu"})
LORA = script("# more", "model = get_peft_model(model, LoraConfig(r=8))")
