from collections.abc import Iterator

from trainlint.model import Conditions, DeepSpeedConfig, Fact, Finding, Remedy, Rule, Run, SetKey, Signature, Truth
from trainlint_rules._deepspeed import TRAINER_MISMATCH
from trainlint_rules._refusals import refusal_findings
from trainlint_rules._step import HALF, in_training, rewrite, set_argument, surest, switch_precision, together

BOTH_ARGUMENTS = "At most one of fp16 and bf16 can be True"
BOTH_BLOCKS = "bfloat16 and fp16 modes cannot be simultaneously enabled"
OTHER = {"fp16": "bf16", "bf16": "fp16"}


class PrecisionConflict(Rule):
    """fp16 and bf16 are both asked for.

    A run has one half precision. It stops at start-up where:

    - the trainer's arguments turn both on;
    - the DeepSpeed config enables both. Before 0.17.1, DeepSpeed takes an "auto" that nothing filled in for true;
    - the trainer's arguments, or accelerate's `mixed_precision`, name one, and the DeepSpeed config enables the other;
    - a framework's own precision settings contradict each other.

    One side may be a default: from TRL 0.19, `bf16` is on unless `fp16` is set. It is a warning where accelerate's
    `mixed_precision` merely loses to the trainer's.

    ## Example

    ```python
    TrainingArguments(bf16=True, deepspeed={"fp16": {"enabled": True}})
    ```

    ## Remedy

    Choose one. Under Trainer or accelerate, set both `enabled` keys of the DeepSpeed config to "auto".

    ## Fix safety

    Unsafe: it picks the precision of training.

    ## Source

    Run on a CPU with DeepSpeed 0.15.4 to 0.20.3 and transformers 4.46.1 to 5.27.1. accelerate's check was run on
    1.10.1.
    """

    code = "TL206"
    name = "precision-conflict"
    evidence = "cpu"
    signatures = (
        Signature(BOTH_ARGUMENTS),
        Signature(BOTH_BLOCKS),
        Signature(r"`--mixed_precision` arg cannot be set to `\w+` when `\w+` is set in the DeepSpeed config"),
    )
    supersedes = ("TL304", "TL306")

    def check_run(self, run: Run) -> Iterator[Finding]:
        findings = [*self._both_arguments(run, ""), *self._both_arguments(run, "_full_eval")]
        for config in run.deepspeed.configs:
            findings += self._both_blocks(run, config)
            for asked in HALF:
                findings += self._against_arguments(run, config, asked)
                findings += self._against_accelerate(run, config, asked)
        findings += refusal_findings(self, run, "precision")
        findings += self._overruled_launcher(run)
        yield from surest(findings)  # However many places disagree, there is one choice to make.

    def _both_arguments(self, run: Run, suffix: str) -> Iterator[Finding]:
        conditions, names = in_training(run), [half + suffix for half in HALF]
        _unless_alternatives(conditions, *(run.arguments[name] for name in names))
        for name in names:
            conditions.require(run.arguments[name], f"{name} is on", lambda value: value is True)
        remedies = [Remedy(f"turn `{name}` off", set_argument(run, name, False)) for name in names]
        symptom = f"ValueError: {BOTH_ARGUMENTS}{' for full eval' if suffix else ''}, but not both"
        return self._report(conditions, symptom, remedies)

    def _overruled_launcher(self, run: Run) -> Iterator[Finding]:
        launched = run.accelerate.fact("mixed_precision") if run.accelerate else Fact()
        used = OTHER.get(str(launched.value))
        if used and run.arguments[used].value is True and run.trains.holds is Truth.YES:
            yield self.finding(
                "warning",
                f"accelerate's {launched.value} is silently ignored: the trainer's {used} wins",
                (*launched.labelled("this is ignored"), *run.arguments[used].labelled(f"the trainer's {used} is on")),
                remedies=[Remedy(f"set `mixed_precision` to {used}", rewrite(launched, used))],
                help="ask for the same half precision everywhere",
            )

    def _both_blocks(self, run: Run, config: DeepSpeedConfig) -> Iterator[Finding]:
        alone = config.loader == "unknown"  # No run is known to read it, so nothing tells what becomes of "auto".
        conditions, deepspeed = Conditions() if alone else in_training(run), run.versions["deepspeed"]
        unfilled = config.loader not in ("trainer", "accelerate", "unknown") and not config.from_accelerate
        _unless_alternatives(conditions, *(_enabled(config, half) for half in HALF))
        for half in HALF:
            enabled = _enabled(config, half)
            if unfilled and enabled.value in ("auto", "false", "False"):
                conditions.require(enabled, f'"{enabled.value}" counts as {half} on')
                conditions.version(deepspeed, deepspeed.below("0.17.1"), "takes any text for true")
            else:
                conditions.require(enabled, f"DeepSpeed's {half} is on", _is_true)
        conditions.assume(config.used, "the run uses this config")
        remedies = [Remedy(f"set `{half}.enabled` to false", rewrite(_enabled(config, half), False)) for half in HALF]
        symptom = f"ValueError: {TRAINER_MISMATCH}" if config.loader == "trainer" else f"AssertionError: {BOTH_BLOCKS}"
        return self._report(conditions, symptom, remedies)

    def _against_arguments(self, run: Run, config: DeepSpeedConfig, asked: str) -> Iterator[Finding]:
        other = OTHER[asked]
        if config.loader != "trainer":
            return iter(())
        conditions = _enables(run, config, other)
        _unless_alternatives(conditions, _enabled(config, other), run.arguments[asked])
        conditions.require(run.arguments[asked], f"the trainer's {asked} is on", lambda value: value is True)
        if _enabled(config, asked).value is False:
            conditions.reasons += _enabled(config, asked).labelled(f"DeepSpeed's {asked} is off")
        remedies = [_follow(config, other), switch_precision(run, asked, other)]
        return self._report(conditions, _accelerate_error(asked), remedies)

    def _against_accelerate(self, run: Run, config: DeepSpeedConfig, asked: str) -> Iterator[Finding]:
        if not config.from_accelerate:
            return iter(())
        other = OTHER[asked]
        conditions = _enables(run, config, other)
        launched = run.accelerate.fact("mixed_precision") if run.accelerate else Fact.of(None)
        # The trainer's arguments, and `Accelerator(mixed_precision=)`, beat the launcher.
        if config.loader == "trainer":
            conditions.add(run.arguments[other].holds.negated, unknown=f"whether the trainer's {other} is on")
        elif run.precision.value == asked:
            launched = run.precision
        elif run.precision.value == other and run.precision.span != _enabled(config, other).span:
            conditions.add(Truth.NO)
        else:
            conditions.doubt("whether the script gives `Accelerator` a precision of its own")
        conditions.require(launched, f"accelerate's mixed precision is {asked}", lambda value: value == asked)
        remedies = [_follow(config, other), Remedy(f"set `mixed_precision` to {other}", rewrite(launched, other))]
        return self._report(conditions, _accelerate_error(asked), remedies)

    def _report(self, conditions: Conditions, symptom: str, remedies: list[Remedy]) -> Iterator[Finding]:
        return self.report(
            conditions,
            "the run",
            "stop at start-up: fp16 and bf16 are both asked for",
            symptom=symptom,
            remedies=remedies,
            help="ask for the same half precision everywhere",
        )


