from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, Signature
from trainlint_rules._step import surest
from trainlint_rules.sharding._shards import faults

FLATTEN = "Must flatten tensors with uniform"
FSDP2 = "FSDP expects uniform original parameter dtype"


class FsdpMixedUnit(Rule):
    """One FSDP unit holds two dtypes, or frozen beside trainable weights.

    FSDP1 flattens each unit into one tensor before any mixed-precision policy applies. The wrap policy chooses the
    units, and all that is left forms the root's. So a float32 head or adapter cannot share a unit with a bfloat16
    backbone, and 4-bit weights must be stored in the dtype of the norms beside them. Frozen and trainable weights can
    share one only with `use_orig_params`, from torch 2.1.

    FSDP2 wants one dtype among a unit's trainable weights, and before torch 2.8 among all of them.

    Under a policy that goes by size it is a warning, since the sizes are not known.

    ## Example

    ```python
    model.embed.requires_grad_(False)
    model = FSDP(model, auto_wrap_policy=ModuleWrapPolicy({Block}))  # the head is in the root unit too
    ```

    ## Remedy

    Cast the whole model to one dtype before it is wrapped, and leave the rest to the mixed-precision policy. For frozen
    weights, set `use_orig_params`. Or have the wrap policy make a unit of the part that differs.

    ## Fix safety

    Unsafe: with `use_orig_params`, a unit's frozen weights take gradient memory too.

    ## Source

    Read in `distributed/fsdp` of torch 1.12 to 2.16, and run on two CPU ranks with 2.13.0. 4-bit weights were not run.
    """

    code = "TL313"
    name = "fsdp-mixed-unit"
    evidence = "cpu"
    signatures = (
        Signature(FLATTEN),
        Signature(FSDP2),
        Signature(r"FlatParameter` requires uniform"),
        Signature(r"Cannot flatten integer dtype tensors"),
        Signature(r"FSDP does not support wrapping such modules when use_orig_params=False"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        found: list[Finding] = []
        for fault, conditions in faults(run, "dtypes"):
            found += self.report(
                conditions,
                "FSDP",
                f"refuse a unit with two dtypes: {fault.detail}",
                symptom=f"ValueError: {FLATTEN} dtype" if fault.sharder == "fsdp1" else f"AssertionError: {FSDP2}",
                help="set `bnb_4bit_quant_storage` to the dtype that the model is loaded in"
                if "integer" in fault.detail
                else "give these weights one dtype before the model is sharded, or make a unit of those that differ",
            )
        yield from surest(found)
        found = []
        for fault, conditions in faults(run, "frozen"):
            found += self.report(
                conditions,
                "FSDP",
                f"refuse a unit that is partly frozen: {fault.detail}",
                symptom=f"ValueError: {FLATTEN} `requires_grad` when `use_orig_params=False`",
                remedies=[Remedy("set `use_orig_params` to true", fault.changes)],
                help="set `use_orig_params` to true, with torch 2.1 or later; or make a unit of the frozen weights",
            )
        yield from surest(found)
