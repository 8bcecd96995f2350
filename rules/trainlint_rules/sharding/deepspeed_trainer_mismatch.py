from collections.abc import Iterator

from trainlint.knowledge.tables import load
from trainlint.model import DeepSpeedConfig, Fact, Finding, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._deepspeed import (
    ACCUMULATION,
    GLOBAL_BATCH,
    MICRO_BATCH,
    TRAINER_MISMATCH,
    chosen,
    combined,
    numeric,
    trains_with,
    whole,
)
from trainlint_rules._step import HALF, removal, rewrite, set_argument

SAME_VALUE = load("deepspeed_keys")["compared with Trainer's argument"]


class DeepSpeedTrainerMismatch(Rule):
    """A value in the DeepSpeed config differs from the trainer's argument.

    Trainer compares the batch sizes, accumulation, clipping, the optimizer's and the scheduler's parameters, and the
    fp16 and bf16 switches with its own arguments. A key that is present, is not "auto", and differs stops the run.
    The argument may be a default, and the DeepSpeed value may come from an accelerate YAML, whose `mixed_precision`
    counts as DeepSpeed's switch.

    ## Example

    ```python
    TrainingArguments(per_device_train_batch_size=4, deepspeed={"train_micro_batch_size_per_gpu": 8})
    ```

    ## Remedy

    Write "auto" in the DeepSpeed config, or give the argument the same value.

    ## Fix safety

    Unsafe: it picks one of the two values.

    ## Source

    Run on a CPU with transformers 4.46.1, 4.57.6 and 5.27.1. The list of keys is read from `HfTrainerDeepSpeedConfig`.
    """

    code = "TL304"
    name = "deepspeed-trainer-mismatch"
    evidence = "cpu"
    signatures = (Signature(TRAINER_MISMATCH),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for config in run.deepspeed.configs:
            if config.loader == "trainer":
                for key, argument, expected in _expectations(run, config):
                    yield from self._compare(run, config, key, argument, expected)
                yield from self._launcher_precision(run, config)

    def _launcher_precision(self, run: Run, config: DeepSpeedConfig) -> Iterator[Finding]:
        """accelerate writes its precision into the config before Trainer compares it."""
        asked = run.accelerate.fact("mixed_precision") if run.accelerate and config.from_accelerate else Fact()
        half = str(asked.value)
        switches = [run.arguments[name] for name in (*HALF, f"{half}_full_eval")]
        if half not in HALF or any(switch.holds is not Truth.NO for switch in switches):
            return
        if not config.generated and config.root.fact(half, "enabled", default="auto").value != "auto":
            return
        conditions = trains_with(run, config)
        conditions.reasons += asked.labelled(f"accelerate turns DeepSpeed's {half} on")
        conditions.reasons += run.arguments[half].labelled(f"the trainer's {half} is off")
        transformers = run.versions["transformers"]
        if transformers.between("4.57.0", "4.57.6") is not Truth.YES:
            conditions.doubt(f"whether {transformers} compares them, as 4.57 does")
        remedy = Remedy(f"set `{half}` to true in the trainer's arguments", set_argument(run, half, True))
        yield from self.report(
            conditions,
            "the run",
            f"stop at start-up: accelerate asks for {half}, and the trainer does not",
            symptom=f"ValueError: {TRAINER_MISMATCH}: - ds {half}.enabled=True vs hf {half}=False",
            remedies=[remedy],
            help=remedy.title,
        )

    def _compare(
        self, run: Run, config: DeepSpeedConfig, key: str, argument: str, expected: Fact[object]
    ) -> Iterator[Finding]:
        written = config.root.fact(*key.split("."))
        if config.parser is None:
            written = written.map(numeric)
        value = written.value
        if value in (None, "auto") or (isinstance(value, list) and None in value):
            return
        if config.generated and (written.span is None or key.endswith(".enabled")):
            return
        expected = expected.map(numeric)
        shown = " or ".join(map(str, expected.values))
        conditions = trains_with(run, config)
        conditions.reasons += written.labelled(f"DeepSpeed has {value}")
        conditions.require(expected, f"the trainer has {shown}", lambda other: other != value)
        if config.generated:  # accelerate's YAML takes "auto" only in some releases, and fills in what is absent
            follow = Remedy(f"remove `{key}`", removal(written.literal))
        else:
            follow = Remedy(f'set `{key}` to "auto"', rewrite(written, "auto"))
        settable = argument in run.arguments.values and not key.startswith("scheduler.")
        yield from self.report(
            conditions,
            "the run",
            f"stop at start-up: `{key}` is {value}, and the trainer's {argument} is {shown}",
            also=chosen(config),
            symptom=f"ValueError: {TRAINER_MISMATCH}: - ds {key}={value} vs hf {argument}={shown}",
            remedies=[
                follow,
                Remedy(f"set `{argument}` to {value}", set_argument(run, argument, value) if settable else ()),
            ],
            help=follow.title,
        )


def _expectations(run: Run, config: DeepSpeedConfig) -> Iterator[tuple[str, str, Fact[object]]]:
    """Each key that Trainer compares, with the name and value of what it is compared to."""
    arguments = run.arguments
    searching = arguments["auto_find_batch_size"].holds >= Truth.MAYBE
    for key, argument in SAME_VALUE.items():
        if not (searching and key == MICRO_BATCH):
            yield key, argument, arguments[argument]
    if not searching:
        yield GLOBAL_BATCH, "total batch", _total_batch(run, config)
    yield (
        "optimizer.params.betas",
        "betas",
        combined(lambda *betas: betas, arguments["adam_beta1"], arguments["adam_beta2"]),
    )
    for half in HALF:
        if half == "bf16" or arguments["fp16_backend"].is_("apex") < Truth.MAYBE:
            switches = arguments[half], arguments[f"{half}_full_eval"]
            yield f"{half}.enabled", half, combined(lambda *values: any(values), *switches)
    if (whole(arguments["max_steps"]) or 0) > 0:
        yield "scheduler.params.total_num_steps", "max_steps", arguments["max_steps"]
    steps, ratio = whole(arguments["warmup_steps"]), arguments["warmup_ratio"]
    # From transformers 5.18, no warm-up counts as one step.
    written = config.root.fact("scheduler", "params", "warmup_num_steps")
    if steps or (steps == 0 and ratio.map(numeric).holds is Truth.NO and written.value != 1):
        yield "scheduler.params.warmup_num_steps", "warmup_steps", arguments["warmup_steps"]


def _total_batch(run: Run, config: DeepSpeedConfig) -> Fact[object]:
    micro, accumulation = run.arguments["per_device_train_batch_size"], run.arguments[ACCUMULATION]
    per_process = (whole(micro) or 0) * (whole(accumulation) or 0)
    written = whole(config.root.fact(GLOBAL_BATCH))
    if per_process <= 0 or written is None:
        return Fact()
    if not run.processes.values and written % per_process:  # no number of processes makes them equal
        return combined(lambda *_: f"a multiple of {per_process}", micro, accumulation)
    return combined(lambda _, __, processes: per_process * processes, micro, accumulation, run.processes)
