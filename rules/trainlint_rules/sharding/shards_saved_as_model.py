from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run, Signature
from trainlint_rules.sharding._shards import faults

WORDS = {
    "fsdp1": (
        "one rank's shards: nothing gathers the root unit",
        "call `state_dict()` of the FSDP wrapper on every rank, with `FULL_STATE_DICT`, and save that on rank 0",
    ),
    "fsdp2": (
        "one rank's shards: under FSDP2, `state_dict()` gathers nothing",
        "call `get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))` on every rank, "
        "and save that on rank 0",
    ),
    "zero.Init": (
        "empty placeholders: the model is partitioned, and has no engine",
        "load and save this model in a process without the ZeRO-3 config, or save it inside `GatheredParameters`",
    ),
}


class ShardsSavedAsModel(Rule):
    """One rank's shards are saved as if they were the model.

    The job usually ends well, and the file cannot be loaded. A save of FSDP2's tensors by safetensors raises instead.

    | Sharded by | What is not gathered |
    |---|---|
    | FSDP2 | `state_dict()`, and peft's `save_pretrained` |
    | FSDP1 | The root unit, in `save_pretrained` and in the inner model's `state_dict()`; a sharded state dict |
    | `zero.Init` | A model that has no engine, such as one that is loaded after training to merge an adapter into |

    Rank 1 is evaluated too. Nothing is reported if it saves its own shards to another path, or to one that is not
    known. TL309 covers the model that a ZeRO-3 engine trains.

    ## Example

    ```python
    fully_shard(model)
    ...
    if rank == 0:
        torch.save(model.state_dict(), "final.pt")
    ```

    ## Remedy

    Gather on every rank, and write on one: with `get_model_state_dict` and `full_state_dict=True`, accelerate's
    `get_state_dict`, or `Trainer.save_model`. Or write a sharded checkpoint with `torch.distributed.checkpoint`.

    ## Source

    Run on two CPU ranks with torch 2.13.0, transformers 4.57.6, peft 0.17.1 and DeepSpeed 0.19.2.
    """

    code = "TL316"
    name = "shards-saved-as-model"
    evidence = "cpu"
    signatures = (
        Signature(r"Unexpected key\(s\) in state_dict: .*_flat_param"),
        Signature(r"Attempted to access the data pointer on an invalid python storage"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for fault, conditions in faults(run, "saved", between_ranks=True):
            what, advice = WORDS[fault.sharder]
            yield from self.report(conditions, "this save", f"get {what}", help=advice)
