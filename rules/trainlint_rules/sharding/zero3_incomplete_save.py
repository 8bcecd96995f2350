from collections.abc import Iterator
from itertools import product

from trainlint.model import (
    Conditions,
    DeepSpeedConfig,
    Finding,
    Reason,
    Remedy,
    Rule,
    Run,
    Save,
    SetKey,
    Signature,
    Truth,
)
from trainlint_rules._deepspeed import AUTO_THRESHOLD_RANK, DEFAULT_THRESHOLD, THRESHOLD, ZERO, spelling, using, whole
from trainlint_rules._step import rewrite, under_zero3, zero3_configs

GATHER = "stage3_gather_16bit_weights_on_model_save"
OLD_GATHER = "stage3_gather_fp16_weights_on_model_save"
CANNOT_GATHER = f"Cannot get 16bit model weights because `{GATHER}` in DeepSpeed config is False"


class Zero3IncompleteSave(Rule):
    """ZeRO-3 weights are saved without being gathered.

    Under ZeRO-3 each parameter is an empty placeholder between steps. `state_dict()` and `save_pretrained()` write
    those placeholders without complaint, so the job ends well and the checkpoint is useless. Only parameters under
    `stage3_param_persistence_threshold` are whole, which can include small adapters.

    `save_16bit_model` and accelerate's `get_state_dict` gather the weights only if the config says so. Otherwise the
    first saves nothing and the second raises. `Trainer.save_model` then writes a DeepSpeed checkpoint instead, which
    `zero_to_fp32.py` can convert, so that is a warning. From transformers 5 it gathers an adapter regardless.

    ## Example

    ```python
    trainer.train()
    torch.save(model.state_dict(), "final.pt")
    ```

    ## Remedy

    Call `trainer.save_model()` or `engine.save_16bit_model()` on every rank, and set
    `stage3_gather_16bit_weights_on_model_save` to true.

    ## Fix safety

    Unsafe: gathering needs room for the whole model in the first rank's CPU memory.

    ## Source

    Read from `DeepSpeedEngine.save_16bit_model` in 0.19.3, `Accelerator.get_state_dict` in 1.10.1, and
    `Trainer.save_model` in 4.29, 4.57, and 5.0 to 5.27.
    Saving a bare `state_dict()` was run on a CPU, on DeepSpeed 0.19.2.
    """

    code = "TL309"
    name = "zero3-incomplete-save"
    evidence = "cpu"
    signatures = (
        Signature(CANNOT_GATHER),
        Signature(r"size mismatch for .*copying a param with shape torch\.Size\(\[0\]\)"),
        Signature(r"Did not save the model .* because `?stage3_gather_16bit_weights_on_model_save"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for config, save in product(zero3_configs(run), run.deepspeed.saves):
            conditions = using(config, Reason("the model is saved here", save.span))
            conditions.add(save.reached.holds, unknown="whether the run makes this call")
            under_zero3(conditions, run)
            check = self._raw if save.kind == "raw" else self._by_config
            yield from check(run, config, save, conditions)

    def _raw(self, run: Run, config: DeepSpeedConfig, save: Save, conditions: Conditions) -> Iterator[Finding]:
        if run.model.adapter.is_("none") is not Truth.YES:
            conditions.add(
                _adapters_partitioned(run, config), unknown="whether all that is saved is small enough to stay whole"
            )
        gathering = "trainer.save_model()" if run.driver.value == "trainer" else "engine.save_16bit_model()"
        if run.driver.value == "accelerate":
            gathering = "accelerator.get_state_dict(model)"
        yield from self.report(
            conditions,
            "the saved weights",
            f"be empty: `{save.function or 'this save'}` does not gather them",
            symptom="RuntimeError: size mismatch: copying a param with shape torch.Size([0]), when it is loaded",
            help=f"gather them with `{gathering}` on every rank, and set `{GATHER}` to true",
        )

    def _by_config(self, run: Run, config: DeepSpeedConfig, save: Save, conditions: Conditions) -> Iterator[Finding]:
        flag = config.root.fact(ZERO, spelling(config, GATHER, OLD_GATHER), default=False)
        conditions.require(flag, "the config does not gather on save", lambda value: value in (False, "false"))
        if save.function == "save_model" and run.model.adapter.test(lambda kind: kind != "none") >= Truth.MAYBE:
            transformers = run.versions["transformers"]
            conditions.version(transformers, transformers.below("5.0"), "does not gather an adapter by itself")
        falls_back = save.function.endswith("save_model") and run.driver.value != "accelerate"
        raises = not falls_back and not save.function.endswith("save_16bit_model")
        outcome = (
            "write only a DeepSpeed checkpoint" if falls_back else "raise ValueError" if raises else "save nothing"
        )
        root = config.root.span
        added = (SetKey(root, (ZERO, GATHER), True),) if root and not config.generated else ()
        name = "zero3_save_16bit_model" if config.generated and config.from_accelerate else GATHER
        yield from self.report(
            conditions,
            f"`{save.function or 'the save'}`",
            f"{outcome}: the config does not gather the weights",
            symptom=f"ValueError: {CANNOT_GATHER}" if raises else "",
            remedies=[Remedy(f"set `{name}` to true", rewrite(flag, True) or added)],
            help=f"set `{name}` to true",
            fatal=not falls_back,  # The weights can be recovered.
        )


def _adapters_partitioned(run: Run, config: DeepSpeedConfig) -> Truth:
    """Whether an adapter matrix of rank by hidden size is over the persistence threshold."""
    rank, hidden = run.model.adapter_rank.value, run.model.hidden_size.value
    if run.model.adapter.is_("lora", "dora") is not Truth.YES or rank is None:
        return Truth.UNKNOWN
    threshold = config.root.fact(ZERO, spelling(config, THRESHOLD), default=DEFAULT_THRESHOLD)
    if threshold.value == "auto" and config.loader in ("trainer", "accelerate"):
        return Truth.of(rank > AUTO_THRESHOLD_RANK)
    limit = whole(threshold)
    return Truth.UNKNOWN if limit is None or hidden is None else Truth.of(rank * hidden > limit)
