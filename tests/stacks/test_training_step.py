"""Ordinary ways of writing each checkpointing and precision fault, and their healthy look-alikes."""

import textwrap

import pytest

from support.projects import lint

OLD = "torch==2.5.1\ntransformers==4.46.1\npeft==0.12.0\naccelerate==1.0.1\ndeepspeed==0.15.4\nflash-attn==2.6.3\n"
IMPORTS = """
import functools, deepspeed, torch, torch.nn as nn, torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig
from transformers import AutoModel, Trainer, TrainingArguments
from flash_attn import flash_attn_func
"""
ZERO3 = '{"train_micro_batch_size_per_gpu": 8, "bf16": {"enabled": true}, "zero_optimization": {"stage": 3}}'
LLAMA = 'model = AutoModelForCausalLM.from_pretrained("meta-llama/Llama-2-7b-hf"{})\n'
PLAIN, HALF, BF16 = (LLAMA.format(f", torch_dtype=torch.{d}" if d else "") for d in ("", "float16", "bfloat16"))
UNNAMED = 'model = AutoModelForCausalLM.from_pretrained("/models/base")\n'
FOUR_BIT = LLAMA.format(", quantization_config=BitsAndBytesConfig(load_in_4bit=True)")
LORA = "model = get_peft_model(model, LoraConfig(r=16))\n"
TRAIN = "Trainer(model=model, args=args).train()\n"
CHECKPOINTED = 'args = TrainingArguments("out", gradient_checkpointing=True)\n'
FP16 = 'args = TrainingArguments("out", fp16=True)\n'
SHARDED = """args = TrainingArguments("out", deepspeed="zero3.json", bf16=True, gradient_checkpointing=True,
    gradient_checkpointing_kwargs={"use_reentrant": False})\n"""


