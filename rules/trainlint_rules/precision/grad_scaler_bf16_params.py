from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, Signature
from trainlint_rules._step import in_training, rewrite, switch_precision


class GradScalerBf16Params(Rule):
    """A gradient scaler meets trainable bf16 weights.

    The CUDA kernel with which `GradScaler` unscales gradients has no bf16 version, so the first optimizer step fails.
    The usual cause is a checkpoint that loads in bf16 and is trained with `fp16=True`.

    ## Example

    ```python
    model = AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.bfloat16)
    Trainer(model=model, args=TrainingArguments(fp16=True)).train()
    ```

    ## Remedy

    Train in bf16, which needs no scaler. On a card without bf16, keep the trainable weights in float32.

    ## Fix safety

    Unsafe: it changes the precision of training.

    ## Source

    The error is raised by a CUDA kernel, and was not run. It is reported for instance in
    <https://github.com/Comfy-Org/ComfyUI/issues/13124>.
    """

    code = "TL205"
    name = "grad-scaler-bf16-params"
    signatures = (Signature(r"_amp_foreach_non_finite_check_and_unscale_\w*\W* not implemented for 'BFloat16'"),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        conditions = in_training(run)
        conditions.require(run.grad_scaler, "a gradient scaler is on")
        conditions.require(run.model.trainable_bf16, "trainable weights are bf16")
        if run.arguments["fp16"].value:
            remedy = switch_precision(run, "fp16", "bf16")
        else:
            remedy = Remedy(
                "turn the scaler off", rewrite(run.grad_scaler, False) if run.driver.value == "torch" else ()
            )
        yield from self.report(
            conditions,
            "the first optimizer step",
            "fail: the gradient scaler cannot unscale bf16 gradients",
            symptom="RuntimeError: \"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'",
            remedies=[remedy],
            help="train in bf16 without a scaler, or keep the trainable weights in float32",
        )
