from collections.abc import Iterator

from trainlint.knowledge.tables import load
from trainlint.model import Conditions, DeepSpeedConfig, Finding, Node, Reason, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._deepspeed import (
    ACCUMULATION,
    GLOBAL_BATCH,
    MICRO_BATCH,
    ZERO,
    chosen,
    entries,
    through_accelerate,
    trains_with,
)
from trainlint_rules._refusals import refusal_findings
from trainlint_rules._step import removal

TEXT_COMPARED = "TypeError: '>' not supported between instances of 'str' and 'int'"
BATCH = {GLOBAL_BATCH, MICRO_BATCH, ACCUMULATION}
KEYS = load("deepspeed_keys")
FROM_HIDDEN_SIZE = KEYS["filled from the hidden size"]

Autos = dict[str, Node]


class UnresolvedAuto(Rule):
    """The DeepSpeed config has an "auto" that nothing will fill in.

    "auto" is a convention of transformers and accelerate, not of DeepSpeed.

    - `deepspeed.initialize` and Lightning fill in nothing. DeepSpeed fails on "auto" for a batch size, accumulation,
      clipping, or the optimizer's or scheduler's parameters. It drops "auto" inside `zero_optimization`.
    - A bare `HfDeepSpeedConfig` or `zero.Init` fills in nothing either, and needs real batch sizes to load the model.
    - accelerate and Trainer fill in a fixed list of keys, and refuse "auto" for any other, such as `sub_group_size`.
      They take three bucket sizes from `model.config`, which a plain `nn.Module` lacks. accelerate takes the micro
      batch from a data loader, which `prepare` must then be given.

    An unfilled `fp16.enabled` or `bf16.enabled` is a warning: it counts as on before DeepSpeed 0.17.1, and off since.

    ## Example

    ```python
    deepspeed.initialize(model=model, config={"train_batch_size": "auto"})
    ```

    ## Remedy

    Write the number, set it from the script, or remove the key where it has a default.

    ## Fix safety

    Unsafe: removing a key leaves DeepSpeed's default in effect.

    ## Source

    Run on a CPU with DeepSpeed 0.15.4 to 0.20.3, transformers 4.57.6 and accelerate 1.10.1. The lists of keys are read
    from `HfTrainerDeepSpeedConfig` and `Accelerator._prepare_deepspeed`.
    """

    code = "TL306"
    name = "unresolved-auto"
    evidence = "cpu"
    signatures = (
        Signature(r"'(>|<=)' not supported between instances of ('str' and '(int|float)'|'float' and 'str')"),
        Signature(r"`accelerate.prepare\(\)` requires you to pass at least one of training or evaluation dataloaders"),
        Signature(r"`[\w.]+` not found in kwargs"),
        Signature(r"not possible to automatically fill out the following `auto` entries"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        yield from refusal_findings(self, run, "auto")
        for config in run.deepspeed.configs:
            autos = {".".join(keys): node for keys, node in entries(config.root) if node.value == "auto"}
            if config.loader in ("trainer", "accelerate"):
                yield from self._not_on_the_list(run, config, autos)
                yield from self._no_hidden_size(run, config, autos)
            else:
                yield from list(self._unfilled(run, config, autos))[:1]

    def _not_on_the_list(self, run: Run, config: DeepSpeedConfig, autos: Autos) -> Iterator[Finding]:
        filled = [*FROM_HIDDEN_SIZE, *KEYS["filled by accelerate"]]
        if config.loader == "trainer":
            is_new = run.versions["transformers"].at_least("5") is Truth.YES
            filled += KEYS["also filled by Trainer"] + ([] if is_new else KEYS["also filled by Trainer before 5"])
        left = {key: node for key, node in autos.items() if key not in filled}
        conditions = trains_with(run, config)
        conditions.add(through_accelerate(run, config), unknown="which transformers release is installed")
        symptom = f"ValueError: `{next(iter(left), '')}` not found in kwargs."
        yield from self._report(config, left, conditions, "accelerate has no value for it", symptom)

    def _no_hidden_size(self, run: Run, config: DeepSpeedConfig, autos: Autos) -> Iterator[Finding]:
        left = {key: node for key, node in autos.items() if key in FROM_HIDDEN_SIZE}
        conditions = trains_with(run, config)
        conditions.require(run.model.has_config, "the model has no `config`", lambda has: not has)
        symptom = "ValueError: Can't find `model.config` entry, therefore it's not possible to automatically fill out"
        yield from self._report(config, left, conditions, "the model has no hidden size to derive it from", symptom)

    def _unfilled(self, run: Run, config: DeepSpeedConfig, autos: Autos) -> Iterator[Finding]:
        """The surest finding comes first. The others have the same cause."""
        why = "DeepSpeed gets it as it is"
        if config.loader == "zero.Init":
            loading = Conditions()
            loading.add(config.used.holds, unknown="whether the model is built under this config")
            yield from self._report(config, {k: n for k, n in autos.items() if k in BATCH}, loading, why, TEXT_COMPARED)
            return

        def under(*prefixes: str) -> Autos:
            return {key: node for key, node in autos.items() if key.startswith(prefixes)}

        yield from self._report(
            config, under(*BATCH, "gradient_clipping"), trains_with(run, config), why, TEXT_COMPARED
        )
        optimizer = trains_with(run, config)
        optimizer.assume(run.optimizer, "DeepSpeed builds the optimizer", lambda name: name == "none")
        symptom = "TypeError: '<=' not supported between instances of 'float' and 'str'"
        yield from self._report(config, under("optimizer.params."), optimizer, why, symptom)
        scheduler = trains_with(run, config)
        scheduler.doubt("whether the script passes a scheduler of its own")
        yield from self._report(config, under("scheduler.params."), scheduler, why, "")
        if (switches := under("fp16.enabled", "bf16.enabled")) and not trains_with(run, config).ruled_out:
            yield self.finding(
                "warning",
                'nothing fills in this "auto", which DeepSpeed takes for true before 0.17.1 and for false since',
                (*_lines(switches), *chosen(config)),
                help="write true or false",
            )

    def _report(
        self, config: DeepSpeedConfig, autos: Autos, conditions: Conditions, why: str, symptom: str
    ) -> Iterator[Finding]:
        if not autos:
            return
        conditions.reasons[:0] = _lines(autos)
        names = ", ".join(f"`{key}`" for key in autos)
        optional = [node.key_span for node in autos.values()] if all(key.startswith(ZERO) for key in autos) else []
        yield from self.report(
            conditions,
            "the run",
            f'fail on the "auto" for `{next(iter(autos))}`: {why}',
            also=chosen(config),
            symptom=symptom,
            remedies=[Remedy(f"remove {names}, to use DeepSpeed's default", removal(*optional))],
            help=f"write a value for {names}",
        )


def _lines(autos: Autos) -> list[Reason]:
    return [Reason("nothing fills this in", node.span) for node in autos.values() if node.span]
