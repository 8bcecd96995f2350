from collections.abc import Iterator

from trainlint.model import Finding, Reason, Rule, Run
from trainlint_rules.loop._lapses import acts, lapses


class ScheduleOutOfStep(Rule):
    """A learning-rate schedule is never stepped, or not at the rate that it was sized for.

    | Fault | Severity |
    |---|---|
    | Never stepped | An error if it warms up from 0, since building it sets the rate to 0. Else a warning |
    | Sized in batches, stepped once an epoch | A warning: the rate hardly moves, and may never leave its warm-up |
    | Sized in epochs, stepped after every batch | A warning: a cosine then swings between its peak and 0 |

    ## Example

    ```python
    scheduler = OneCycleLR(optimizer, 1e-2, epochs=3, steps_per_epoch=len(loader))
    for epoch in range(3):
        train_one_epoch()
        scheduler.step()
    ```

    ## Remedy

    Call `scheduler.step()` once for each unit that its length counts.

    ## Fix safety

    There is no fix.

    ## Source

    Run on a CPU with torch 2.13.0 and transformers 4.57.6.
    """

    code = "TL707"
    name = "schedule-out-of-step"
    evidence = "cpu"
    supersedes = ("TL905",)

    def check_run(self, run: Run) -> Iterator[Finding]:
        is_idle = any(lapses(run, "no-schedule"))
        for lapse, conditions in lapses(run, "no-schedule", *(() if is_idle else ("slow-schedule", "fast-schedule"))):
            if lapse.kind == "no-schedule":
                outcome = f"stay at {'0' if lapse.is_fatal else 'its first value'}: the scheduler is never stepped"
            elif lapse.kind == "slow-schedule":
                outcome = "hardly follow its schedule: that is sized in batches, and not stepped for each"
            else:
                outcome = "run through its whole schedule in a few batches"
            unit = "epoch" if lapse.kind == "fast-schedule" else "optimizer step"
            yield from self.report(
                conditions,
                "the learning rate",
                outcome,
                also=[Reason("it is stepped here", act.span) for act in acts(run, "schedule")[:1]],
                help=f"call `scheduler.step()` once after each {unit}",
                fatal=lapse.is_fatal,
            )
