import json
import subprocess

import pytest

from support import cpu_stack
from support.command_line import EXAMPLE
from support.editor import editing
from support.projects import edited, write
from trainlint.engine import Checker
from trainlint.lsp.auto import FORMULAS, filled

BARE_DEEPSPEED = """
    import deepspeed
    import torch

    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 2), config="ds_config.json")
    engine.backward(engine(torch.ones(2)).sum())
"""
ARGUMENTS = {
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 5,
    "max_grad_norm": 0.5,
    "learning_rate": 0.002,
    "adam_beta2": 0.95,
    "weight_decay": 0.1,
    "max_steps": 70,
    "warmup_steps": 7,
    "bf16": True,
}
FILL_IN = """
import json, sys, types
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

arguments = TrainingArguments("out", use_cpu=True, **json.loads(sys.argv[1]))
config = HfTrainerDeepSpeedConfig("ds_config.json")
config.trainer_config_process(arguments)
model = types.SimpleNamespace(config=types.SimpleNamespace(hidden_size=36))
config.trainer_config_finalize(arguments, model, arguments.max_steps)
print(json.dumps({key: config.get_value(key) for key in sys.argv[2:]}))
"""


def all_auto():
    """The example on one process, with a local model, and "auto" for every key that has a formula."""
    config = {"zero_optimization": {"stage": 3}}
    for *blocks, name in (key.split(".") for key in FORMULAS):
        table = config
        for block in blocks:
            table = table.setdefault(block, {})
        table[name] = "auto"
    flags = " ".join(f"--{name} {value}" for name, value in ARGUMENTS.items())
    return {
        **edited(EXAMPLE, "train.py", "HuggingFaceTB/SmolLM2-135M", "./model"),
        "model/config.json": json.dumps({"model_type": "llama", "hidden_size": 36}),
        "ds_config.json": json.dumps(config, indent=1),
        "train.sh": f"torchrun --nproc_per_node 1 train.py --deepspeed ds_config.json --output_dir out {flags}\n",
    }


@pytest.mark.asyncio
async def test_effective_values_and_their_reasons(tmp_path):
    async with editing(tmp_path, EXAMPLE) as editor:
        for name, at, expected in [
            ("ds_config.json", '"enabled"', ["`bf16.enabled` is **`true`**", f"({editor.uri('train.sh')}#L5)"]),
            ("ds_config.json", "train_micro", ["is **`8`**", "`per_device_train_batch_size`", "default"]),
            ("ds_config.json", 'stage"', ["`sharding` is **`zero3`**", "in the run at [`train.sh:2`]"]),
            ("train.sh", "--bf16", ["`bf16` is **`true`**"]),
            ("train.py", "use_reentrant", ["`checkpoint mode` is **`non-reentrant`**", "DeepSpeed 0.19.3 or later"]),
        ]:
            hover = await editor.hover(name, at)
            assert [part for part in expected if part not in hover] == [], hover
        assert await editor.hover("train.py", "import torch") == ""


@pytest.mark.asyncio
async def test_auto_follows_unsaved_edits_and_differs_between_runs(tmp_path):
    async with editing(tmp_path, {**all_auto(), "again.sh": all_auto()["train.sh"]}) as editor:
        assert "is **`15`** in the runs at" in await editor.hover("ds_config.json", '"train_batch_size')
        assert "is **`1296`**" in await editor.hover("ds_config.json", "reduce_bucket_size")
        await editor.type("again.sh", "node 1", "node 4")
        await editor.type("train.sh", "node 1", 'node "$(nproc)"')
        hover = await editor.hover("ds_config.json", '"train_batch_size')
        assert "is **`60`** in the run at [`again.sh:1`]" in hover
        assert "is not known in the run at [`train.sh:1`]" in hover


@pytest.mark.asyncio
async def test_deepspeed_itself_fills_in_nothing(tmp_path):
    files = {**EXAMPLE, "train.py": BARE_DEEPSPEED, "train.sh": "torchrun --nproc_per_node 2 train.py\n"}
    async with editing(tmp_path, files) as editor:
        assert "nothing fills it in" in await editor.hover("ds_config.json", "gradient_accumulation")


@pytest.mark.asyncio
async def test_users_text_stays_text(tmp_path):
    files = edited(EXAMPLE, "ds_config.json", '"bf16"', '"note": "`![x](y)<b>", "bf16"')
    async with editing(tmp_path, files) as editor:
        assert "`note` is **`'![x](y)<b>`**" in await editor.hover("ds_config.json", "note")


@pytest.mark.stack
def test_auto_becomes_what_transformers_makes_of_it(tmp_path):
    (run,) = Checker().runs([str(write(tmp_path, all_auto()))])
    command = [cpu_stack.python(), "-c", FILL_IN, json.dumps(ARGUMENTS), *FORMULAS]
    real = subprocess.run(
        command, cwd=tmp_path, env=cpu_stack.environment(cpu_stack.FIXED_DEEPSPEED), stdout=subprocess.PIPE, check=True
    )
    assert {key: filled(run, run.deepspeed.config, key).value for key in FORMULAS} == json.loads(
        real.stdout.splitlines()[-1]
    )
