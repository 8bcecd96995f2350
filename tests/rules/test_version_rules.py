"""TL207, TL404 and TL405: what the card and the installed releases support."""

import re

import pytest

from support.projects import edited, verdict
from support.sharded_projects import OFFLOAD, accelerate_yaml, accelerated, engine, only, table, trainer, zero
from trainlint.knowledge.bad_versions import bad_sets
from trainlint.model import Truth, Version
from trainlint_rules.launch._triggers import TRIGGERS

AFFINITY = accelerate_yaml(top="enable_cpu_affinity: false", zero_stage=2)
FLASH = "torch_dtype=torch.float16, attn_implementation='flash_attention_2'"
LORA = "model = get_peft_model(model, LoraConfig())"
NO_SYNC = {"transformers": "4.46.1", "accelerate": "1.0.1", "deepspeed": "0.16.1"}
ACCUMULATING = "--gradient_accumulation_steps 4"
PREFETCH = zero(stage=3, stage3_prefetch_bucket_size="auto")
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}


def on(card, flags="", **options):
    files = trainer(False, flags, **options)
    return edited(files, "run.sh", "#!/bin/bash\n", f"#!/bin/bash\n#SBATCH --gres=gpu:2\n#SBATCH --constraint={card}\n")


def sized(files, hidden_size):
    local = edited(files, "train.py", "org/base", "base")
    return local | {"base/config.json": f'{{"model_type": "llama", "hidden_size": {hidden_size}}}'}


def sft(keywords, trl):
    return {
        "train.py": f"from trl import SFTTrainer\nSFTTrainer('org/base', {keywords}).train()\n",
        "requirements.txt": f"trl=={trl}\n",
    }


@table(
    {
        "bf16, old transformers": (on("v100", "--bf16", pins={"transformers": "4.34.1"}), "error"),
        "bf16, old torch": (on("v100", "--bf16", pins={"torch": "2.1.2"}), "error"),
        "bf16, emulated": (on("v100", "--bf16"), "warning"),
        "bf16 on Ampere": (on("a100", "--bf16"), None),
        "fp16": (on("v100", "--fp16"), None),
        "tf32": (on("t4", "--tf32 true"), "error"),
        "tf32 on either card": (on('"t4|a100"', "--tf32 true"), "warning"),
        "tf32, card not known": (on("bigmem", "--tf32 true"), None),
        "flash attention": (on("v100", "--fp16", load=FLASH), "error"),
        "flash attention on AMD": (on("mi250", "--fp16", load=FLASH), None),
    }
)
def test_unsupported_gpu(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL207") == expected


@table(
    {
        "removed": (trainer(False, "--evaluation_strategy no"), "error"),
        "not yet removed": (trainer(False, "--evaluation_strategy no", {"transformers": "4.50.3"}), None),
        "removed within the range": (trainer(False, "--evaluation_strategy no", {"transformers": ">=4.40"}), None),
        "newer than the tables": (trainer(False, "--evaluation_strategy no", {"transformers": "99.0"}), "warning"),
        "misspelt": (trainer(False, "--learning_rte 1e-4"), "error"),
        "abbreviated": (trainer(False, "--learning_r 1e-4"), None),
        "launcher key": (accelerated(yaml=AFFINITY), None),
        "launcher key, too new": (accelerated(yaml=AFFINITY, pins={"accelerate": "0.27.2"}), "error"),
        "launcher key, converted": (accelerated(yaml=accelerate_yaml(top="fp16: false", zero_stage=2)), None),
        "moved keyword": (sft("packing=True", "0.13.0"), "error"),
        "deprecated keyword": (sft("tokenizer=None", "0.15.2"), None),
    }
)
def test_unknown_argument(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL404") == expected


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (trainer(False, "--evaluation_strategy=no"), "write `--eval_strategy`"),
        (trainer(False, "--learning_rte 1e-4"), "write `--learning_rate`"),
        (sft("tokenizer=None", "0.16.0"), "write `processing_class`"),
        (sft("packing=True", "0.13.0"), "pass `packing` to `SFTConfig`"),
    ],
)
def test_the_advice_for_an_unknown_argument(tmp_path, files, advice):
    assert only(tmp_path, files, "TL404").help == advice