def net(forward, loop="model(batch).sum().backward()", setup="", init=""):
    """A small model of the project's own, and a loop that trains it."""
    return f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.blocks = nn.ModuleList([nn.Linear(8, 8) for _ in range(12)])
        self.head = nn.Linear(8, 1)
{textwrap.indent(init, " " * 8)}
    def forward(self, x):
{textwrap.indent(forward, " " * 8)}
model = Net().cuda()
{setup}
for step, batch in enumerate(torch.load("data.pt")):
{textwrap.indent(loop, " " * 4)}
"""


def blocks(call, start="h = self.embed(x)"):
    return f"{start}\nfor block in self.blocks:\n    h = {call}\nreturn self.head(h)"


REENTRANT = blocks("checkpoint(block, h, use_reentrant=True)")
NON_REENTRANT = blocks("checkpoint(block, h, use_reentrant=False)")
ATTEND = "q = self.blocks[0](self.embed(x))\n{}\nreturn flash_attn_func(q, q, q)"
SCALED = (
    "with torch.cuda.amp.autocast():\n    loss = model(batch).sum()\n"
    "scaler.scale(loss).backward()\nscaler.step(opt)\nscaler.update()\nopt.zero_grad()"
)
SCALER = "scaler = torch.cuda.amp.GradScaler()\n"
WRAPPER = "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing\n"
LOOP = "model.train()\nfor batch in loader:\n    model(**batch).loss.backward()\n"

FAULTS = {
    "lora on an unnamed model": ("TL102", SHARDED + UNNAMED + LORA + TRAIN),
    "saved adapter": (
        "TL102",
        SHARDED + BF16 + 'model = PeftModel.from_pretrained(model, "a", is_trainable=True)\n' + TRAIN,
    ),
    "norms frozen by name": (
        "TL102",
        SHARDED + BF16 + 'for n, p in model.named_parameters():\n    p.requires_grad = "norm" not in n\n' + TRAIN,
    ),
    "only the mlp trains": (
        "TL102",
        SHARDED + BF16 + 'for n, p in model.named_parameters():\n    p.requires_grad_(".mlp." in n)\n' + TRAIN,
    ),
    "own blocks under the engine": (
        "TL102",
        net(
            NON_REENTRANT,
            "engine.backward(engine(batch).sum())",
            'model.blocks.requires_grad_(False)\nengine, *_ = deepspeed.initialize(model=model, config="zero3.json")',
            "self.blocks = nn.ModuleList([nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(12)])",
        ),
    ),
    "lora then trainer, unnamed model": ("TL105", UNNAMED + LORA + CHECKPOINTED + TRAIN),
    "quantized without preparation": (
        "TL105",
        FOUR_BIT + "model.gradient_checkpointing_enable()\n" + LORA + FP16 + TRAIN,
    ),
    "frozen embedding in a loop": ("TL105", net(REENTRANT, setup="model.embed.weight.requires_grad = False")),
    "first block takes the raw batch": (
        "TL105",
        net(blocks("checkpoint(block, h)", "h = x"), "model(torch.randn(4, 8)).sum().backward()"),
    ),
    "first block takes a loader's batch": (
        "TL105",
        net(
            blocks("checkpoint(block, h)", "h = x"),
            "for x, y in torch.utils.data.DataLoader(data):\n    model(x.cuda()).sum().backward()",
        ),
    ),
    "detached input": ("TL105", net(blocks("checkpoint(block, h)", "h = self.embed(x).detach()"))),
    "features from a frozen encoder": (
        "TL105",
        net(blocks("checkpoint(block, h)", "with torch.no_grad():\n    h = self.embed(x)")),
    ),
    "top layers of bert": (
        "TL105",
        'model = AutoModelForSequenceClassification.from_pretrained("bert-base-uncased")\n'
        "for p in model.bert.embeddings.parameters():\n    p.requires_grad = False\n" + CHECKPOINTED + TRAIN,
    ),
    "gpt2 with a frozen embedding": (
        "TL105",
        'model = AutoModelForCausalLM.from_pretrained("gpt2")\nmodel.transformer.wte.requires_grad_(False)\n'
        "model.transformer.wpe.requires_grad_(False)\n" + CHECKPOINTED + TRAIN,
    ),
    "two passes": ("TL106", net(REENTRANT, "(model(batch) - model(batch)).sum().backward()", "model = DDP(model)")),
    "shared block": (
        "TL106",
        net(
            "h = self.embed(x)\nfor _ in range(2):\n    h = checkpoint(self.head, h)\nreturn h",
            setup="model = DDP(model)",
        ),
    ),
    "closure": (
        "TL106",
        net(
            "def wrap(m):\n    return lambda *a: m(*a)\n" + blocks("checkpoint(wrap(block), h)"),
            setup="model = DDP(model, find_unused_parameters=True)",
        ),
    ),
    "siamese encoder": (
        "TL106",
        'model = AutoModel.from_pretrained("bert-base-uncased")\nmodel.gradient_checkpointing_enable()\n'
        "model = DDP(model.train())\nfor a, b in loader:\n"
        "    one, two = model(**a).last_hidden_state[:, 0], model(**b).pooler_output\n"
        "    F.cross_entropy(one @ two.T, labels).backward()\n",
    ),
    "own compute_loss": (
        "TL106",
        "class Pairwise(Trainer):\n    def compute_loss(self, model, inputs, return_outputs=False):\n"
        '        good, bad = model(input_ids=inputs["a"])[0], model(input_ids=inputs["b"])[0]\n'
        "        loss = -nn.functional.logsigmoid(good - bad).mean()\n"
        "        return (loss, good) if return_outputs else loss\n"
        + PLAIN
        + CHECKPOINTED
        + "Pairwise(model=model, args=args).train()",
    ),
    "qlora on two cards": (
        "TL106",
        FOUR_BIT + "model = prepare_model_for_kbit_training(model)\n" + LORA + FP16 + TRAIN,
    ),
    "keyword": ("TL107", net(blocks("checkpoint(block, h, mask=None, use_reentrant=True)"))),
    "dict output": ("TL107", net('out = checkpoint(lambda h: {"h": self.head(h)}, self.embed(x))\nreturn out["h"]')),
    "list input": ("TL107", net("return checkpoint(lambda hs: self.head(hs[0]), [self.embed(x)])")),
    "gradient of the parameters": (
        "TL107",
        net(REENTRANT, "torch.autograd.grad(model(batch).sum(), model.parameters())"),
    ),
    "gradient of a loaded input": (
        "TL107",
        net(
            blocks("checkpoint(block, h)", "h = x"),
            "batch.requires_grad_(True)\nout = model(batch)\n"
            "torch.autograd.grad(out.sum(), batch)\nout.sum().backward()",
        ),
    ),
    "wrapper over a cache": (
        "TL109",
        WRAPPER + LLAMA.format(", use_cache=True") + "apply_activation_checkpointing(model)\n" + LOOP,
    ),
    "fp32 model": ("TL202", net(ATTEND.format(""))),
    "upcast under autocast": (
        "TL202",
        net(ATTEND.format("q = q.float()"), 'with torch.autocast("cuda"):\n    model(batch).sum().backward()'),
    ),
    "layer norm under autocast": (
        "TL202",
        net(ATTEND.format("q = self.norm(q)"), SCALED, SCALER, "self.norm = nn.LayerNorm(8)"),
    ),
    "fp32 rotary table": (
        "TL202",
        net(ATTEND.format("q = q * torch.arange(8).float().cos()"), setup="model.bfloat16()"),
    ),
    "stock flash in fp32": (
        "TL202",
        LLAMA.format(', attn_implementation="flash_attention_2"') + 'args = TrainingArguments("out")\n' + TRAIN,
    ),
    "half model under a scaler": ("TL204", net(NON_REENTRANT, SCALED, "model.half()\n" + SCALER)),
    "half after lora": ("TL204", PLAIN + LORA + "model.half()\n" + FP16 + TRAIN),
    "half classifier head": (
        "TL204",
        'model = AutoModelForSequenceClassification.from_pretrained("/m", torch_dtype=torch.float16)\n'
        'model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS"))\n' + FP16 + TRAIN,
    ),
    "accelerator over half weights": (
        "TL204",
        HALF + 'acc = Accelerator(mixed_precision="fp16")\nopt = torch.optim.AdamW(model.parameters())\n'
        "model, opt = acc.prepare(model, opt)\nfor batch in loader:\n    acc.backward(model(**batch).loss)\n",
    ),
    "half model from another library": (
        "TL204",
        'import timm\nmodel = timm.create_model("vit").half().cuda()\nopt = torch.optim.SGD(model.parameters())\n'
        + SCALER
        + "for x in loader:\n    scaler.scale(model(x).sum()).backward()\n    scaler.step(opt)\n",
    ),
    "bf16 model with fp16": ("TL205", BF16 + FP16 + TRAIN),
}

HEALTHY = {
    "full fine-tune": SHARDED + BF16 + TRAIN,
    "only the head frozen": SHARDED + BF16 + "model.lm_head.requires_grad_(False)\n" + TRAIN,
    "own hook": PLAIN
    + "model.get_input_embeddings().register_forward_hook(lambda m, i, o: o.requires_grad_(True))\n"
    + LORA
    + 'args = TrainingArguments("o", gradient_checkpointing=True, ddp_find_unused_parameters=False)\n'
    + TRAIN,
    "embedding saved whole": UNNAMED + 'model = get_peft_model(model, LoraConfig(modules_to_save=["wte"]))\n'
    'args = TrainingArguments("o", gradient_checkpointing=True, ddp_find_unused_parameters=False)\n' + TRAIN,
    "embedding unfrozen by name": UNNAMED
    + LORA
    + 'for n, p in model.named_parameters():\n    if "embed" in n:\n        p.requires_grad = True\n'
    'args = TrainingArguments("o", gradient_checkpointing=True, ddp_find_unused_parameters=False)\n' + TRAIN,
    "gpt2 keeps its positions": 'model = AutoModelForCausalLM.from_pretrained("gpt2")\n'
    "model.transformer.wte.requires_grad_(False)\n" + CHECKPOINTED + TRAIN,
    "input marked": net(
        blocks("checkpoint(block, h)", "h = x"),
        "for x in torch.utils.data.DataLoader(data):\n    x.requires_grad = True\n    model(x).sum().backward()",
    ),
    "dummy input": net(
        blocks("checkpoint(lambda h, _: block(h), h, self.dummy)", "h = x.detach()"),
        init="self.dummy = torch.ones(1, requires_grad=True)",
    ),
    "static graph": net(
        REENTRANT, "(model(batch) - model(batch)).sum().backward()", "model = DDP(model, static_graph=True)"
    ),
    "teacher pass": net(
        REENTRANT,
        "with torch.no_grad():\n    t = model(batch)\n(model(batch) - t).sum().backward()",
        "model = DDP(model)",
    ),
    "two steps": net(REENTRANT, "model(batch).sum().backward()\nmodel(batch).sum().backward()", "model = DDP(model)"),
    "layers by index": net(
        "h = self.embed(x)\nfor i in range(0, 12, 2):\n    h = checkpoint(self.blocks[i], h)\n"
        "    h = checkpoint(self.blocks[i + 1], h)\nreturn self.head(h)",
        setup="model = DDP(model)",
    ),
    "gradient of the head alone": net(
        REENTRANT, "out = model(batch).sum()\ntorch.autograd.grad(out, model.head.weight)\nout.backward()"
    ),
    "cache off": WRAPPER + LLAMA.format(", use_cache=False") + "apply_activation_checkpointing(model)\n" + LOOP,
    "projection under autocast": net(ATTEND.format(""), SCALED, SCALER),
    "cast back": net(ATTEND.format("q = (q.float() * 2).type_as(q)"), setup="model.to(torch.bfloat16)"),
    "model moved with its dtype": net(ATTEND.format(""), setup='model.to("cuda", dtype=getattr(torch, config.dtype))'),
    "fp32 adapters on a half base": HALF + LORA + FP16 + TRAIN,
    "trainable weights upcast": HALF
    + "for p in model.parameters():\n    if p.requires_grad:\n        p.data = p.data.float()\n"
    + FP16
    + TRAIN,
    "scaler off": net(NON_REENTRANT, SCALED, "model.bfloat16()\nscaler = torch.cuda.amp.GradScaler(enabled=False)"),
    "frozen half teacher": net(
        NON_REENTRANT, "teacher(batch)\n" + SCALED, SCALER + "teacher = Net().half().requires_grad_(False)"
    ),
}


def errors(tmp_path, script):
    files = {
        "train.py": IMPORTS + script,
        "run.sh": "torchrun --nproc_per_node 2 train.py\n",
        "zero3.json": ZERO3,
        "requirements.txt": OLD,
    }
    return {finding.code for finding in lint(tmp_path, files) if finding.severity == "error"}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_an_error(tmp_path, name):
    code, script = FAULTS[name]
    assert code in errors(tmp_path, script)


@pytest.mark.parametrize("name", HEALTHY)
def test_look_alike_is_no_error(tmp_path, name):
    assert errors(tmp_path, HEALTHY[name]) == set()
