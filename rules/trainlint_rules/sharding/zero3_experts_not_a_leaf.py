from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, Signature, Truth
from trainlint_rules.sharding._shards import faults


class Zero3ExpertsNotALeaf(Rule):
    """Under ZeRO-3, a mixture of experts skips idle experts and is not a leaf module.

    ZeRO-3 gathers each expert when it is called, and every rank must join in. A block that calls only the experts that
    got tokens makes the ranks gather different weights, and they wait for each other until the timeout. A leaf module
    is gathered whole. It is a warning, since it depends on the routing.

    Which of transformers' architectures skip is tabled by release: Mixtral does in 4.36 to 4.39 and 4.52 to 4.57, and
    none does from 5.0. The project's own block is judged by how it calls `self.experts`. DeepSpeed 0.18 and later make
    leaves of the Mixtral, Qwen2-MoE and Qwen3-MoE blocks. LLaMA-Factory, Axolotl and ms-swift have lists of their own.
    A run that names any leaf module is taken to name the right one.

    ## Example

    ```python
    model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-Next-80B-A3B-Instruct")  # transformers 4.57
    Trainer(model, TrainingArguments("out", deepspeed="zero3.json")).train()
    ```

    ## Remedy

    Call `deepspeed.utils.set_z3_leaf_modules(model, [TheBlock])` before training starts. From DeepSpeed 0.18 the
    config's `zero_optimization.leaf_module.classes` does the same.

    ## Fix safety

    Unsafe: all of a block's experts are then on the GPU at once.

    ## Source

    The table is generated from the releases' source. Run on two CPU ranks with DeepSpeed 0.19.2, where gloo aborts.
    """

    code = "TL315"
    name = "zero3-experts-not-a-leaf"
    evidence = "cpu"
    signatures = (Signature(r"Detected a disagreement on list (length|contents) between rank"),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for fault, conditions in faults(run, "idle-experts", between_ranks=True):
            conditions.add(run.trains.holds, unknown="whether the run gets as far as training")
            conditions.add(Truth.MAYBE, unknown="whether an expert gets tokens on some ranks only")
            yield from self.report(
                conditions,
                "training",
                f"hang: `{fault.detail}` skips idle experts, so the ranks gather different weights",
                remedies=[Remedy(f"make `{fault.detail}` a leaf module", fault.changes)],
                help=f"call `deepspeed.utils.set_z3_leaf_modules(model, [{fault.detail}])` before training starts",
            )
