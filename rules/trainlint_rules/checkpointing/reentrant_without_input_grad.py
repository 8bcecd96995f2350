from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._step import checkpointed, non_reentrant_remedy

NO_GRAPH = "element 0 of tensors does not require grad and does not have a grad_fn"
NO_INPUT = "None of the inputs have requires_grad=True. Gradients will be None"


class ReentrantWithoutInputGrad(Rule):
    """Reentrant checkpointing cuts off blocks whose inputs need no gradient.

    The reentrant mode joins a block to the autograd graph through its inputs alone. Behind a frozen embedding no input
    needs a gradient, so the weights in the block get none. If nothing else is trainable, the backward pass raises. If
    something is, such as a head in `modules_to_save`, the job runs to its end and the blocks never train.

    With transformers 4 this happens when checkpointing is enabled after `get_peft_model`, which is when Trainer
    enables it. transformers 5 makes the embedding's output need a gradient by itself.

    ## Example

    ```python
    model = get_peft_model(model, LoraConfig())
    Trainer(model=model, args=TrainingArguments(gradient_checkpointing=True)).train()
    ```

    ## Remedy

    Call `model.enable_input_require_grads()`, or set `use_reentrant` to false. The first is wrong under DDP's search
    for unused parameters (TL106), and the second under ZeRO-3 (TL102).

    ## Fix safety

    Unsafe: weights that got no gradient start to train.

    ## Source

    Run on a CPU with transformers 4.46.1, 4.57.6 and 5.27.1, and with plain torch 2.13.0.
    """

    code = "TL105"
    name = "reentrant-without-input-grad"
    evidence = "cpu"
    signatures = (Signature(NO_GRAPH), Signature(NO_INPUT), Signature(r"AssertionError: loss must be a scalar tensor"))

    def check_run(self, run: Run) -> Iterator[Finding]:
        for use in run.checkpointing.uses:
            conditions = checkpointed(run, use, reentrant=True)
            conditions.require(use.starved, "no input of the checkpointed blocks needs a gradient")
            if run.loss_has_grad.holds is Truth.NO:
                words = "the first backward pass", "fail: no gradient reaches any weight"
                symptom = f"RuntimeError: {NO_GRAPH}"
            else:
                silently = "silently " if run.loss_has_grad.holds is Truth.YES else ""
                words = "the weights in the checkpointed blocks", f"{silently}get no gradient"
                symptom = f"UserWarning: {NO_INPUT}"
            yield from self.report(
                conditions,
                *words,
                also=run.stand_ins,
                symptom=symptom,
                remedies=[
                    Remedy("call `enable_input_require_grads()` on the model", run.model.to_input_grads),
                    non_reentrant_remedy(use),
                ],
                help="make an input of the first block need a gradient, or set `use_reentrant` to false",
            )
