from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, SetVersion, Signature, Truth
from trainlint_rules._refusals import refusal_findings
from trainlint_rules._step import in_training, stage_2_remedy, under_zero3

FIRST_TO_SHARD_4BIT = {"transformers": "4.39.0", "accelerate": "0.28.0", "bitsandbytes": "0.43.0"}
NEVER_SHARDED = ("8bit", "aqlm", "awq", "eetq", "gptq", "hqq")


class Zero3Quantization(Rule):
    """The model has a quantization that ZeRO-3 cannot shard.

    ZeRO-3 shards 4-bit bitsandbytes weights from transformers 4.39, accelerate 0.28 and bitsandbytes 0.43. Older
    releases build the whole model in half precision first. It does not support 8-bit, GPTQ, AWQ and similar weights.

    It is an error where a framework refuses the pair, as LLaMA-Factory does. Otherwise it is a warning, since the
    outcome runs from wasted memory to a crash. A quantization that only the model's name suggests is a warning too.

    ## Example

    ```python
    TrainingArguments(deepspeed="zero3.json")
    AutoModelForCausalLM.from_pretrained(name, quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    ```

    ## Remedy

    Use ZeRO stage 2, or load an unquantized checkpoint in 4 bits on current libraries.

    ## Fix safety

    Unsafe: under stage 2, each GPU holds the whole model.

    ## Source

    The limits are those that LLaMA-Factory 0.6 to 0.9 enforces in `quantization.py`. See also
    <https://github.com/deepspeedai/DeepSpeed/issues/3620>.
    """

    code = "TL308"
    name = "zero3-quantization"
    signatures = (
        Signature(r"DeepSpeed ZeRO-3 (or FSDP )?is incompatible with .*quantiz"),
        Signature(r"Only 4-bit quantized model can use|quantization is incompatible with DeepSpeed ZeRO-3"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        if refused := list(refusal_findings(self, run, "quantization")):
            yield from refused
            return
        versions = {run.versions[library]: first for library, first in FIRST_TO_SHARD_4BIT.items()}
        too_old = {version: first for version, first in versions.items() if version.below(first) is Truth.YES}
        unsharded = (*NEVER_SHARDED, "4bit") if too_old else NEVER_SHARDED
        method = next((name for name in run.model.quantization.values if name in unsharded), None)
        conditions = in_training(run)
        conditions.require(run.model.quantization, f"the weights are {method}", lambda name: name in unsharded)
        under_zero3(conditions, run)
        if not (run.model.quantization.known or run.sharding.known):
            return
        remedies = [stage_2_remedy(run)]
        if method == "4bit":
            conditions.reasons += (version.cited("cannot shard them") for version in too_old)
            upgrades = tuple(SetVersion(version.library, first) for version, first in too_old.items())
            remedies.append(
                Remedy("install " + ", ".join(f"{one.library} {one.version}" for one in upgrades), upgrades)
            )
        conditions.add(Truth.MAYBE)  # The outcome runs from wasted memory to a crash.
        yield from self.report(
            conditions,
            "the run",
            f"crash or run out of memory: ZeRO-3 cannot shard {method} weights",
            remedies=remedies,
            help="use ZeRO stage 2, or load an unquantized checkpoint in 4 bits on current libraries",
        )
