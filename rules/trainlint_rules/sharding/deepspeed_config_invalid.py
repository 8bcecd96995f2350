from collections.abc import Iterator, Sequence

from trainlint.knowledge.deepspeed_schema import distinct_releases, releases_knowing
from trainlint.knowledge.tables import Coverage, coverage, load
from trainlint.model import (
    Conditions,
    DeepSpeedConfig,
    Erase,
    Finding,
    Node,
    Reason,
    Remedy,
    RemoveKey,
    Rule,
    Run,
    SetKey,
    Signature,
    Truth,
)
from trainlint_rules._deepspeed import GLOBAL_BATCH, MICRO_BATCH, ZERO, Keys, chosen, entries, through_accelerate, using
from trainlint_rules._names import install_accepting
from trainlint_rules.sharding._config_keys import correction, ignored_keys, intended
from trainlint_rules.sharding._schema_faults import Fault, schema_faults

DUPLICATE = "Duplicate keys in DeepSpeed config"
NO_BATCH = "Either train_batch_size or train_micro_batch_size_per_gpu needs to be provided"
NO_ZERO = "Please specify the ZeRO optimization config in the DeepSpeed config"
NOT_JSON = {
    "comment": "a comment",
    "trailing-comma": "a trailing comma",
    "bom": "a byte order mark",
    "python-literal": "a Python literal",
    "hjson": "Hjson syntax",
    "not-utf8": "text that is not UTF-8",
}
# For each kind of fault: what is wrong, the error, and the advice of last resort.
WORDING = {
    "unknown": (
        "DeepSpeed does not know `{key}`",
        "ValidationError: {name}: Extra inputs are not permitted",
        "remove it",
    ),
    "removed": ("DeepSpeed no longer supports `{key}`", "DeepSpeedConfigError", "remove it"),
    "excluded": (
        "`{key}` is the old form of `{detail}`, and both are set",
        "AssertionError: Cannot provide deprecated parameter '{name}' and replacing parameter together",
        "remove it",
    ),
    "value": ("`{key}` must be {detail}", "", "make it {detail}"),
    "parameter": (
        "{detail} takes no `{name}`",
        "TypeError: {detail}.__init__() got an unexpected keyword argument '{name}'",
        "remove it, or choose a scheduler that takes it",
    ),
    "missing-parameter": (
        "{detail} needs `{name}`",
        "TypeError: {detail}.__init__() missing 1 required positional argument: '{name}'",
        "add `{key}`",
    ),
}