def _enabled(config: DeepSpeedConfig, half: str) -> Fact[object]:
    old_name = half == "bf16" and not config.root.get("bf16") and config.root.get("bfloat16")
    return config.root.fact("bfloat16" if old_name else half, "enabled", default=False)


def _unless_alternatives(conditions: Conditions, one: Fact[object], other: Fact[object]) -> None:
    """Two switches that may each be off too are nearly always the arms of one choice, such as by the GPU."""
    if False in one.values and False in other.values:
        conditions.add(Truth.NO)


def _is_true(value: object) -> bool:
    return value in (True, "true", "True")


def _enables(run: Run, config: DeepSpeedConfig, half: str) -> Conditions:
    conditions = in_training(run)
    conditions.require(_enabled(config, half), f"DeepSpeed's {half} is on", _is_true)
    conditions.assume(config.used, "the run uses this config")
    return conditions


def _follow(config: DeepSpeedConfig, half: str) -> Remedy:
    """Let the config follow the arguments. The other block must too, or DeepSpeed trains in float32."""
    root = config.root.span
    follow_too = (SetKey(root, (OTHER[half], "enabled"), "auto"),) if root else ()
    title = 'set `fp16.enabled` and `bf16.enabled` to "auto"'
    if _enabled(config, OTHER[half]).value == "auto":
        return Remedy(title, rewrite(_enabled(config, half), "auto"))
    return together(title, rewrite(_enabled(config, half), "auto"), follow_too)


def _accelerate_error(asked: str) -> str:
    return (
        f"ValueError: `--mixed_precision` arg cannot be set to `{asked}` when `{OTHER[asked]}` is set in the "
        "DeepSpeed config file."
    )
