from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run
from trainlint_rules.ranks._faults import TIMEOUTS, TIMES_OUT, faults


class RankSkipsCollective(Rule):
    """A test of the rank keeps some ranks from a call that all must make.

    The rank that makes the call waits for the others until the timeout. If they have gone on to another collective,
    the two are mixed up, and the job aborts or hangs there. Many calls of libraries are collective without saying so,
    and which ones depends on the sharding:

    | Call | Collective under |
    |---|---|
    | `Trainer.evaluate`, `accelerator.gather`, Lightning's `log(sync_dist=True)` | Any |
    | Lightning's `save_checkpoint`, from 2.1 | Any |
    | A forward pass, even without gradients | ZeRO-3 and FSDP; DDP if the model has buffers, as BatchNorm does |
    | `Trainer.save_model` and `push_to_hub`, `accelerator.get_state_dict` | ZeRO-3 and FSDP |
    | `accelerator.save_state`, `engine.save_checkpoint` | DeepSpeed at any stage, and FSDP |
    | `engine.save_16bit_model`, `GatheredParameters` | ZeRO-3 |
    | `model.state_dict()` | FSDP1 |

    It is a warning where the call may not be reached, or the run may have one process. Barriers under opposite tests
    belong together, and calls on a subgroup are not compared.

    ## Example

    ```python
    if trainer.is_world_process_zero():
        trainer.save_model()  # under ZeRO-3
    ```

    ## Remedy

    Make the call on every rank, and keep only the printing or writing under the test. To validate a DDP model on one
    rank, call `model.module`.

    ## Fix safety

    Unsafe: every rank then does the call's work, and needs its arguments.

    ## Source

    `knowledge/data/collectives.json` names the release and the source of each call. Run on two CPU ranks over gloo;
    NCCL was not run.
    """

    code = "TL601"
    name = "rank-skips-collective"
    evidence = "cpu"
    signatures = TIMEOUTS

    def check_run(self, run: Run) -> Iterator[Finding]:
        for fault, conditions in faults(run, "skipped"):
            yield from self.report(
                conditions,
                "this job",
                f"hang: {fault.what}",
                symptom=TIMES_OUT,
                remedies=[Remedy("make the call on every rank", fault.changes)],
                help="make the call on every rank, and keep only the printing or writing under the test of the rank",
            )
