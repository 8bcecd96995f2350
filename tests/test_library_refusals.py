"""Each refusal and its near miss, as trainlint judges them and as the real libraries do."""

import json
import subprocess

import pytest

from support import cpu_stack
from trainlint import api

PINS = "torch==2.13.0\ntransformers==4.57.6\npeft==0.17.1\naccelerate==1.10.1\n"
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
PRELUDE = """\
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers import AutoModelForSequenceClassification, EarlyStoppingCallback, Trainer, TrainingArguments
rows = [{"input_ids": torch.ones(4).long(), "labels": torch.ones(4).long()}] * 2
weights = torch.nn.Linear(1, 1).parameters
class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)
def load(auto=AutoModelForCausalLM, folder="llama"):
    return auto.from_config(AutoConfig.from_pretrained(folder))
def arguments(**given):
    return TrainingArguments("out", **{"report_to": "none", "num_train_epochs": 1, "use_cpu": True, **given})
def trainer(args, data=rows, **given):
    return Trainer(load(), args, train_dataset=data, **given)
def adapt(model=None, **given):
    return get_peft_model(load() if model is None else model, LoraConfig(**given))
"""
BEST = "arguments(load_best_model_at_end=True, eval_strategy='steps', {})"
EPOCHS = "eval_strategy='epoch', save_strategy='epoch'"
STOPS = "trainer(arguments({}), eval_dataset=rows, callbacks=[EarlyStoppingCallback()]).train()"
SAVES = """\
bare = load()
wrapped = adapt(bare)
Trainer({}, arguments(), train_dataset=rows).save_model("{}")
PeftModel.from_pretrained(load(), "{}")"""
# Words of the message, the statement with a gap, what is refused there, and the near miss.
PAIRS = [
    ("strategy to match", BEST, "save_strategy='epoch'", "save_strategy='steps'"),
    ("round multiple", BEST, "save_steps=3, eval_steps=2", "save_steps=4, eval_steps=2"),
    ("round multiple", BEST, "logging_steps=300", "logging_steps=250"),
    ("mixing ratio", BEST, "save_steps=0.5, eval_steps=2", "save_steps=0.5, eval_steps=0.25"),
    ("non-zero --logging_steps", "arguments(logging_steps=0, logging_strategy={})", "'steps'", "'no'"),
    ("requires an eval strategy", "arguments(lr_scheduler_type='reduce_lr_on_plateau', {})", "", EPOCHS),
    ("prefetch_factor", "arguments(dataloader_prefetch_factor=2, dataloader_num_workers={})", "0", "1"),
    ("warmup_ratio must", "arguments(warmup_ratio={})", "100", "1"),
    ("warmup_steps must", "arguments(warmup_steps={})", "0.1", "1"),
    ("pass an `eval_dataset`", "trainer(arguments(eval_strategy='epoch'), eval_dataset={})", "None", "rows"),
    ("must be provided", "trainer(arguments(save_strategy='best', metric_for_best_model={}))", "None", "'loss'"),
    ("max_steps has to be", "trainer(arguments({}), Stream())", "", "max_steps=1"),
    ("group_by_length", "trainer(arguments(max_steps=1, group_by_length=True), {})", "Stream()", "rows"),
    ("is not supported", "trainer(arguments(report_to={}))", "'None'", "['none']"),
    ("metric_for_best_model to be", STOPS, EPOCHS, f"{EPOCHS}, load_best_model_at_end=True"),
    ("IntervalStrategy", STOPS, "metric_for_best_model='loss'", f"metric_for_best_model='loss', {EPOCHS}"),
    ("needs num_workers", "trainer(arguments(dataloader_persistent_workers={})).train()", "True", "False"),
    (
        "not found in the evaluation metrics",
        f"trainer(arguments({EPOCHS}, metric_for_best_model={{}}), eval_dataset=rows, "
        "compute_metrics=lambda _: dict(accuracy=1)).train()",
        "'f1'",
        "'eval_accuracy'",
    ),
    ("Unrecognized configuration", "load({}, 't5')", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"),
    ("does not recognize", "load(folder={})", "'ministral3'", "'phi3'"),
    ("Invalid task type", "LoraConfig(task_type={})", "'causal_lm'", "'CAUSAL_LM'"),
    ("layers_to_transform", "LoraConfig(target_modules={}, layers_to_transform=[0])", "'.*_proj'", "['q_proj']"),
    ("for DoRA", "LoraConfig(lora_bias=True, use_dora={})", "True", "False"),
    ("Requested bias", "adapt(bias={})", "'None'", "'lora_only'"),
    ("positive integer", "adapt(r={})", "0", "1"),
    ("prepare_inputs_for", "adapt(load(AutoModel), task_type={})", "'CAUSAL_LM'", "'FEATURE_EXTRACTION'"),
    ("prepare_inputs_for", "adapt(load(AutoModelForSequenceClassification), task_type={})", "'CAUSAL_LM'", "'SEQ_CLS'"),
    ("not found in the base", "adapt(load(folder='phi3'), target_modules=['v_proj', {}])", "'q_proj'", "'o_proj'"),
    ("not found in the base", "adapt(target_modules={})", "'q_proj'", "'.*q_proj'"),
    ("adapter_config.json", "{}", SAVES.format("bare", "a", "a"), SAVES.format("wrapped", "b", "b")),
    ("exclusive with shuffle", "DataLoader(rows, 1, {}, SequentialSampler(rows))", "True", "False"),
    ("batch_sampler option", "DataLoader(rows, batch_sampler=[[0]], batch_size={})", "2", "1"),
    ("needs num_workers", "DataLoader(rows, persistent_workers=True, num_workers={})", "0", "1"),
    ("prefetch_factor option", "DataLoader(rows, prefetch_factor=4, num_workers={})", "0", "1"),
    ("prefetch_factor option", "DataLoader(rows, prefetch_factor={})", "2", "None"),
    ("non-negative", "DataLoader(rows, num_workers={})", "-1", "0"),
    ("with drop_last", "DataLoader(rows, batch_size={}, drop_last=True)", "None", "1"),
    ("with IterableDataset", "DataLoader(Stream(), shuffle={})", "True", "False"),
    ("`fused` and `foreach`", "torch.optim.AdamW(weights(), fused=True, foreach={})", "True", "False"),
    ("Invalid beta", "torch.optim.Adam(weights(), betas=(0.9, {}))", "1.0", "0.99"),
    ("both floats", "torch.optim.Adam(weights(), betas=({}, 0.99))", "0", "0.0"),
    ("Nesterov", "torch.optim.SGD(weights(), 0.1, nesterov=True, {})", "", "momentum=0.9"),
]
RUNNER = """\
import json, sys
said = []
for script in json.load(sys.stdin):
    try:
        exec(script, {})
        said.append("")
    except Exception as error:
        said.append(f"{type(error).__name__}: {error}")
json.dump(said, open("said.json", "w"))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "requirements.txt").write_text(PINS)
    (tmp_path / "run.sh").write_text("python train.py\n")
    for name in ("llama", "phi3", "t5", "ministral3"):
        sizes = {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 16} if name == "t5" else SIZES
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"model_type": name, "pad_token_id": 0, **sizes}))
    return tmp_path


def refusals(folder, statement):
    (folder / "train.py").write_text(f"{PRELUDE}{statement}\n")
    return [(one.severity, one.message) for one in api.check([folder]).findings if one.code == "TL520"]


@pytest.mark.parametrize(("words", "statement", "refused", "near_miss"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_trainlint_reports_the_refusal_and_not_its_near_miss(folder, words, statement, refused, near_miss):
    [(severity, message)] = refusals(folder, statement.format(refused))
    assert severity == "error"
    assert words in message
    assert refusals(folder, statement.format(near_miss)) == []


@pytest.mark.stack
def test_the_real_libraries_agree(folder):
    scripts = [PRELUDE + statement.format(filling) for _, statement, *fillings in PAIRS for filling in fillings]
    command = [cpu_stack.python(), "-c", RUNNER]
    env = cpu_stack.environment() | {"HF_HUB_OFFLINE": "1"}
    subprocess.run(command, input=json.dumps(scripts), text=True, cwd=folder, env=env, check=True)
    said = json.loads((folder / "said.json").read_text())
    outcomes = zip(PAIRS, said[::2], said[1::2], strict=True)
    assert [(pair[0], refused, near) for pair, refused, near in outcomes if pair[0] not in refused or near] == []
