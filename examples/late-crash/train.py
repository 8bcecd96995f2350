"""A 7B fine-tune that trains well for 5,000 steps, and then crashes in its first evaluation with nothing saved."""

import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels).float().mean()}


(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32000, (1000, 16))]
Trainer(
    model=AutoModelForCausalLM.from_pretrained("base"),
    args=args,
    train_dataset=rows[32:],
    eval_dataset=rows[:32],
    compute_metrics=accuracy,
    preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
).train()
