from collections.abc import Iterator
from operator import not_

from trainlint.model import CheckpointUse, Finding, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._step import checkpointed, non_reentrant_remedy, rewrite, set_argument

READY_TWICE = "Expected to mark a variable ready only once"


class ReentrantWithDdp(Rule):
    """Reentrant checkpointing makes DDP mark a weight as ready twice.

    The reentrant mode hides a block's weights from the graph of the forward pass and runs a backward pass of its own
    for each block. DDP then hears of a weight twice, with one process as with many, if:

    - it searches for unused parameters, and so has already written the hidden weights off. Trainer turns that search
      on by default for a PEFT model; or
    - a block runs twice for one backward pass: a shared layer, or two forward passes for one loss.

    `static_graph=True` lifts both limits.

    ## Example

    ```python
    # torchrun --nproc_per_node 2, transformers 4
    model.enable_input_require_grads()
    Trainer(model=get_peft_model(model, LoraConfig()), args=TrainingArguments(gradient_checkpointing=True)).train()
    ```

    ## Remedy

    Set `use_reentrant` to false. Where every weight is used in each step and no block runs twice, turning the search
    off (`ddp_find_unused_parameters=False`) works too.

    ## Fix safety

    Unsafe: it changes the checkpoint mode, or makes DDP fail on a weight that really is unused.

    ## Source

    Run on a CPU with torch 2.13.0, and through Trainer on transformers 4.46.1, 4.57.6 and 5.27.1.
    """

    code = "TL106"
    name = "reentrant-with-ddp"
    evidence = "cpu"
    signatures = (Signature(READY_TWICE), Signature(r"has been marked as ready twice"))

    def check_run(self, run: Run) -> Iterator[Finding]:
        for use in run.checkpointing.uses:
            # A block that gets no gradient (TL105) is never marked a second time.
            if use.starved.holds is Truth.YES:
                continue
            conditions = checkpointed(run, use, reentrant=True)
            if use.repeated.holds > run.ddp.find_unused.holds:
                conditions.require(use.repeated, "a block runs twice for one backward pass")
            else:
                conditions.require(run.ddp.find_unused, "DDP searches for unused parameters")
            conditions.require(run.sharding, "the model runs under DDP", lambda sharding: sharding == "ddp")
            conditions.add(use.trainable.holds, unknown="whether the checkpointed blocks hold trainable weights")
            conditions.add(run.ddp.static_graph.test(not_), unknown="whether DDP's graph is static")
            yield from self.report(
                conditions,
                "the first backward pass",
                "fail: DDP marks a weight as ready twice",
                also=run.stand_ins,
                symptom=f"RuntimeError: {READY_TWICE}.",
                remedies=_remedies(run, use),
                help="set `use_reentrant` to false, or give DDP `static_graph=True`",
            )


def _remedies(run: Run, use: CheckpointUse) -> Iterator[Remedy]:
    yield non_reentrant_remedy(use)
    if run.driver.value == "trainer":
        yield Remedy(
            "set `ddp_find_unused_parameters` to false", set_argument(run, "ddp_find_unused_parameters", False)
        )
    else:
        yield Remedy("set `find_unused_parameters` to false", rewrite(run.ddp.find_unused, False))
