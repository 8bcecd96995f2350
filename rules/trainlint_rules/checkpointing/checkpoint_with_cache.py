from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, SetKey, Signature, Truth
from trainlint_rules._step import CHECKPOINT_ERROR, RECOMPUTE_DIFFERS, in_training, rewrite

OTHER_LENGTH = (
    r"saved metadata: \{'shape': (torch\.Size\(\[\d+(?:, \d+){2,}\]\))[^}]*\}"
    r".{0,40}?recomputed metadata: \{'shape': (?!\1)torch\.Size\(\[\d+(?:, \d+){2,}\]\)"
)


class CheckpointWithCache(Rule):
    """A checkpoint wrapper recomputes layers that still write their KV cache.

    transformers turns the cache off under its own checkpointing, but knows nothing of torch's checkpoint wrapper,
    which FSDP's `activation_checkpointing` uses. The recompute appends to the cache a second time, keys and values come
    back twice as long, and torch raises `CheckpointError`. A reentrant wrapper raises nothing, and the key and value
    projections never train.

    ## Example

    ```python
    model = AutoModelForCausalLM.from_pretrained(name)  # use_cache defaults to true
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, LlamaDecoderLayer))
    ```

    ## Remedy

    Pass `use_cache=False` to `from_pretrained`, or set `model.config.use_cache = False`.

    ## Fix safety

    Unsafe: the setting is saved with the model, and slows generation until it is turned back on.

    ## Source

    Run on a CPU: transformers 4.46.1 and 4.57.6 crash, and 5.27.1 trains. Releases before 4.46, and from 5.0 to 5.26,
    were not run and get a warning.
    """

    code = "TL109"
    name = "checkpoint-with-cache"
    evidence = "cpu"
    signatures = (Signature(RECOMPUTE_DIFFERS, detail=OTHER_LENGTH),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        transformers = run.versions["transformers"]
        measured = min(transformers.at_least("4.46"), transformers.below("5.0")) is Truth.YES
        for use in run.checkpointing.uses:
            if use.kind != "wrapper" or transformers.at_least("5.27") is Truth.YES:
                continue
            conditions = in_training(run)
            conditions.require(use.active, "torch's wrapper checkpoints the layers")
            conditions.require(use.cache, "the KV cache is on")
            if measured:
                conditions.version(transformers, Truth.YES, "appends to it again in the recompute")
            else:
                conditions.doubt(f"whether {transformers} behaves as 4.46 to 4.57 do")
            silent = use.reentrant.holds is Truth.YES
            outcome = "give keys and values no gradient" if silent else "fail"
            loads = tuple(SetKey(load.span, ("use_cache",), False) for load in run.loads[:1] if load.span)
            yield from self.report(
                conditions,
                "the first backward pass",
                f"{outcome}: the recompute doubles the KV cache",
                symptom="" if silent else CHECKPOINT_ERROR,
                remedies=[Remedy("set `use_cache` to false", rewrite(use.cache, False) or loads)],
                help="set `model.config.use_cache = False` before training",
            )
