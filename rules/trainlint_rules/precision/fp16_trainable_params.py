from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Replace, Rule, Run, SetValue, SetVersion, Signature, Span, Step, Truth
from trainlint_rules._step import in_training

UNSCALE = "Attempting to unscale FP16 gradients"


class Fp16TrainableParams(Rule):
    """A gradient scaler meets trainable fp16 weights.

    fp16 mixed precision keeps the trained weights in float32 and computes in fp16. With weights that are fp16
    themselves, torch's `GradScaler` refuses to unscale the gradients at the first optimizer step. Frozen fp16 weights
    are fine, and DeepSpeed, which scales the loss itself, is not affected. Nor is one of torch's optimizers with
    `fused=True`, as long as nothing calls `unscale_`, which gradient clipping does.

    peft makes adapters float32 from 0.12. It does not do so for `modules_to_save`, and a later `.half()` undoes it.

    ## Example

    ```python
    model = AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.float16)
    Trainer(model=model, args=TrainingArguments(fp16=True)).train()
    ```

    ## Remedy

    Load the model in float32, or cast the trainable weights to it. Or load and train in bf16, which needs no scaler.

    ## Fix safety

    Unsafe: float32 weights take twice the memory.

    ## Source

    Run on a CPU with torch 2.5.1 and 2.13.0, and peft 0.11.1 to 0.22.0. Fused optimizers were read from
    `amp/grad_scaler.py` in torch 2.13.0.
    """

    code = "TL204"
    name = "fp16-trainable-params"
    evidence = "cpu"
    signatures = (Signature(UNSCALE),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        conditions = in_training(run)
        conditions.require(run.model.trainable_fp16, "trainable weights are fp16")
        conditions.require(run.grad_scaler, "a gradient scaler is on")
        steps = {event.what: event.conditions for event in run.trace if isinstance(event.what, Step)}
        if Step.FUSED_UNSCALE in steps and Step.UNSCALE not in steps:
            always = steps[Step.FUSED_UNSCALE] == steps.get(Step.OPTIMIZE)
            conditions.add(Truth.NO if always else Truth.MAYBE, unknown="whether the optimizer is a fused one")
        yield from self.report(
            conditions,
            "the first optimizer step",
            "fail: the gradient scaler refuses fp16 gradients",
            symptom=f"ValueError: {UNSCALE}.",
            remedies=_remedies(run),
            help="keep the trainable weights in float32, or load and train in bf16",
        )


def _remedies(run: Run) -> Iterator[Remedy]:
    if run.model.adapter_dtype.value == "fp16" and run.versions["peft"].below("0.12") is Truth.YES:
        yield Remedy("install peft 0.12.0 or later", (SetVersion("peft", "0.12.0"),))
    if literal := run.model.dtype.literal or _dtype_argument(run):
        in_python = literal.path.endswith((".py", ".ipynb"))
        change = Replace(literal, "torch.float32") if in_python else SetValue(literal, "float32")
        yield Remedy("load the model in float32", (change,))


def _dtype_argument(run: Run) -> Span | None:
    """Where the dtype is chosen, if that is among the arguments of a `from_pretrained` call."""
    chosen = run.model.dtype.span
    for call in (load.span for load in run.loads):
        if chosen and call and (chosen.path, chosen.cell) == (call.path, call.cell):
            starts_inside = (call.line, call.column) < (chosen.line, chosen.column)
            if starts_inside and (chosen.end_line, chosen.end_column) < (call.end_line, call.end_column):
                return chosen
    return None
