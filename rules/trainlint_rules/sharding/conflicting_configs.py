from collections.abc import Iterator

from trainlint.knowledge.tables import load
from trainlint.model import Conditions, DeepSpeedConfig, Fact, Finding, Node, Reason, Remedy, Rule, Run, Signature
from trainlint_rules._deepspeed import chosen, trains_with
from trainlint_rules._refusals import refusal_findings
from trainlint_rules._step import in_training, removal

IGNORED_VARIABLES = "When using `deepspeed_config_file`, the following accelerate config variables will be ignored"
BOTH_ENGINES = "Using --fsdp xxx together with --deepspeed is not possible"
TWO_OPTIMIZERS = "You cannot specify an optimizer in the config file and in the code at the same time"
NO_OPTIMIZER = "You cannot create a `DummyOptim` without specifying an optimizer in the config file"
NOT_BESIDE_JSON = load("deepspeed_keys")["refused beside a JSON config"]
BLOCKS = {"deepspeed_config": ("DeepSpeed", "zero"), "fsdp_config": ("FSDP", "fsdp")}
"""Each block of accelerate's YAML, with its engine and the start of that engine's sharding names."""


class ConflictingConfigs(Rule):
    """Two sources of settings may not be combined, or one of them silently wins.

    It is an error where:

    - an accelerate YAML selects DeepSpeed, the run also has a DeepSpeed JSON config, and the YAML sets the stage,
      offload, accumulation, clipping, `zero3_save_16bit_model` or `mixed_precision`. Equal values do not help;
    - the trainer's arguments ask for both DeepSpeed and FSDP;
    - `Accelerator.prepare` gets an optimizer or scheduler beside the DeepSpeed config's, or a dummy without one;
    - Trainer is given `optimizers` under FSDP, or under DeepSpeed before transformers 4.46;
    - a framework refuses the combination.

    It is a warning where the YAML's DeepSpeed or FSDP block has no effect, or the trainer's `deepspeed` argument
    replaces the YAML's `deepspeed_config_file`.

    ## Example

    ```yaml
    distributed_type: DEEPSPEED
    deepspeed_config:
      deepspeed_config_file: ds.json
      zero_stage: 3
    ```

    ## Remedy

    Keep each setting in one place. Beside a JSON config, give the precision as `--mixed_precision` or in the JSON.

    ## Fix safety

    Unsafe: the values that are removed from the YAML may differ from those in the JSON.

    ## Source

    Read from `DeepSpeedPlugin._deepspeed_config_checks` and `launch_command` in accelerate 0.16 to 1.16, and from
    `Trainer.__init__` in transformers 4.26 to 5.27.
    `zero_stage` beside a config file was run on a CPU, on accelerate 1.10.1.
    """

    code = "TL303"
    name = "conflicting-configs"
    evidence = "cpu"
    signatures = (
        Signature(IGNORED_VARIABLES),
        Signature(BOTH_ENGINES),
        Signature(f"{TWO_OPTIMIZERS}|{NO_OPTIMIZER}"),
        Signature("specify a scheduler in the config file|Passing `optimizers` is not allowed"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        refused = list(refusal_findings(self, run, "conflict"))
        yield from refused
        if not refused:
            yield from self._both_engines(run)
        for config in run.deepspeed.alternatives:
            yield from self._two_optimizers(run, config)
        written = run.launch.accelerate_file if run.launch and run.launch.launcher == "accelerate" else run.accelerate
        if written and run.accelerate:
            yield from self._beside_json(run, written, run.accelerate)
            yield from self._replaced_file(run, run.accelerate)
            yield from self._idle_blocks(run, written, run.accelerate)

    def _beside_json(self, run: Run, written: Node, merged: Node) -> Iterator[Finding]:
        block = (written.get("deepspeed_config") or Node(None)).entries
        clashing = {name: node for name, node in block.items() if name in NOT_BESIDE_JSON}
        precision = written.get("mixed_precision")
        if precision and precision.value is not None and not (run.launch and "mixed_precision" in run.launch.options):
            clashing["mixed_precision"] = precision
        if not clashing:
            return
        spans = [node.key_span for node in clashing.values()]
        conditions = Conditions(reasons=[Reason("this may not stand beside a JSON config", span) for span in spans])
        conditions.require(_json_config(run, merged), "the run has a DeepSpeed JSON config")
        conditions.require(merged.fact("distributed_type"), "DeepSpeed is selected", lambda kind: kind == "DEEPSPEED")
        accelerate = run.versions["accelerate"]
        conditions.version(accelerate, accelerate.at_least("0.16"), "refuses the two together")
        names = ", ".join(f"`{name}`" for name in clashing)
        advice = f"remove {names} from the accelerate config"
        yield from self.report(
            conditions,
            "the run",
            f"stop at start-up: accelerate refuses {names} beside a JSON config",
            symptom=f"ValueError: {IGNORED_VARIABLES}",
            remedies=[Remedy(advice, removal(*spans))],
            help=advice,
        )

    def _both_engines(self, run: Run) -> Iterator[Finding]:
        fsdp = run.arguments["fsdp"]
        conditions = in_training(run)
        conditions.require(fsdp, "FSDP is asked for")
        conditions.require(run.arguments["deepspeed"], "DeepSpeed is asked for")
        yield from self.report(
            conditions,
            "the run",
            "stop at start-up: Trainer cannot use both DeepSpeed and FSDP",
            symptom=f"ValueError: {BOTH_ENGINES}",
            remedies=[Remedy("remove `fsdp`", removal(fsdp.literal))],
            help="keep either `deepspeed` or `fsdp`",
        )

    def _two_optimizers(self, run: Run, config: DeepSpeedConfig) -> Iterator[Finding]:
        built = run.optimizer.value
        if config.loader != "accelerate" or built in (None, "none"):
            return
        dummy, block = str(built).endswith("DummyOptim"), config.root.fact("optimizer")
        conditions = trains_with(run, config)
        conditions.require(block, "the config names an optimizer", lambda value: (value is None) == dummy)
        conditions.reasons += run.optimizer.labelled(f"the script builds {built}")
        what = "neither the script nor the config" if dummy else "both the script and the config"
        yield from self.report(
            conditions,
            "the run",
            f"stop at start-up: the optimizer is defined by {what}",
            also=chosen(config),
            symptom=f"ValueError: {NO_OPTIMIZER if dummy else TWO_OPTIMIZERS}.",
            remedies=[Remedy("remove the config's `optimizer` block", removal(block.literal))],
            help="use `accelerate.utils.DummyOptim` if, and only if, the config has an `optimizer` block",
        )

    def _replaced_file(self, run: Run, merged: Node) -> Iterator[Finding]:
        loser, winner = merged.fact("deepspeed_config", "deepspeed_config_file"), run.arguments["deepspeed"]
        if isinstance(loser.value, str) and isinstance(winner.value, str) and winner.value:
            names = {path.replace("\\", "/").rpartition("/")[2] for path in (loser.value, winner.value)}
            if len(names) > 1:
                yield self.finding(
                    "warning",
                    f"`{loser.value}` is silently ignored: the trainer's `deepspeed` argument wins",
                    (*loser.labelled("this config is not used"), *winner.labelled("this one is")),
                    help="name the DeepSpeed config in one place",
                )

    def _idle_blocks(self, run: Run, written: Node, merged: Node) -> Iterator[Finding]:
        for name, (engine, prefix) in BLOCKS.items():
            block, selected = written.get(name), merged.fact("distributed_type")
            sharding = run.sharding.value
            if not (block and block.entries and selected.known and sharding) or sharding.startswith(prefix):
                continue
            overruled = selected.value == engine.upper()
            if overruled and sharding in ("none", "ddp"):  # one process, or a script that does not use accelerate
                continue
            winner = (run.sharding if overruled else selected).labelled(f"the run does not use {engine}")
            yield self.finding(
                "warning",
                f"`{name}` is silently ignored: the run does not use {engine}",
                (Reason("nothing reads this block", block.key_span), *winner),
                help=f"select {engine} alone, with `distributed_type: {engine.upper()}`, or remove the block",
            )


def _json_config(run: Run, merged: Node) -> Fact[bool]:
    """Whether accelerate's plugin is built from a file or dict, whoever names it."""
    named = [
        config.used
        for config in run.deepspeed.configs
        if (config.loader == "trainer" and not config.from_accelerate)
        or (config.loader == "accelerate" and not config.generated)
    ]
    if run.driver.value in ("trainer", "accelerate"):
        named.insert(
            0, merged.fact("deepspeed_config", "deepspeed_config_file").map(lambda path: path not in (None, "", "none"))
        )
    return max(named, key=lambda fact: fact.holds, default=Fact.of(False))
