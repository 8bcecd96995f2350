from collections.abc import Iterator

from trainlint.model import Finding, Reason, Rule, Run
from trainlint_rules.loop._lapses import acts, lapses


class WeightsInNoOptimizer(Rule):
    """New weights get gradients, and no optimizer holds them.

    An optimizer keeps the weights that it was built with. Adapters and layers that are added later, or that are kept
    beside the model, stay as they were initialised. Pretrained and loaded weights are not reported, since leaving them
    out freezes them. It is an error where nothing else trains, or where the layer reads the output of layers that do. A
    random layer elsewhere may be meant, so that is a warning.

    ## Example

    ```python
    optimizer = AdamW(model.parameters())
    model = get_peft_model(model, LoraConfig())
    ```

    ## Remedy

    Build the optimizer last, from all that should train. Freeze the rest with `requires_grad_(False)`.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0 and peft 0.17.1.
    """

    code = "TL703"
    name = "weights-in-no-optimizer"
    evidence = "cpu"
    supersedes = ("TL905",)

    def check_run(self, run: Run) -> Iterator[Finding]:
        found = sorted(lapses(run, "left-out"), key=lambda pair: not pair[0].is_fatal)
        for lapse, conditions in found[:1]:
            backward = [Reason("the gradients are computed here", act.span) for act in acts(run, "backward")[:1]]
            is_layer = any(reason.span != lapse.applies.span for reason in lapse.applies.reasons)
            yield from self.report(
                conditions,
                "a new layer" if is_layer else "the adapters",
                f"never train: no optimizer holds {'it' if is_layer else 'them'}",
                also=[*(reason for other, _ in found[1:4] for reason in other.applies.reasons), *backward],
                help="build the optimizer after the model's last change, from all the weights that should train",
                fatal=lapse.is_fatal,
            )
