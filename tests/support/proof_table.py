"""For each error that a CPU can show: a broken project and its fixed twin."""

from dataclasses import dataclass

from support import rank_projects
from support.projects import edited
from support.recipes import (
    FSDP_START,
    FULLY_SHARD,
    INPUT_GRADS,
    LORA,
    NON_REENTRANT,
    PLAIN_STEP,
    PROCESS_GROUP,
    REENTRANT,
    TORCHRUN,
    ddp,
    ending_in,
    engine,
    flattened,
    fsdp,
    loop,
    sharded,
    trainer,
    zero,
)


@dataclass
class Proof:
    code: str
    about: str
    broken: dict
    fixed: dict
    silent: bool = False
    """The broken project runs to its end, and leaves weights untrained."""
    has_fix: bool = False
    """`--fix --unsafe-fixes` must also give a project that trains."""
    raises: str = ""
    """For an exception too common to be a rule's signature."""

    @property
    def name(self):
        return f"{self.code}-{self.about}"


DORA = LORA.replace("r=16", "r=16, use_dora=True")
SMALL_LORA = LORA.replace("r=16", "r=4")
FROZEN_EMBEDDING = "model.model.embed_tokens.requires_grad_(False)"
BF16_LOAD = "dtype=torch.bfloat16"
AUTO_THRESHOLD = {"stage3_param_persistence_threshold": "auto"}
FSDP_CHECKPOINTS = {"activation_checkpointing": True}
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
SCALED_STEP = """\
with torch.autocast("cpu", dtype=torch.float16):
    loss = model(x)
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
optimizer.zero_grad()"""
SCALER = 'scaler = torch.amp.GradScaler("cpu", init_scale=8.0)'
PENALTY_STEP = """\
x.requires_grad_(True)
loss = model(x)
(slope,) = torch.autograd.grad(loss, x, create_graph=True)
(loss + slope.pow(2).sum()).backward()
optimizer.step()
optimizer.zero_grad()"""
HELPERS = {
    "helpers.py": "def scale(rate, steps):\n    return rate / steps\n",
    "lr.yaml": "text: 1e-4\nnumber: 1.0e-4\n",
}
FLAGS = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--rate', {})\nargs = p.parse_args()\n"
SETTINGS = "import yaml\nconfig = yaml.safe_load(open('lr.yaml'))\n"
SLIPS = [
    ("TL501", "os", "{}\nos.getcwd()", "", "import os", ""),
    ("TL502", "arm", "def rate(warm):\n    if warm:\n        lr = 1\n    return lr\nrate({})", False, True, ""),
    ("TL503", "name", "from helpers import {}", "rescale", "scale", "ImportError: cannot import name"),
    ("TL504", "flag", FLAGS.format("default=1") + "args.{}", "lr", "rate", ""),
    ("TL505", "yaml", SETTINGS + "config['{}']", "lr", "number", "KeyError: 'lr'"),
    ("TL506", "missing", "from helpers import scale\nscale({})", "1", "1, 2", "missing 1 required"),
    (
        "TL507",
        "assert",
        FLAGS.format("default={}") + "assert args.rate < 1, 'too fast'",
        2,
        0,
        "AssertionError: too fast",
    ),
    ("TL508", "flag", FLAGS.format("required={}"), True, False, "arguments are required: --rate"),
    (
        "TL509",
        "exponent",
        SETTINGS + "torch.optim.SGD(model.parameters(), lr=config['{}'])",
        "text",
        "number",
        "TypeError: '<' not supported",
    ),
    ("TL509", "frozen", "model.requires_grad_({})", False, True, "does not require grad"),
    ("TL510", "misspelt", "from torch.optim.lr_scheduler import {}", "StepLr", "StepLR", "cannot import name 'StepLr'"),
    ("TL511", "keyword", "torch.nn.Dropout({}=0.1)", "rate", "p", "unexpected keyword argument 'rate'"),
]
PARSER = "import argparse\nimport deepspeed\nparser = argparse.ArgumentParser()\n{}parser.parse_args()"
RELOAD = """\
if args.process_index == 0:
    from transformers import AutoConfig, LlamaForCausalLM
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    LlamaForCausalLM(AutoConfig.from_pretrained("base")).load_state_dict({})"""
OVERRIDE = """\
class Trainer(Trainer):
    def training_step(self, model, inputs{0}):
        return super().training_step(model, inputs{0})"""
