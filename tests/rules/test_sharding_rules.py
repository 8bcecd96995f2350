"""TL307 to TL311: what a sharded run does with its model and optimizer."""

import pytest

from support.projects import edited, verdict
from support.sharded_projects import LLAMA, OFFLOAD, accelerate_yaml, accelerated, engine, only, table, trainer, zero

ZERO3 = zero(stage=3)
GATHERING = zero(stage=3, stage3_gather_16bit_weights_on_model_save=True)
AUTO_THRESHOLD = zero(stage=3, stage3_param_persistence_threshold="auto")
OFFLOADED = {"zero_optimization": OFFLOAD}
RAW_SAVE = 'torch.save(model.state_dict(), "final.pt")'
EARLY_LOAD = f"import transformers\nearly = {LLAMA[:-1]}, device_map='auto')\n"


def bits(count):
    return f"quantization_config=transformers.BitsAndBytesConfig(load_in_{count}bit=True)"


def lora(rank):
    return f"model = get_peft_model(model, LoraConfig(r={rank}))"


def cpu_optimizer(name):
    return f"optimizer=deepspeed.ops.{name.lower()}.DeepSpeedCPU{name}(model.parameters())"


def by_name(name):
    return f"transformers.AutoModelForCausalLM.from_pretrained({name!r})"


def wrapping(name, model=LLAMA, policy="TRANSFORMER_BASED_WRAP", pins=None):
    keys = {"fsdp_auto_wrap_policy": policy, "fsdp_transformer_layer_cls_to_wrap": name}
    return accelerated(yaml=accelerate_yaml("FSDP", block="fsdp_config", **keys), model=model, pins=pins)


@table(
    {
        "device map": (trainer(ZERO3, load="device_map='auto'"), "error"),
        "no device map": (trainer(ZERO3, load="device_map=None"), None),
        "stage 2": (trainer(load="device_map='auto'"), None),
        "before the arguments": (edited(trainer(ZERO3), "train.py", "import transformers\n", EARLY_LOAD), None),
        "low memory, old": (trainer(ZERO3, load="low_cpu_mem_usage=True", pins={"transformers": "4.50.3"}), "error"),
        "low memory, new": (trainer(ZERO3, load="low_cpu_mem_usage=True"), None),
        "low memory, no pin": (trainer(ZERO3, load="low_cpu_mem_usage=True", pins={"transformers": None}), "warning"),
    }
)
def test_zero3_device_map(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL307") == expected


@table(
    {
        "8 bits": (trainer(ZERO3, load=bits(8), before=lora(8)), "warning"),
        "8 bits, stage 2": (trainer(load=bits(8), before=lora(8)), None),
        "4 bits": (trainer(ZERO3, load=bits(4), before=lora(8)), None),
        "4 bits, old": (trainer(ZERO3, load=bits(4), before=lora(8), pins={"bitsandbytes": "0.41.0"}), "warning"),
    }
)
def test_zero3_quantization(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL308") == expected


@table(
    {
        "state dict": (trainer(GATHERING, after=RAW_SAVE), "error"),
        "state dict, stage 2": (trainer(after=RAW_SAVE), None),
        "save_pretrained": (trainer(GATHERING, after="model.save_pretrained('out')"), "error"),
        "save_model": (trainer(GATHERING, after="trainer.save_model()"), None),
        "save_model falls back": (trainer(ZERO3, after="trainer.save_model()"), "warning"),
        "small adapters": (trainer(AUTO_THRESHOLD, before=lora(8), after="model.save_pretrained('out')"), None),
        "large adapters": (trainer(AUTO_THRESHOLD, before=lora(64), after="model.save_pretrained('out')"), "error"),
        "adapters of unknown size": (trainer(ZERO3, before=lora(64), after="model.save_pretrained('out')"), "warning"),
        "16-bit save": (engine(GATHERING, after="engine.save_16bit_model('out')"), None),
        "16-bit save without the flag": (engine(ZERO3, after="engine.save_16bit_model('out')"), "error"),
        "gathered": (
            engine(ZERO3, after=f"with deepspeed.zero.GatheredParameters(model.parameters()):\n    {RAW_SAVE}"),
            None,
        ),
    }
)
def test_zero3_incomplete_save(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL309") == expected


@table(
    {
        "torch's optimizer": (engine(OFFLOADED), "error"),
        "no offload": (engine(zero(offload_optimizer={"device": "none"})), None),
        "not forced": (engine(OFFLOADED | {"zero_force_ds_cpu_optimizer": False}), None),
        "before the check": (engine(OFFLOADED, {"deepspeed": "0.8.2"}), None),
        "no pin": (engine(OFFLOADED, {"deepspeed": None}), "warning"),
        "CPU Adam": (engine(OFFLOADED, initialize=cpu_optimizer("Adam")), None),
        "CPU Lion": (engine(OFFLOADED, initialize=cpu_optimizer("Lion")), None),
        "CPU Lion, old": (engine(OFFLOADED, {"deepspeed": "0.17.5"}, cpu_optimizer("Lion")), "error"),
        "accelerate swaps it": (accelerated(OFFLOADED), None),
        "old accelerate": (accelerated(OFFLOADED, pins={"accelerate": "0.17.1"}), "error"),
        "Trainer": (trainer(OFFLOADED), None),
        "old Trainer": (trainer(OFFLOADED, pins={"transformers": "4.28.1"}), "error"),
    }
)
def test_offload_optimizer_mismatch(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL310") == expected


@table(
    {
        "the model's block": (wrapping("LlamaDecoderLayer"), None),
        "another model's": (wrapping("Qwen2DecoderLayer"), "error"),
        "one of two": (wrapping("LlamaDecoderLayer,T5Block"), "error"),
        "misspelt": (wrapping("LLaMADecoderLayer"), "error"),
        "torch's": (wrapping("LlamaDecoderLayer,Embedding"), None),
        "policy ignores it": (wrapping("T5Block", policy="SIZE_BASED_WRAP"), None),
        "composite model": (wrapping("T5Block", LLAMA.replace("LlamaForCausalLM", "LlavaModel")), None),
        "model not known": (wrapping("T5Block", LLAMA.replace("LlamaForCausalLM", "AutoModel")), None),
        "name suggests another": (wrapping("LlamaDecoderLayer", by_name("someone/qwen2-tuned")), "warning"),
        "name fits both": (wrapping("Mistral4DecoderLayer", by_name("mistralai/Mistral-Small-4")), None),
        "newer than the tables": (wrapping("T5Block", pins={"transformers": "99.0"}), "warning"),
    }
)
def test_fsdp_wrap_class(tmp_path, files, expected):
    assert verdict(tmp_path, files, "TL311") == expected


@pytest.mark.parametrize(("model", "block"), [("LlamaForCausalLM", "LlamaDecoderLayer"), ("GPT2Model", "GPT2Block")])
def test_the_models_own_block_is_suggested(tmp_path, model, block):
    finding = only(tmp_path, wrapping("BertLayer", LLAMA.replace("LlamaForCausalLM", model)), "TL311")
    assert finding.remedies[0].title == f"wrap `{block}`"