@table(
    {
        "no_sync": (trainer(None, ACCUMULATING, NO_SYNC), "error"),
        "no_sync, no accumulation": (trainer(None, "", NO_SYNC), None),
        "no_sync, 4.46.2": (trainer(None, "", NO_SYNC | {"transformers": "4.46.2"}), "error"),
        "no_sync, stage 1": (trainer(zero(stage=1), ACCUMULATING, NO_SYNC), None),
        "no_sync, one process": (trainer(None, ACCUMULATING, NO_SYNC, launch="torchrun --nproc_per_node 1"), None),
        "no_sync, range": (trainer(None, ACCUMULATING, NO_SYNC | {"deepspeed": ">=0.15"}), "warning"),
        "no_sync, no pin": (trainer(None, ACCUMULATING, NO_SYNC | {"deepspeed": None}), None),
        "no_sync, own loop": (accelerated({"gradient_accumulation_steps": 4}, pins=NO_SYNC), "error"),
        "prefetch": (sized(trainer(PREFETCH, pins={"transformers": "4.44.2"}), 4096), "error"),
        "prefetch, whole": (sized(trainer(PREFETCH, pins={"transformers": "4.44.2"}), 5120), None),
        "prefetch, size not known": (trainer(PREFETCH, pins={"transformers": "4.44.2"}), "warning"),
        "dispatch_batches": (trainer(False, pins={"transformers": "4.37.2"}), "error"),
        "dispatch_batches, own loop": (accelerated(pins={"transformers": "4.37.2"}), None),
        "elastic import": (engine(pins={"deepspeed": "0.14.0"}), "error"),
        "elastic import, unused": (trainer(False, pins={"deepspeed": "0.14.0"}), None),
        "empty group": (trainer(pins={"torch": "2.10.0"}, before=LORA), "error"),
        "empty group, full tuning": (trainer(pins={"torch": "2.10.0"}), None),
        "empty group, DeepSpeed's scheduler": (trainer(WARMUP, pins={"torch": "2.10.0"}, before=LORA), None),
        "no warm-up": (trainer(WARMUP, pins={"deepspeed": "0.19.3"}), "error"),
        "warm-up by ratio": (trainer(WARMUP, "--warmup_ratio 0.1", {"deepspeed": "0.19.3"}), None),
        "late accelerator": (
            trainer(pins={"accelerate": "1.6.0"}, before="import accelerate\naccelerate.Accelerator()"),
            "error",
        ),
        "optim_bits": (
            trainer({"zero_optimization": OFFLOAD}, "--optim paged_adamw_8bit", {"accelerate": "1.2.1"}),
            "warning",
        ),
        "optim_bits, torch's optimizer": (trainer({"zero_optimization": OFFLOAD}, "", {"accelerate": "1.2.1"}), None),
        "peft left behind": (trainer(False, pins={"transformers": "5.1.0", "peft": "0.17.1"}), "error"),
        "peft raised too": (trainer(False, pins={"transformers": "5.1.0", "peft": "0.18.0"}), None),
        "peft too new": (trainer(False, pins={"transformers": "4.42.4", "peft": "0.14.0"}), "error"),
        "setfit": (trainer(False, pins={"setfit": "1.0.3"}, before="import setfit"), "warning"),
    }
)
def test_incompatible_versions(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL405") == expected


def test_the_table_and_the_triggers_agree():
    assert {name for bad in bad_sets() for name in bad.triggers} == TRIGGERS.keys()


@pytest.mark.parametrize("bad", bad_sets(), ids=lambda bad: bad.pattern[:30])
def test_a_set_matches_its_symptom_and_each_way_out_leaves_it(bad):
    bounds = {bound.library: bound for bound in bad.bounds}
    assert re.search(bad.pattern, bad.symptom)
    assert {bounds[name].holds(Version.exactly(name, release)) for name, release in bad.ways_out} == {Truth.NO}