ENABLE = "model.gradient_checkpointing_enable({})"
UNSUPPORTED = """\
from transformers import PreTrainedModel


class Outer(PreTrainedModel):
    def __init__(self, inner):
        super().__init__(inner.config)
        self.inner = inner

    def forward(self, input_ids, labels):
        return self.inner(input_ids=input_ids, labels=labels)


model.config._attn_implementation = "eager"
model = Outer(model)"""
WRAPPED = engine(
    "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper",
    "model.block = checkpoint_wrapper(model.block)",
    config={"zero_optimization": {"stage": 3}},
)
TWICE = (
    "(lambda shared: sum(checkpoint(lambda h: self.block(h, shared), x + step, use_reentrant={}) for step in (0, 1)))"
    "(self.stem(x))"
)
ORIGINALS = "use_orig_params=True"
FROZEN_STEM = "model.stem.requires_grad_(False)"
TEACHER = """\
teacher = AutoModelForCausalLM.from_pretrained("base")
{}


class Trainer(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        loss = model(**inputs).loss
        with torch.no_grad():
            weight = teacher(**inputs).loss
        return weight * loss"""
TEACHERS_ENGINE = """\
import deepspeed

deepspeed.initialize(model=teacher, config={"train_batch_size": 2, "zero_optimization": {"stage": 3}})"""
GENERATE = "trainer.model.generate(torch.tensor([[1, 2]]), max_new_tokens=2)"
SUMMONED = f"with trainer.model.summon_full_params(trainer.model, recurse=False):\n    {GENERATE}"
SAVE_AND_LOAD = """\
if torch.distributed.get_rank() == 0:
    torch.save(weights, "final.pt")
    Net().load_state_dict(torch.load("final.pt", weights_only=False))"""
