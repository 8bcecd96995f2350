from collections.abc import Iterator
from math import prod

from trainlint.model import Conditions, DeepSpeedConfig, Fact, Finding, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._deepspeed import ACCUMULATION, GLOBAL_BATCH, MICRO_BATCH, chosen, trains_with, whole
from trainlint_rules._refusals import refusal_findings
from trainlint_rules._step import in_training, rewrite, set_argument
from trainlint_rules.crashes._crash import report_crash

NOT_EQUAL = "Check batch related parameters. train_batch_size is not equal to micro_batch_per_gpu"
INDIVISIBLE = "must be divisible by num_generations"
SPLITS_THE_MODEL = ("sequence_parallel_size", "data_parallel_size", "tensor_parallel", "pipeline", "elasticity")
FIRST_CHECKED = {"GRPOTrainer": "0.15", "RLOOTrainer": "0.22"}
PER_DEVICE = "per_device_train_batch_size"
MAX_GENERATIONS = 1024


class BatchSizeMismatch(Rule):
    """The batch sizes and the number of processes do not agree.

    DeepSpeed needs `train_batch_size` to equal the micro batch, times the accumulation steps, times the number of
    processes. It derives a missing one by division, which must leave no remainder.

    TRL's GRPO and RLOO trainers need `num_generations` to divide the generation batch. That is the per-device batch
    times the processes in TRL 0.15 and 0.16. From 0.17 accumulation counts too, and from 0.18 `steps_per_generation`
    or `generation_batch_size` can take its place.

    ## Example

    ```json
    {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    ```

    This works on four GPUs, and on no other number.

    ## Remedy

    Change one of the numbers. Where the micro batch is given, DeepSpeed can derive `train_batch_size`.

    ## Fix safety

    Unsafe: it changes the batch that the run trains with.

    ## Source

    DeepSpeed's check was run on a CPU with 0.15.4 to 0.20.3. TRL's is read from its source, in 0.15 to 1.20.
    """

    code = "TL305"
    name = "batch-size-mismatch"
    evidence = "cpu"
    signatures = (
        Signature(NOT_EQUAL),
        Signature(r"(Gradient accumulation steps|Micro batch size per gpu): 0 has to be greater than 0"),
        Signature(rf"must be evenly divisible by the number of generations|{INDIVISIBLE}"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for config in run.deepspeed.alternatives:
            # Trainer and Lightning put in numbers of their own; TL304 compares Trainer's.
            if config.loader in ("deepspeed", "accelerate"):
                yield from self._deepspeed(run, config)
        yield from refusal_findings(self, run, "batch")
        for crash in run.crashes:
            if crash.kind == "batch":
                yield from report_crash(self, crash)
        trainer = (run.trainer.value or "").rpartition(".")[2]
        if trainer in FIRST_CHECKED and run.framework in (None, "trl", "axolotl"):
            yield from self._generations(run, FIRST_CHECKED[trainer])

    def _deepspeed(self, run: Run, config: DeepSpeedConfig) -> Iterator[Finding]:
        written = config.root.fact(GLOBAL_BATCH)
        parts = {key: config.root.fact(key, default=1) for key in (MICRO_BATCH, ACCUMULATION)}
        total, per_process = whole(written), prod(whole(part) or 0 for part in parts.values())
        if total is None or per_process <= 0 or any(map(config.root.get, SPLITS_THE_MODEL)):
            return
        # accelerate puts in an accumulation of 1, where DeepSpeed would derive it.
        given = parts.keys() & {*config.root.entries, *([ACCUMULATION] if config.loader == "accelerate" else [])}

        def fails(processes: int) -> bool:
            step = per_process * max(processes, 1)
            return total != step if given == parts.keys() else total < step or total % step != 0

        conditions = trains_with(run, config)
        conditions.reasons += written.labelled(f"the global batch is {total}")
        for key, part in parts.items():
            conditions.reasons += part.labelled(f"`{key}` is {part.value}")
        if total % per_process == 0:  # otherwise no number of processes helps
            conditions.require(run.processes, f"the run has {_either(run.processes)} processes", fails)
            if run.uses("model-parallel").holds is not Truth.NO or run.uses("import:megatron").holds is not Truth.NO:
                conditions.doubt("how many processes share one copy of the model")
        conditions.reasons += chosen(config)
        step = per_process * (run.processes.value or 0)
        fitting = step if given == parts.keys() or not step else max(total // step, 1) * step
        remedies = [Remedy(f"set `{GLOBAL_BATCH}` to {fitting}", rewrite(written, fitting))] if fitting else []
        if step and total % (step // (whole(parts[ACCUMULATION]) or 1)) == 0:
            steps = total * (whole(parts[ACCUMULATION]) or 1) // step
            remedies.insert(0, Remedy(f"set `{ACCUMULATION}` to {steps}", rewrite(parts[ACCUMULATION], steps)))
        what = (
            f"a global batch of {total} does not fit {per_process} samples a step on {_either(run.processes)} processes"
        )
        yield from self._report(conditions, what, f"AssertionError: {NOT_EQUAL}", remedies)

    def _generations(self, run: Run, first_checked: str) -> Iterator[Finding]:
        trl, asked = run.versions["trl"], run.arguments["num_generations"]
        factors = _generation_batch(run)
        generations, batch = whole(asked), prod(whole(fact) or 0 for fact in factors.values())
        if not generations or batch <= 0 or batch % generations == 0:
            return
        conditions = in_training(run)
        conditions.reasons += asked.labelled(f"each prompt has {generations} generations")
        for name, fact in factors.items():
            conditions.reasons += fact.labelled(f"{name} is {fact.value}")
        conditions.version(trl, trl.at_least(first_checked), "needs whole groups in a batch")
        if "`generation_batch_size`" in factors or "`steps_per_generation`" in factors:
            conditions.version(trl, trl.at_least("0.18"), "reads this argument")
        divisors = [count for count in range(2, min(batch, MAX_GENERATIONS) + 1) if batch % count == 0]
        closest = sorted(divisors, key=lambda count: abs(count - generations))[:1]
        remedies = [Remedy(f"set `num_generations` to {n}", set_argument(run, "num_generations", n)) for n in closest]
        what = f"{generations} generations a prompt do not divide the generation batch of {batch}"
        symptom = f"ValueError: generation_batch_size ({batch}) {INDIVISIBLE} ({generations})."
        if trl.below("0.20") is Truth.YES:
            symptom = (
                "ValueError: The train batch size must be evenly divisible by the number of generations per prompt"
            )
        yield from self._report(conditions, what, symptom, remedies)

    def _report(self, conditions: Conditions, what: str, symptom: str, remedies: list[Remedy]) -> Iterator[Finding]:
        return self.report(
            conditions,
            "the run",
            f"stop at start-up: {what}",
            symptom=symptom,
            remedies=remedies,
            help="change the batch sizes or the number of processes so that they agree",
        )


def _either(processes: Fact[int]) -> str:
    return " or ".join(map(str, processes.values)) or "any number of"


def _generation_batch(run: Run) -> dict[str, Fact[object]]:
    """Its factors in the newest TRL in range. Older releases' batches divide that one, so they fail with it."""
    trl, arguments = run.versions["trl"], run.arguments
    factors: dict[str, Fact[object]] = {f"`{PER_DEVICE}`": arguments[PER_DEVICE], "the process count": run.processes}
    if trl.at_least("0.18") is not Truth.NO:
        if arguments["generation_batch_size"].is_(None) is not Truth.YES:
            return {"`generation_batch_size`": arguments["generation_batch_size"]}
        if arguments["steps_per_generation"].is_(None) is not Truth.YES:
            return factors | {"`steps_per_generation`": arguments["steps_per_generation"]}
    return factors if trl.at_least("0.17") is Truth.NO else factors | {f"`{ACCUMULATION}`": arguments[ACCUMULATION]}