class DeepSpeedConfigInvalid(Rule):
    """DeepSpeed, or the library that reads its config, refuses the config or ignores part of it.

    A file or an inline dict is checked against the JSON Schema of the run's DeepSpeed release. It is an error where:

    - a block that forbids unknown keys has one: `zero_optimization` and its offload blocks always do, and `fp16` and
      `bf16` do from 0.17.1;
    - a value has the wrong type or range, or is a null that DeepSpeed does not take;
    - a key has been removed, or an old key stands beside its replacement;
    - a scheduler is unknown, gets a parameter that it does not take, or lacks one that it needs;
    - no batch size is given, or accelerate or Trainer finds no `zero_optimization` block;
    - the parser refuses the file. Trainer, accelerate and Lightning read strict JSON, so comments fail. DeepSpeed
      itself takes comments, and refuses duplicate keys.

    A misspelt or misplaced key that is silently ignored is a warning. So is a fault that only the newer releases in a
    version range have, and any fault on a release newer than trainlint's tables.

    ## Example

    ```json
    {"train_batch_size": 8, "zero_optimization": {"stage": 2, "gradient_clipping": 1.0}}
    ```

    ## Remedy

    Rename, move or remove the key, as the finding says.

    ## Fix safety

    Removing a comment or a trailing comma is safe. Renaming or moving a key is not: it puts a setting into effect.

    ## Source

    The schemas are generated from the source of every DeepSpeed release from 0.7.0. The loaders were run on a CPU with
    DeepSpeed 0.15.4, 0.19.2 and 0.20.3.
    """

    code = "TL302"
    name = "deepspeed-config-invalid"
    evidence = "cpu"
    signatures = (
        Signature(r"validation errors? for DeepSpeed\w*Config"),
        Signature(rf"{DUPLICATE}|{NO_BATCH}|{NO_ZERO}"),
        Signature(r"Cannot provide deprecated parameter|DeepSpeedConfigError: .*has been removed"),
        Signature(r"Warmup\w*LR\.__init__\(\) (got an unexpected keyword|missing \d)", detail="Warmup"),
        Signature(r"JSONDecodeError: (Expecting property name enclosed|Illegal trailing comma|Unexpected UTF-8 BOM)"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        covered = coverage("deepspeed", run.versions["deepspeed"]) if run.deepspeed.configs else None
        for config in run.deepspeed.configs:
            if covered and config.used.holds is not Truth.NO and config.root.known:
                yield from self._syntax(run, config)
                yield from self._content(run, config, covered)

    def _syntax(self, run: Run, config: DeepSpeedConfig) -> Iterator[Finding]:
        old = run.versions["deepspeed"].below("0.8.1") is Truth.YES  # it read strict JSON then
        strict = config.parser == "json" or (config.parser == "hjson" and old)
        if strict and (quirks := [quirk for quirk in config.quirks if quirk.kind in NOT_JSON]):
            conditions = using(config, *(Reason(f"strict JSON refuses {NOT_JSON[q.kind]}", q.span) for q in quirks))
            removable = all(quirk.kind in ("comment", "trailing-comma") for quirk in quirks)
            edits = tuple(Erase(quirk.span) for quirk in quirks if removable)
            what = f"the config is read as strict JSON, and has {NOT_JSON[quirks[0].kind]}"
            remedy = Remedy("remove the comments and trailing commas", edits, safe=True)
            yield from self._stops(
                config, conditions, what, "json.decoder.JSONDecodeError", "make it plain JSON", [remedy]
            )
        for quirk in config.quirks if config.parser == "hjson" else ():
            if quirk.kind == "duplicate-key":
                conditions = using(config, Reason("the key is repeated here", quirk.span))
                what = f"DeepSpeed refuses the duplicate key `{quirk.detail}`"
                yield from self._stops(config, conditions, what, f"ValueError: {DUPLICATE}", "keep one of the two")
            elif quirk.kind == "python-literal" and not strict:
                conditions = using(config, Reason("this is not a JSON value", quirk.span))
                conditions.doubt("whether DeepSpeed can use text for this key")
                what = f"DeepSpeed reads `{quirk.detail}` as text"
                yield from self._stops(config, conditions, what, "", "write true, false or null")

    def _content(self, run: Run, config: DeepSpeedConfig, covered: Coverage) -> Iterator[Finding]:
        root = config.root
        releases = distinct_releases(covered, (".".join(keys) for keys, _ in entries(root)))
        too_old = covered.version.below(load("deepspeed")["releases"][0]) is Truth.YES
        by_release = [[] if too_old else schema_faults(config, release) for release in releases]
        # An installer picks the newest release in a range, so a fault that only older ones have is no evidence.
        for fault in by_release[-1]:
            yield from self._fault(run, config, covered, fault, all(fault in faults for faults in by_release))
        refused = {fault.keys for fault in by_release[-1]}
        ignored = {meant: keys for keys, meant in ignored_keys(root) if keys not in refused}
        for required, conditions, symptom in _absent(run, config):
            yield from self._missing(config, required, ignored.pop((required,), None), conditions, symptom)
        for meant, keys in ignored.items():
            conditions = using(config, _line(root, keys, "nothing reads this key"))
            yield self.finding(
                "warning",
                f"DeepSpeed silently ignores `{'.'.join(keys)}`",
                (*conditions.reasons, *chosen(config)),
                unknowns=conditions.unknowns,
                remedies=[correction(root, keys, meant)],
                help=f"did you mean `{'.'.join(meant)}`?",
            )

    def _fault(
        self, run: Run, config: DeepSpeedConfig, covered: Coverage, fault: Fault, always: bool
    ) -> Iterator[Finding]:
        key, root = ".".join(fault.keys), config.root
        what, symptom, advice = (
            text.format(key=key, name=fault.keys[-1], detail=fault.detail) for text in WORDING[fault.kind]
        )
        meant = intended(fault.keys) if fault.kind == "unknown" else None
        knowing = releases_knowing(key) if fault.kind in ("unknown", "removed") else []
        conditions = using(config, _line(root, fault.keys, what, at_value=fault.kind == "value"))
        conditions.version(covered.version, Truth.YES if always and covered.version.low else Truth.MAYBE, "refuses it")
        if covered.newer or (covered.gap and fault.kind == "unknown" and not meant and not knowing):
            conditions.doubt(f"whether a later release accepts it ({covered.gap})")
        if "scheduler" in fault.keys[:-1] and config.loader not in ("trainer", "accelerate"):
            conditions.doubt("whether the script passes a scheduler of its own")
        late = fault.keys == ("gradient_clipping",)  # Only an optimizer step reads it.
        if late and not (run.trains.holds is Truth.YES and len(run.deepspeed.configs) == 1):
            conditions.doubt("whether this config's engine takes an optimizer step")
        remedies = [correction(root, fault.keys, meant)] if meant else []
        node = root.get(*fault.keys)
        if node and node.key_span and fault.kind != "value" and not (meant and root.get(*meant) is None):
            remedies.append(Remedy(f"remove `{fault.keys[-1]}`", (RemoveKey(node.key_span),)))
        remedies.append(install_accepting(covered.version, knowing))
        advice = f"did you mean `{'.'.join(meant)}`?" if meant else advice
        return self._stops(
            config, conditions, what, symptom, advice, remedies, "its first step" if late else "start-up"
        )

    def _missing(
        self, config: DeepSpeedConfig, name: str, misspelt: Keys | None, conditions: Conditions, symptom: str
    ) -> Iterator[Finding]:
        root = config.root
        what = f"the config has no `{name}`"
        conditions.reasons.insert(0, _line(root, misspelt or (), "nothing reads this key" if misspelt else what))
        remedies = [correction(root, misspelt, (name,))] if misspelt else []
        if name == MICRO_BATCH and config.loader in ("trainer", "accelerate") and root.span:
            safe = conditions.truth is Truth.YES and not misspelt  # A misspelt key holds the size that was meant.
            remedies.append(Remedy(f'set `{name}` to "auto"', (SetKey(root.span, (name,), "auto"),), safe))
        return self._stops(config, conditions, what, symptom, f"add `{name}`", remedies)

    def _stops(
        self,
        config: DeepSpeedConfig,
        conditions: Conditions,
        what: str,
        symptom: str,
        advice: str,
        remedies: Sequence[Remedy] = (),
        when: str = "start-up",
    ) -> Iterator[Finding]:
        return self.report(
            conditions,
            "the run",
            f"stop at {when}: {what}",
            also=chosen(config),
            symptom=symptom,
            remedies=remedies,
            help=advice,
        )


def _line(root: Node, keys: Keys, part: str, at_value: bool = False) -> Reason:
    """The key's line, or that of the nearest block around it."""
    node = root.get(*keys) or Node(None)
    span = (node.span or node.key_span) if at_value else (node.key_span or node.span)
    return Reason(part, span) if span or not keys else _line(root, keys[:-1], part)


def _absent(run: Run, config: DeepSpeedConfig) -> Iterator[tuple[str, Conditions, str]]:
    """The keys that this loader needs and the config certainly lacks."""
    keys = config.root.entries.keys()
    given = {key for key in keys if config.root.fact(key).is_(None) is not Truth.YES}
    if config.generated or config.root.open or not isinstance(config.root.value, dict):
        return
    # Lightning adds a micro batch, and DeepSpeed's elasticity works one out.
    if config.loader != "lightning" and not given & {GLOBAL_BATCH, MICRO_BATCH, "elasticity"}:
        meant = {meant for _, meant in ignored_keys(config.root)}
        yield GLOBAL_BATCH if (GLOBAL_BATCH,) in meant else MICRO_BATCH, using(config), f"AssertionError: {NO_BATCH}"
    if ZERO not in keys and (prepared := through_accelerate(run, config)) is not Truth.NO:
        conditions = using(config)
        conditions.add(prepared, unknown="which transformers release is installed")
        yield ZERO, conditions, f"ValueError: {NO_ZERO}."
