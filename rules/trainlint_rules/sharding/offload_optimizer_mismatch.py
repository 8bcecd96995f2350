from collections.abc import Iterator

from trainlint.model import Conditions, DeepSpeedConfig, Finding, Remedy, Rule, Run, SetKey, Signature, Truth
from trainlint_rules._deepspeed import ZERO, chosen, has_block, offloads_optimizer, through_accelerate, trains_with
from trainlint_rules._names import install
from trainlint_rules._step import rewrite

CLIENT_OPTIMIZER = "You are using ZeRO-Offload with a client provided optimizer"
FORCE = "zero_force_ds_cpu_optimizer"
LIBRARIES = ("apex.", "bitsandbytes.", "deepspeed.", "torch.", "transformers.")
"""A class from anywhere else may derive from `DeepSpeedCPUAdam`."""


class OffloadOptimizerMismatch(Rule):
    """The optimizer is offloaded to the CPU, and DeepSpeed refuses its class.

    From 0.8.3, DeepSpeed offloads only `DeepSpeedCPUAdam`, and from 0.17.6 `DeepSpeedCPULion`, unless the config sets
    `zero_force_ds_cpu_optimizer` to false. accelerate swaps the optimizer itself from 0.18, and so for Trainer from
    transformers 4.30, but only where offload is written as an `offload_optimizer` block.

    ## Example

    ```python
    config = {"train_batch_size": 8, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    ```

    ## Remedy

    Build a `DeepSpeedCPUAdam`, or set `zero_force_ds_cpu_optimizer` to false in the JSON config.

    ## Fix safety

    Unsafe: torch's optimizers are much slower on a CPU than DeepSpeed's.

    ## Source

    Run on a CPU with DeepSpeed 0.15.4 and 0.20.3. The bounds are read from `engine.py` in every release from 0.7, and
    from `accelerator.py` in accelerate 0.16 to 1.16.
    """

    code = "TL310"
    name = "offload-optimizer-mismatch"
    evidence = "cpu"
    signatures = (Signature(CLIENT_OPTIMIZER),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for config in run.deepspeed.alternatives:
            if config.loader != "zero.Init":
                yield from self._check(run, config)

    def _check(self, run: Run, config: DeepSpeedConfig) -> Iterator[Finding]:
        conditions = trains_with(run, config)
        _refused_optimizer(conditions, run, config)
        legacy = config.root.fact(ZERO, "cpu_offload")
        conditions.require(legacy if legacy.value else offloads_optimizer(config), "the optimizer is offloaded")
        if not legacy.value:
            _not_swapped(conditions, run, config)
        force = config.root.fact(FORCE, default=True)
        conditions.assume(force, "DeepSpeed insists on its own optimizer")
        deepspeed = run.versions["deepspeed"]
        conditions.version(deepspeed, deepspeed.at_least("0.8.3"), "refuses other optimizers")
        yield from self.report(
            conditions,
            "the run",
            "stop at start-up: DeepSpeed does not offload this optimizer",
            also=chosen(config),
            symptom=f"ZeRORuntimeException: {CLIENT_OPTIMIZER}",
            remedies=_remedies(run, config),
            help=f"use `deepspeed.ops.adam.DeepSpeedCPUAdam`, or set `{FORCE}` to false in a JSON config",
        )


def _refused_optimizer(conditions: Conditions, run: Run, config: DeepSpeedConfig) -> None:
    configured = has_block(config, "optimizer")
    if config.loader == "trainer" and run.optimizer.is_("none") is Truth.YES:
        conditions.add(configured.negated, unknown="whether the config names an optimizer")
        return
    takes_lion = run.versions["deepspeed"].at_most("0.17.5") is not Truth.YES

    def refused(name: str) -> bool:
        return name.startswith(LIBRARIES) and "CPUAdam" not in name and not (takes_lion and "CPULion" in name)

    conditions.require(run.optimizer, f"the optimizer is {' or '.join(run.optimizer.values)}", refused)
    if configured is not Truth.NO:
        conditions.doubt("whether DeepSpeed gets this optimizer, or builds the config's")


def _not_swapped(conditions: Conditions, run: Run, config: DeepSpeedConfig) -> None:
    """Any current accelerate swaps the optimizer, so only an old pin is evidence."""
    if through_accelerate(run, config) is not Truth.NO:
        accelerate = run.versions["accelerate"]
        conditions.version(accelerate, Truth.of(accelerate.below("0.18") is Truth.YES), "passes it on as it is")


def _remedies(run: Run, config: DeepSpeedConfig) -> Iterator[Remedy]:
    if "CPULion" in (run.optimizer.value or ""):
        yield install("deepspeed", "0.17.6")
    if config.loader == "accelerate":
        yield install("accelerate", "0.18.0")
    if config.root.span and not config.generated:
        added = (SetKey(config.root.span, (FORCE,), False),)
        yield Remedy(f"set `{FORCE}` to false", rewrite(config.root.fact(FORCE), False) or added)