SAVE_AND_COUNT = """\
if torch.distributed.get_rank() == 0:
    torch.save(weights, "final.pt")
    stem = torch.load("final.pt", weights_only=False)["stem.weight"]
    assert (count := getattr(stem, "_local_tensor", stem).numel()) == 64, f"{count} of 64"
"""
FULL_TENSORS = "weights = {name: weight.full_tensor() for name, weight in model.state_dict().items()}"
SAVE_SECOND = """\
import deepspeed
from safetensors.torch import load_file

second = AutoModelForCausalLM.from_pretrained("base")
{}:
    second.save_pretrained(folder := f"second-{{args.process_index}}")
assert load_file(f"{{folder}}/model.safetensors")["lm_head.weight"].numel(), "the saved head is empty"
"""
ACCELERATE_YAML = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  deepspeed_config_file: ds.json
"""


def in_checkpoint(arguments):
    return f"checkpoint(self.block, {arguments})"


def through_accelerate(more_yaml=""):
    files = {"accelerate.yaml": ACCELERATE_YAML + more_yaml}
    project = zero(stage=2, launcher="accelerate launch --config_file accelerate.yaml", files=files)
    return edited(project, "run.sh", "--deepspeed ds.json", "")


PROOFS = [
    Proof("TL001", "syntax", loop("if True print(model)"), loop("print(model)")),
    Proof(
        "TL102",
        "lora",
        zero(INPUT_GRADS, LORA, flags=NON_REENTRANT),
        zero(INPUT_GRADS, LORA, flags=REENTRANT),
        has_fix=True,
    ),
    Proof(
        "TL102",
        "upgrade",
        zero(LORA, flags=NON_REENTRANT),
        zero(LORA, flags=NON_REENTRANT, pins={"deepspeed": "0.19.3"}),
        has_fix=True,
    ),
    Proof(
        "TL104",
        "dora-recompute",
        fsdp(DORA, flags=f"--bf16 {NON_REENTRANT}"),
        fsdp(LORA, flags=f"--bf16 {NON_REENTRANT}"),
        has_fix=True,
    ),
    Proof(
        "TL104",
        "dora-optimizer",
        fsdp(DORA, flags="--bf16 --optim adamw_torch"),
        fsdp(LORA, flags="--bf16 --optim adamw_torch"),
    ),
    Proof(
        "TL105",
        "crash",
        trainer(LORA, flags="--gradient_checkpointing"),
        trainer(INPUT_GRADS, LORA, flags="--gradient_checkpointing"),
        has_fix=True,
    ),
    Proof(
        "TL105",
        "silent",
        trainer(FROZEN_EMBEDDING, flags=REENTRANT),
        trainer(FROZEN_EMBEDDING, flags=NON_REENTRANT),
        silent=True,
        has_fix=True,
    ),
    Proof(
        "TL106",
        "trainer-default",
        trainer(INPUT_GRADS, LORA, flags=REENTRANT, launcher=TORCHRUN),
        trainer(INPUT_GRADS, LORA, flags=f"{REENTRANT} --ddp_find_unused_parameters false", launcher=TORCHRUN),
        has_fix=True,
    ),
    Proof(
        "TL106",
        "static-graph",
        ddp(block=in_checkpoint("x, use_reentrant=True"), options="find_unused_parameters=True"),
        ddp(block=in_checkpoint("x, use_reentrant=True"), options="find_unused_parameters=True, static_graph=True"),
    ),
    Proof(
        "TL107",
        "keyword",
        loop(block=in_checkpoint("x, scale=0.5, use_reentrant=True")),
        loop(block=in_checkpoint("x, 0.5, use_reentrant=True")),
        has_fix=True,
    ),
    Proof(
        "TL107",
        "autograd-grad",
        loop(block=in_checkpoint("x, use_reentrant=True"), step=PENALTY_STEP),
        loop(block=in_checkpoint("x, use_reentrant=False"), step=PENALTY_STEP),
    ),
    Proof(
        "TL108",
        "both",
        fsdp(load="use_cache=False", flags="--gradient_checkpointing", config=FSDP_CHECKPOINTS),
        fsdp(load="use_cache=False", config=FSDP_CHECKPOINTS),
    ),
    Proof("TL109", "fsdp", fsdp(config=FSDP_CHECKPOINTS), fsdp(load="use_cache=False", config=FSDP_CHECKPOINTS)),
    Proof("TL111", "no-dict", trainer(ENABLE.format("True")), trainer(ENABLE.format(""))),
    Proof("TL111", "unsupported", trainer(UNSUPPORTED, flags=REENTRANT), trainer(UNSUPPORTED)),
    Proof("TL112", "closure", loop(block=TWICE.format(True)), loop(block=TWICE.format(False)), has_fix=True),
    Proof(
        "TL203",
        "fp32-adapters",
        zero(SMALL_LORA, load=BF16_LOAD, flags="--bf16", sharding=AUTO_THRESHOLD),
        zero(SMALL_LORA, load=BF16_LOAD, flags="--bf16", sharding=AUTO_THRESHOLD, pins={"deepspeed": "0.19.3"}),
        has_fix=True,
    ),
    Proof("TL204", "half", loop("model.half()", SCALER, step=SCALED_STEP), loop(SCALER, step=SCALED_STEP)),
    Proof("TL206", "arguments", trainer(flags="--fp16 --bf16"), trainer(flags="--bf16")),
    Proof(
        "TL206",
        "config",
        engine(config={"fp16": {"enabled": True}, "bf16": {"enabled": True}}),
        engine(config={"fp16": {"enabled": False}, "bf16": {"enabled": False}}),
    ),
    Proof(
        "TL206",
        "arguments-against-config",
        zero(stage=2, flags="--bf16", config={"fp16": {"enabled": True}, "bf16": {"enabled": False}}),
        zero(stage=2, flags="--bf16"),
        has_fix=True,
    ),
    Proof("TL301", "typo", edited(zero(stage=2), "run.sh", "ds.json", "dz.json"), zero(stage=2)),
    Proof(
        "TL302", "key", zero(stage=2, sharding={"overlap_com": False}), zero(stage=2, sharding={"overlap_comm": False})
    ),
    Proof("TL303", "stage-twice", through_accelerate("  zero_stage: 2\n"), through_accelerate()),
    Proof(
        "TL304",
        "clipping",
        zero(stage=2, config={"gradient_clipping": 0.5}),
        zero(stage=2, config={"gradient_clipping": "auto"}),
    ),
    Proof(
        "TL305",
        "global-batch",
        engine(config={"train_batch_size": 8, "gradient_accumulation_steps": 1}),
        engine(config={"train_batch_size": 4, "gradient_accumulation_steps": 1}),
    ),
    Proof("TL306", "batch", engine(config={"train_micro_batch_size_per_gpu": "auto"}), engine()),
    Proof("TL307", "device-map", zero(load='device_map="auto"'), zero()),
    Proof(
        "TL309",
        "state-dict",
        zero(
            after='torch.save(model.state_dict(), f"{args.process_index}.pt")\n' + RELOAD.format('torch.load("0.pt")')
        ),
        zero(
            sharding={"stage3_gather_16bit_weights_on_model_save": True},
            after='from safetensors.torch import load_file\ntrainer.save_model("out")\n'
            + RELOAD.format('load_file("out/model.safetensors")'),
        ),
    ),
    Proof(
        "TL310", "torch-adam", engine(config=OFFLOAD), engine(config={**OFFLOAD, "zero_force_ds_cpu_optimizer": False})
    ),
    Proof("TL311", "other-model", fsdp(config={"transformer_layer_cls_to_wrap": ["MistralDecoderLayer"]}), fsdp()),
    Proof(
        "TL312",
        "fsdp1-inner-module",
        flattened(options=ORIGINALS, step=PLAIN_STEP.replace("model(x)", "model.module(x)")),
        flattened(options=ORIGINALS),
        raises="RuntimeError",
    ),
    Proof("TL312", "fsdp2-forward", sharded(step=PLAIN_STEP.replace("model(x)", "model.forward(x)")), sharded()),
    Proof("TL312", "teacher", zero(TEACHER.format("")), zero(TEACHER.format(TEACHERS_ENGINE))),
    Proof("TL312", "trainer-generate", fsdp(after=GENERATE), fsdp(after=SUMMONED)),
    Proof("TL313", "fsdp2", sharded("model.head.bfloat16()"), sharded()),
    Proof("TL313", "dtypes", flattened("model.head.bfloat16()", options=ORIGINALS), flattened(options=ORIGINALS)),
    Proof("TL313", "frozen", flattened(FROZEN_STEM), flattened(FROZEN_STEM, options=ORIGINALS), has_fix=True),
    Proof("TL313", "trainer", fsdp(FROZEN_EMBEDDING), fsdp(FROZEN_EMBEDDING, config={"use_orig_params": True})),
    Proof("TL314", "fsdp2", loop(before=FSDP_START, wrap=FULLY_SHARD, launcher=TORCHRUN), sharded(), silent=True),
    Proof("TL314", "fsdp1", flattened(is_late=True), flattened(is_late=True, options=ORIGINALS), silent=True),
    Proof(
        "TL316",
        "fsdp1",
        ending_in(flattened(), "weights = model.module.state_dict()", SAVE_AND_LOAD),
        ending_in(flattened(), "weights = model.state_dict()", SAVE_AND_LOAD),
    ),
    Proof(
        "TL316",
        "fsdp2",
        ending_in(sharded(), "weights = model.state_dict()", SAVE_AND_COUNT),
        ending_in(sharded(), FULL_TENSORS, SAVE_AND_COUNT),
        raises="AssertionError: 32 of 64",
    ),
    Proof(
        "TL316",
        "no-engine",
        zero(after=SAVE_SECOND.format("with torch.no_grad()")),
        zero(after=SAVE_SECOND.format("with deepspeed.zero.GatheredParameters(list(second.parameters()))")),
        raises="AssertionError: the saved head is empty",
    ),
    Proof("TL401", "no-launcher", ddp(before=PROCESS_GROUP, launcher="python"), ddp()),
    Proof(
        "TL402",
        "argparse",
        engine(before=PARSER.format(""), launcher="deepspeed --num_gpus 2"),
        engine(before=PARSER.format('parser.add_argument("--local_rank")\n'), launcher="deepspeed --num_gpus 2"),
    ),
    Proof("TL403", "space", edited(trainer(), "run.sh", "\\\n", "\\ \n"), trainer()),
    Proof("TL404", "renamed", trainer(flags="--evaluation_strategy no"), trainer(flags="--eval_strategy no")),
    Proof("TL405", "checkpoint-wrapper", WRAPPED, edited(WRAPPED, "requirements.txt", "0.19.2", "0.19.3")),
    Proof("TL405", "modules-to-save", zero(LORA.replace("r=16", 'r=16, modules_to_save=["lm_head"]')), zero(LORA)),
    *(
        Proof(
            code,
            about,
            loop(line.format(broken), files=HELPERS),
            loop(line.format(fixed), files=HELPERS),
            raises=raises,
        )
        for code, about, line, broken, fixed, raises in SLIPS
    ),
    Proof(
        "TL512",
        "training-step",
        trainer(OVERRIDE.format("")),
        trainer(OVERRIDE.format(", count")),
        raises="takes 3 positional arguments but 4 were given",
    ),
    *(Proof("TL601", about, *pair, has_fix=about == "all-reduce") for about, pair in rank_projects.SKIPPED.items()),
    Proof("TL602", "sums", *rank_projects.CROSSED, raises="the total is 11.0"),
    Proof("TL605", "spare", *rank_projects.UNUSED),
    Proof("TL405", "empty-group", zero(LORA, stage=2, config={"scheduler": None}), zero(LORA, stage=2)),
]
