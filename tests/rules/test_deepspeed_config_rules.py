"""TL301 to TL306: what a DeepSpeed config says, for each loader that may read it."""

import pytest

from support.projects import edited, verdict, write
from support.sharded_projects import accelerate_yaml, accelerated, engine, only, requirements, table, trainer, zero
from trainlint.engine import Checker

COMMENTED = '{\n  // per GPU\n  "train_micro_batch_size_per_gpu": 8,\n  "zero_optimization": {"stage": 2},\n}'
REPEATED = '{"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 1, "stage": 2}}'
LOSS_SCALE = {"bf16": {"enabled": "auto", "loss_scale": 0}}
ADAM = {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}}
BESIDE_JSON = accelerate_yaml(deepspeed_config_file="ds.json", zero_stage=2)


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def dummy_optimizer(config):
    files = edited(accelerated(config), "train.py", "torch.optim.AdamW", "DummyOptim")
    return edited(files, "train.py", "import torch\n", "import torch\nfrom accelerate.utils import DummyOptim\n")


def plain_module(config):
    net = "class Net(torch.nn.Module):\n    def forward(self, batch):\n        return batch\n"
    return edited(accelerated(config, model="Net()"), "train.py", "accelerator = ", f"{net}accelerator = ")


def launched_in_bf16(flags, pins=None):
    files = trainer(False, flags, pins, launch="accelerate launch --config_file a.yaml")
    return files | {"a.yaml": accelerate_yaml(top="mixed_precision: bf16", zero_stage=2)}


def grpo(trl, processes=2, **arguments):
    return {
        "run.sh": f"#!/bin/bash\ntorchrun --nproc_per_node {processes} train.py\n",
        "train.py": "from trl import GRPOConfig, GRPOTrainer\n"
        f"args = GRPOConfig('out', per_device_train_batch_size=1, **{arguments})\n"
        "GRPOTrainer(model='org/base', reward_funcs=[len], args=args).train()\n",
        "requirements.txt": requirements({"trl": trl}),
    }


@table(
    {
        "present": (trainer(), None),
        "misspelt": (edited(trainer(), "run.sh", "ds.json", "ds_.json"), "error"),
        "outside the project": (edited(trainer(), "run.sh", "ds.json", "/configs/ds.json"), None),
        "not known": (edited(trainer(), "run.sh", "ds.json", "$CONFIG"), None),
        "accelerate's": (edited(accelerated(), "run.sh", "accelerate.yaml", "accelerate.yml"), "error"),
    }
)
def test_config_not_found(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL301") == expected


@table(
    {
        "healthy": (trainer(), None),
        "comments under Trainer": (trainer(COMMENTED), "error"),
        "comments under DeepSpeed": (engine(COMMENTED), None),
        "duplicates under Trainer": (trainer(REPEATED), None),
        "duplicates under DeepSpeed": (engine(REPEATED), "error"),
        "unknown ZeRO key": (engine(zero(overlap_com=True)), "error"),
        "unknown ZeRO key, no pin": (engine(zero(overlap_com=True), {"deepspeed": None}), "warning"),
        "unknown ZeRO key, newer than the tables": (engine(zero(overlap_com=True), {"deepspeed": "9.0"}), "warning"),
        "alias": (engine(zero(stage3_max_reuse_distance=1e9, max_live_parameters=1e9)), None),
        "key newer than the pin": (engine(zero(log_trace_cache_warnings=True), {"deepspeed": "0.15.4"}), "error"),
        "key within the range": (engine(zero(log_trace_cache_warnings=True), {"deepspeed": ">=0.15"}), None),
        "loss scale in bf16": (trainer(LOSS_SCALE), "error"),
        "loss scale in bf16, old": (trainer(LOSS_SCALE, pins={"deepspeed": "0.17.0"}), None),
        "loss scale in bf16, range": (trainer(LOSS_SCALE, pins={"deepspeed": ">=0.16"}), "warning"),
        "stage 4": (engine(zero(stage=4)), "error"),
        "stage as text": (engine(zero(stage="2")), None),
        "fractional size": (engine(zero(reduce_bucket_size=1.5)), "error"),
        "fractional size, old": (engine(zero(reduce_bucket_size=1.5), {"deepspeed": "0.14.5"}), None),
        "switch in place of a block": (engine({"bf16": True}), "error"),
        "old key": (engine(zero(cpu_offload=False)), None),
        "old key beside the new": (engine(zero(cpu_offload=True, offload_optimizer={"device": "cpu"})), "error"),
        "removed block": (engine({"amp": {"enabled": False}}, {"deepspeed": "0.20.3"}), "error"),
        "misspelt block": (engine({"zero_optimization": None, "zero_optimisation": {"stage": 3}}), "warning"),
        "no ZeRO block under Trainer": (trainer({"zero_optimization": None}), "error"),
        "misplaced block": (engine({"offload_optimizer": {"device": "cpu"}}), "warning"),
        "a script's own key": (engine({"num_epochs": 3, "prescale_gradients": False}), None),
        "no batch size": (engine({"train_micro_batch_size_per_gpu": None}), "error"),
        "scheduler parameter": (trainer(scheduler("WarmupLR", total_num_steps="auto")), "error"),
        "scheduler that takes it": (trainer(scheduler("WarmupDecayLR", total_num_steps="auto")), None),
        "scheduler that needs it": (trainer(scheduler("WarmupDecayLR")), "error"),
        "transformers' name for a scheduler": (trainer(scheduler("cosine")), "error"),
        "torch's scheduler": (trainer(scheduler("StepLR", step_size=10)), None),
        "inline": (engine(inline='{"train_batch_size": 4, "zero_optimization": {"stge": 2}}'), "error"),
        "computed value": (engine(inline='{"train_batch_size": 4, "zero_optimization": {"stage": input()}}'), None),
    }
)
def test_deepspeed_config_invalid(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL302") == expected


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (zero(overlap_com=True), "rename it to `overlap_comm`"),
        (zero(gradient_clipping=1.0), "move it to `gradient_clipping`"),
        ({"bf16": {"enabled": True, "loss_scale": 0}}, "remove `loss_scale`"),
    ],
)
def test_a_wrong_key_gets_an_edit_that_cures_it(tmp_path, config, advice):
    remedy = only(tmp_path, engine(config), "TL302").remedies[0]
    assert (remedy.title, bool(remedy.edits)) == (advice, True)


