"""LoRA fine-tuning under ZeRO-3. Each file here is fine alone; together they crash in the first backward pass."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments


def main():
    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", torch_dtype=torch.bfloat16)
    model.config.use_cache = False
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model.enable_input_require_grads()
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

    examples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (64, 32))]
    Trainer(model=model, args=args, train_dataset=examples).train()


if __name__ == "__main__":
    main()
