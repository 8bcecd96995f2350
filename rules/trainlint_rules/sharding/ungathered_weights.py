from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run, Signature
from trainlint_rules._step import surest
from trainlint_rules.sharding._shards import faults

NOT_2D = "'weight' must be 2-D"
MIXED = "got mixed torch.Tensor and DTensor"
WORDS = {
    "fsdp1": (
        "it goes around the FSDP wrapper, so nothing gathers the root unit's weights",
        NOT_2D,
        "call the wrapper itself, or make this call inside `FSDP.summon_full_params(model, recurse=False)`",
    ),
    "fsdp2": (
        "it goes around the sharded module's hook, so nothing gathers the weights",
        MIXED,
        "call the module itself, or give the method the same hook with `register_fsdp_forward_method`",
    ),
    "zero.Init": (
        "the model is partitioned, and has no engine to gather its weights",
        NOT_2D,
        "give this model an engine of its own with `deepspeed.initialize`, or build it before ZeRO-3 is set up",
    ),
    "zero3": (
        "outside the forward pass, a ZeRO-3 weight is an empty placeholder",
        "size mismatch, got input (16), mat (16x32), vec (0)",
        "call the layer that holds the weight, or compute this inside the model's `forward`",
    ),
}


class UngatheredWeights(Rule):
    """Sharded weights are used where no hook gathers them.

    | Sharded by | What gathers them | What goes around it |
    |---|---|---|
    | FSDP1 | A call of the wrapper | `generate`, any other method of the model, and `model.module(...)` |
    | FSDP2 | A call of the sharded module | `model.forward(...)`, a call of a part, and a peft model's `generate` |
    | `zero.Init` | An engine's hooks | A second model, such as a teacher or a text encoder, that never gets an engine |
    | ZeRO-3 | A call of the layer | A product with `layer.weight` outside the model's forward pass |

    Once `TrainingArguments` or `Accelerator` has a ZeRO-3 config, every transformers model is loaded under `zero.Init`.
    FSDP leaves its root gathered from a forward pass until the next backward pass, so such a use is not reported.
    The script's own product with a weight is a warning, since two shards may fit each other.

    ## Example

    ```python
    model = FSDP(AutoModelForCausalLM.from_pretrained(name), auto_wrap_policy=policy)
    model.generate(prompt)
    ```

    ## Remedy

    Under FSDP1, make the call inside `FSDP.summon_full_params(model, recurse=False)`. Under FSDP2, pass the method to
    `register_fsdp_forward_method`. Give a second model its own engine, or load it before the ZeRO-3 config is read.

    ## Source

    Run on two CPU ranks with torch 2.13.0 and DeepSpeed 0.19.2.
    """

    code = "TL312"
    name = "ungathered-weights"
    evidence = "cpu"
    signatures = (
        Signature(NOT_2D),
        Signature(r"got mixed torch\.Tensor and DTensor"),
        Signature(r"setStorage: .* out of bounds for storage of size 0"),
        Signature(r"size mismatch, got .* vec \(0\)"),
        Signature(r"The tensor has a non-zero number of elements, but its data is not allocated yet"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        found: list[Finding] = []
        for fault, conditions in faults(run, "ungathered", between_ranks=True):
            why, symptom, advice = WORDS[fault.sharder]
            found += self.report(
                conditions, "this call", f"fail: {why}", symptom=f"RuntimeError: {symptom}", help=advice
            )
        yield from surest(found)
