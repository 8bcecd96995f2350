from collections.abc import Iterator

from trainlint.model import Finding, Reason, Rule, Run, Signature
from trainlint_rules._step import checkpointed, non_reentrant_remedy

SECOND_TIME = "Trying to backward through the graph a second time"


class ReentrantSharedGraph(Rule):
    """Reentrant blocks share a computed tensor that is not among the checkpoint's inputs.

    A reentrant checkpoint runs a backward pass of its own, which stops only at its positional inputs. A tensor that the
    block gets by keyword or from a closure, such as an encoder's output, takes that pass on into its own graph and
    frees it. The next block's pass then fails.

    Whisper's decoder hands the encoder's output on by keyword in transformers 4.53 to 4.57, where the default mode is
    reentrant. It is reported only where no weight is frozen.

    ## Example

    ```python
    memory = self.encoder(source)
    for layer in self.layers:
        hidden = checkpoint(partial(layer, memory=memory), hidden, use_reentrant=True)
    ```

    ## Remedy

    Set `use_reentrant` to false, or pass the tensor to the checkpoint by position.

    ## Fix safety

    Unsafe: it changes the checkpoint mode.

    ## Source

    Run on a CPU with torch 2.13.0 and transformers 4.57.6. The table of architectures is generated from their source.
    """

    code = "TL112"
    name = "reentrant-shared-graph"
    evidence = "cpu"
    signatures = (Signature(SECOND_TIME, r"checkpoint"),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for use in run.checkpointing.uses:
            conditions = checkpointed(run, use, reentrant=True)
            conditions.require(use.shares_graph, "the blocks share a tensor that is no input of the checkpoint")
            yield from self.report(
                conditions,
                "backward",
                "raise RuntimeError: each checkpointed block runs it through a graph that they share",
                also=[Reason("the checkpoint call", use.span)] if use.span else (),
                symptom=f"RuntimeError: {SECOND_TIME}",
                remedies=[non_reentrant_remedy(use)],
                help="set `use_reentrant` to false, or pass the shared tensor to the checkpoint by position",
            )