def test_an_ignored_key_gets_a_suggestion(tmp_path):
    finding = only(tmp_path, engine({"offload_param": {"device": "cpu"}}), "TL302")
    assert finding.help == "did you mean `zero_optimization.offload_param`?"


@table(
    {
        "JSON alone": (accelerated(), None),
        "YAML keys alone": (accelerated(yaml=accelerate_yaml(zero_stage=2)), None),
        "both": (accelerated(yaml=BESIDE_JSON), "error"),
        "both, no pin": (accelerated(yaml=BESIDE_JSON, pins={"accelerate": None}), "warning"),
        "precision in the YAML": (
            accelerated(yaml=accelerate_yaml(top="mixed_precision: bf16", deepspeed_config_file="ds.json")),
            "error",
        ),
        "precision flag beats the YAML's": (
            accelerated(
                yaml=accelerate_yaml(top="mixed_precision: bf16", deepspeed_config_file="ds.json"),
                flags="--mixed_precision bf16",
            ),
            None,
        ),
        "YAML keys and Trainer's JSON": (
            trainer(launch="accelerate launch --config_file a.yaml") | {"a.yaml": accelerate_yaml(zero_stage=2)},
            "error",
        ),
        "block not selected": (accelerated(yaml=accelerate_yaml("MULTI_GPU", zero_stage=3)), "warning"),
        "two optimizers": (accelerated({"optimizer": ADAM}), "error"),
        "the config's optimizer": (dummy_optimizer({"optimizer": ADAM}), None),
        "no optimizer": (dummy_optimizer(None), "error"),
        "DeepSpeed and FSDP": (trainer(flags="--fsdp full_shard"), "error"),
        "FSDP alone": (trainer(False, "--fsdp full_shard"), None),
    }
)
def test_conflicting_configs(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL303") == expected


@table(
    {
        "auto": (trainer({"gradient_clipping": "auto", "optimizer": ADAM}), None),
        "against a default": (trainer({"gradient_clipping": 0.5}), "error"),
        "equal": (trainer({"gradient_clipping": 0.5}, "--max_grad_norm 5e-1"), None),
        "argument not known": (trainer({"gradient_clipping": 0.5}, "--max_grad_norm $NORM"), None),
        "total batch": (trainer({"train_batch_size": 8}), "error"),
        "total batch fits": (trainer({"train_batch_size": 16}), None),
        "total batch, any process count": (trainer({"train_batch_size": 12}, launch="deepspeed"), "error"),
        "total batch, some process count": (trainer({"train_batch_size": 24}, launch="deepspeed"), None),
        "betas": (trainer({"optimizer": {"type": "AdamW", "params": {"betas": [0.9, 0.95]}}}), "error"),
        "default betas": (trainer({"optimizer": {"type": "AdamW", "params": {"betas": [0.9, 0.999]}}}), None),
        "bf16 without the flag": (trainer({"bf16": {"enabled": True}}), "error"),
        "bf16 for evaluation": (trainer({"bf16": {"enabled": True}}, "--bf16_full_eval"), None),
        "warm-up": (trainer(scheduler("WarmupLR", warmup_num_steps=100)), "error"),
        "warm-up by ratio": (trainer(scheduler("WarmupLR", warmup_num_steps=100), "--warmup_ratio 0.1"), None),
        "no Trainer": (engine({"gradient_clipping": 0.5}), None),
        "from accelerate's YAML": (
            trainer(False, launch="accelerate launch --config_file a.yaml")
            | {"a.yaml": accelerate_yaml(zero_stage=2, gradient_accumulation_steps=4)},
            "error",
        ),
        "launcher's precision alone": (launched_in_bf16(""), "error"),
        "launcher's precision, another release": (launched_in_bf16("", {"transformers": "4.46.1"}), "warning"),
        "launcher's precision and the flag": (launched_in_bf16("--bf16"), None),
        "left out of accelerate's YAML": (
            trainer(False, "--gradient_accumulation_steps 4", launch="accelerate launch --config_file a.yaml")
            | {"a.yaml": accelerate_yaml(zero_stage=2)},
            None,
        ),
    }
)
def test_deepspeed_trainer_mismatch(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL304") == expected


@table(
    {
        "product": (engine({"train_batch_size": 8, "gradient_accumulation_steps": 2}), None),
        "not the product": (engine({"train_batch_size": 16, "gradient_accumulation_steps": 2}), "error"),
        "accumulation derived": (engine({"train_batch_size": 16}), None),
        "less than one step": (engine({"train_batch_size": 2}), "error"),
        "process count not known": (engine({"train_batch_size": 6}, gpus=""), None),
        "no process count fits": (engine({"train_batch_size": 7}, gpus=""), "error"),
        "model parallel": (engine({"train_batch_size": 2}, initialize="mpu=torch.load('mpu')"), "warning"),
        "generations": (grpo("0.20.0"), "error"),
        "generations fit": (grpo("0.20.0", num_generations=2), None),
        "accumulation counts": (grpo("0.17.0", gradient_accumulation_steps=4), None),
        "accumulation does not count yet": (grpo("0.16.1", gradient_accumulation_steps=4), "error"),
        "steps per generation": (grpo("0.20.0", gradient_accumulation_steps=4, steps_per_generation=2), "error"),
        "not checked yet": (grpo("0.14.0"), None),
        "generations, process count not known": (grpo("0.20.0", "$GPUS"), None),
    }
)
def test_batch_size_mismatch(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL305") == expected


@table(
    {
        "batch under DeepSpeed": (engine({"train_batch_size": "auto"}), "error"),
        "batch under Trainer": (trainer({"train_batch_size": "auto"}), None),
        "ZeRO key under DeepSpeed": (engine(zero(sub_group_size="auto")), None),
        "ZeRO key under Trainer": (trainer(zero(sub_group_size="auto")), "error"),
        "optimizer that DeepSpeed builds": (engine({"optimizer": ADAM}, initialize=""), "error"),
        "optimizer that the script replaces": (engine({"optimizer": ADAM}), None),
        "betas under Trainer": (trainer({"optimizer": ADAM}), None),
        "betas under accelerate": (accelerated({"optimizer": ADAM}), "error"),
        "precision under DeepSpeed": (engine({"fp16": {"enabled": "auto"}}), "warning"),
        "bucket with a config": (accelerated(zero(reduce_bucket_size="auto")), None),
        "bucket without a config": (plain_module(zero(reduce_bucket_size="auto")), "error"),
    }
)
def test_unresolved_auto(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL306") == expected


@pytest.mark.parametrize(("written", "safe"), [({}, True), ({"train_micro_batch_size_per_gpus": 4}, False)])
def test_auto_is_a_safe_batch_size_only_where_none_was_meant(tmp_path, written, safe):
    project = write(tmp_path, trainer({"train_micro_batch_size_per_gpu": None, **written}))
    assert bool(Checker().fix([str(project)]).contents) == safe
