"""The estimate against torch's own accounting: the same train.py is linted, and run on fake tensors."""

import json
import subprocess
from pathlib import Path

import pytest

from support import cpu_stack
from support.projects import write
from trainlint.engine import Checker
from trainlint.memory import estimate
from trainlint.memory.peak import Weights

pytestmark = pytest.mark.stack

SCRIPT = """
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import {auto}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("model")
model = {auto}.from_pretrained("model", dtype=torch.{dtype}, attn_implementation="{attention}")
model.config.use_cache = False
model.config.pad_token_id = 1
if {checkpointing}:
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=dict(use_reentrant={reentrant}))
if {lora}:
    model.enable_input_require_grads()
    model = get_peft_model(model, LoraConfig(r=16, **{lora}))
model.cuda().train()
optimizer = torch.optim.{optimizer}([p for p in model.parameters() if p.requires_grad], foreach={foreach})
for texts in DataLoader(["text"] * {batch} * 2, batch_size={batch}):
    tokens = tokenizer(texts, max_length={length}, padding="max_length")["input_ids"]
    with torch.autocast("cuda", dtype=torch.bfloat16, enabled={autocast}):
        loss = model(input_ids=tokens, labels={labels}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
USUAL = {
    "auto": "AutoModelForCausalLM", "labels": "tokens", "dtype": "bfloat16", "attention": "sdpa", "autocast": False,
    "checkpointing": False, "reentrant": False, "lora": None, "optimizer": "AdamW", "foreach": True,
    "batch": 4, "length": 2048,
}  # fmt: skip
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "vocab_size": 8000,
}
GROUPED = SIZES | {"num_key_value_heads": 4}
GPT = {"n_embd": 2048, "n_layer": 4, "n_head": 16, "n_positions": 2048, "vocab_size": 8000}
ENCODER = SIZES | {"max_position_embeddings": 2050}
WIDE = {"vocab_size": 150_000}
CLASSIFIES = {"auto": "AutoModelForSequenceClassification", "labels": "tokens[:, 0]"}
MIXED = {"dtype": "float32", "autocast": True}
ALL = {"target_modules": "all-linear"}
SAVES = {"modules_to_save": ["lm_head", "embed_tokens"]}
DISTILLED = {"dim": 768, "hidden_dim": 3072, "n_layers": 6, "n_heads": 12, "vocab_size": 30522}
CASES = {
    "full": ("llama", GROUPED, {}),
    "full, at the optimizer's step": ("llama", GROUPED, {"length": 64}),
    "an optimizer without foreach": ("llama", GROUPED | WIDE, {"length": 64, "foreach": False}),
    "sgd, tied": ("smollm3", GROUPED | WIDE | {"pad_token_id": 1}, {"length": 64, "optimizer": "SGD"}),
    "logits": ("qwen2", GROUPED | WIDE, {"checkpointing": True}),
    "a recomputed layer": ("mistral", GROUPED, {"checkpointing": True, "batch": 32}),
    "a reentrant one": ("granite", GROUPED, {"checkpointing": True, "reentrant": True, "batch": 32}),
    "autocast": ("llama", GROUPED, MIXED),
    "autocast and checkpointing": ("llama", GROUPED, MIXED | {"checkpointing": True, "batch": 16}),
    "eager": ("llama", GROUPED, {"attention": "eager"}),
    "default targets": ("llama", GROUPED, {"lora": {"lora_alpha": 8}}),
    "float32 adapters": ("llama", GROUPED, {"lora": ALL}),
    "adapters and checkpointing": ("llama", GROUPED, {"lora": ALL, "checkpointing": True, "batch": 16}),
    "dropout under autocast": ("llama", GROUPED, {"lora": ALL | {"lora_dropout": 0.1}, "autocast": True}),
    "dora": ("llama", GROUPED, {"lora": {"use_dora": True}}),
    "saved modules": ("llama", GROUPED | WIDE, {"lora": SAVES, "length": 64}),
    "qwen3": ("qwen3", GROUPED, {}),
    "olmo3": ("olmo3", GROUPED, {}),
    "gemma": ("gemma", GROUPED, {}),
    "gemma2": ("gemma2", GROUPED | WIDE, {"attention": "eager", "checkpointing": True}),
    "gemma3": ("gemma3_text", GROUPED, {"lora": ALL}),
    "phi3": ("phi3", GROUPED | {"pad_token_id": 1}, {"lora": ALL}),
    "glm4": ("glm4", GROUPED | {"pad_token_id": 1}, {}),
    "phi": ("phi", SIZES, {}),
    "starcoder2": ("starcoder2", GROUPED, {}),
    "gpt2": ("gpt2", GPT, {"attention": "eager", "dtype": "float32"}),
    "gpt2 under autocast": ("gpt2", GPT, MIXED),
    "gpt_bigcode": ("gpt_bigcode", GPT, {}),
    "gpt_neox": ("gpt_neox", SIZES, {}),
    "opt": ("opt", ENCODER | {"ffn_dim": 7168}, {}),
    "bloom": ("bloom", {"hidden_size": 2048, "n_layer": 4, "n_head": 16, "vocab_size": 8000}, {"attention": "eager"}),
    "bert": ("bert", ENCODER, CLASSIFIES | MIXED | {"attention": "eager"}),
    "roberta": ("roberta", ENCODER, CLASSIFIES | {"dtype": "float32"}),
    "distilbert": ("distilbert", DISTILLED, CLASSIFIES | {"length": 512, "batch": 32}),
}  # fmt: skip


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folders = {}
    for name, (model_type, sizes, settings) in CASES.items():
        files = {
            "train.py": SCRIPT.format(**USUAL | settings),
            "run.sh": "python train.py\n",
            "requirements.txt": "torch==2.13.0\ntransformers==4.57.6\npeft==0.17.1\n",
            "model/config.json": json.dumps({"model_type": model_type, **sizes}),
        }
        folders[name] = str(write(tmp_path_factory.mktemp("project"), files))
    command = [cpu_stack.python(), str(Path(__file__).with_name("oracle.py")), *folders.values()]
    lines = subprocess.run(command, env=cpu_stack.environment(), stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return {name: (folders[name], json.loads(line)) for name, line in zip(CASES, lines, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_the_estimate_is_near_torchs_own_count(measured, name):
    folder, real = measured[name]
    (run,), _ = Checker(shows_memory=True).survey([folder], ())
    found = estimate(run)
    weights = Weights(found.setup)
    assert weights.count + weights.trainable * bool(found.setup.lora) == pytest.approx(real["weights"], rel=0.025)
    assert found.allocated == pytest.approx(real["peak"], rel=0.06)
    assert 0 < found.floor <= real["peak"]
