from collections.abc import Iterator

from trainlint.knowledge.releases import FIXED_DEEPSPEED
from trainlint.model import (
    Cast,
    Conditions,
    DeepSpeedConfig,
    Fact,
    Finding,
    Reason,
    Remedy,
    Rule,
    Run,
    SetKey,
    SetVersion,
    Signature,
    Truth,
)
from trainlint_rules._deepspeed import AUTO_THRESHOLD_RANK, DEFAULT_THRESHOLD, THRESHOLD, ZERO, spelling, trains_with
from trainlint_rules._step import HALF, in_training, set_argument, under_zero3, zero3_configs

MISMATCH = "output tensor must have the same type as input tensor"
BUDGET = "stage3_model_persistence_threshold"
AMPLE_BUDGET = 10**9
"""A limit on all the weights that stay gathered, from which on no model's small weights are left out."""
NARROWEST_PROJECTION = 16
"""How many times narrower than the hidden size a key or value projection is taken to be, at most."""


class Zero3DtypeMismatch(Rule):
    """ZeRO-3 gathers shards into a buffer of another dtype.

    - **A cast after partitioning, up to DeepSpeed 0.10.1.** `model.half()` on a model built under `zero.Init` changes
      the parameters and leaves their shards in float32. With fp16 or bf16 enabled the engine casts them back, so the
      cast is harmless, unless the model's constructor makes it before `from_pretrained` gathers the weights.
    - **Float32 adapters, on DeepSpeed 0.19.2 alone.** peft makes LoRA weights float32 on a half-precision model. Those
      no larger than `stage3_param_persistence_threshold` are gathered in one buffer with the model's norms. An adapter
      has rank times hidden size elements, and fewer on the key and value projections of a grouped-query model. The
      threshold is 100,000 by default, and "auto" makes it ten times the hidden size. A single process gathers nothing,
      and trains.

    ## Example

    ```python
    args = TrainingArguments(deepspeed="zero3.json")  # fp16 and bf16 are "auto", and both end up off
    model = AutoModel.from_pretrained(name).half()
    ```

    ## Remedy

    For a cast: enable that precision, drop the cast, or install DeepSpeed 0.10.2 or later. For adapters: install
    DeepSpeed 0.19.3 or later, set the threshold to 0, or pass `autocast_adapter_dtype=False` to `get_peft_model`.

    ## Fix safety

    Unsafe: it changes the precision of training, or how often small weights are gathered.

    ## Source

    Run on a CPU: the cast crashes DeepSpeed 0.8.3 to 0.10.1 and not 0.10.2; the adapters crash 0.19.2 and neither
    0.18.9 nor 0.19.3. Fixed by <https://github.com/deepspeedai/DeepSpeed/pull/8073>.
    """

    code = "TL203"
    name = "zero3-dtype-mismatch"
    evidence = "cpu"
    signatures = (Signature(MISMATCH), Signature(r"ProcessGroupGloo::allgather: invalid tensor type"))

    def check_run(self, run: Run) -> Iterator[Finding]:
        for cast in run.deepspeed.casts:
            yield from self._cast(run, cast)
        for config in zero3_configs(run):
            yield from self._adapters(run, config)

    def _cast(self, run: Run, cast: Cast) -> Iterator[Finding]:
        conditions, deepspeed, shards = in_training(run), run.versions["deepspeed"], run.deepspeed.shard_dtype
        conditions.reasons.append(Reason("this casts the parameters, and not their shards", cast.span))
        conditions.add(cast.reached.holds, unknown="whether the run makes this cast")
        conditions.require(cast.dtype, "the cast is to another dtype", lambda dtype: shards.is_(dtype) < Truth.YES)
        conditions.require(
            shards, f"the shards are {shards.value or 'of another dtype'}", lambda dtype: dtype != cast.dtype.value
        )
        if not cast.while_loading:
            conditions.require(run.precision, "neither fp16 nor bf16 is on", lambda dtype: dtype == "fp32")
        _require_zero_init(conditions, run)
        conditions.version(deepspeed, deepspeed.at_most("0.10.1"), "gathers into a buffer of the parameter's dtype")
        remedies = [Remedy("install DeepSpeed 0.10.2 or later", (SetVersion("deepspeed", "0.10.2"),))]
        if (dtype := cast.dtype.value) and dtype in HALF and run.precision.value == "fp32":
            remedies.insert(0, Remedy(f"turn `{dtype}` on", set_argument(run, dtype, True)))
        when = "loading the weights" if cast.while_loading else "the first step"
        yield from self._report(when, conditions, remedies, "drop the cast, or train in the precision that it casts to")

    def _adapters(self, run: Run, config: DeepSpeedConfig) -> Iterator[Finding]:
        conditions, deepspeed, model = trains_with(run, config), run.versions["deepspeed"], run.model
        # One release is at fault, so a range is evidence only if an installer would pick that release.
        if deepspeed.at_most("0.19.2") is not Truth.YES:
            return
        conditions.require(model.adapter_dtype, "the adapters are float32", lambda dtype: dtype == "fp32")
        conditions.require(model.adapter, "the model has LoRA adapters", lambda kind: kind in ("lora", "dora"))
        conditions.require(run.deepspeed.shard_dtype, "the model is in half precision", lambda dtype: dtype in HALF)
        _require_zero_init(conditions, run)
        _require_persistent_adapters(conditions, run, config)
        conditions.add(run.processes.test(lambda count: count > 1), unknown="whether there is more than one process")
        conditions.version(deepspeed, deepspeed.at_least("0.19.2"), "gathers both dtypes into one buffer")
        remedies = [
            Remedy(f"install DeepSpeed {FIXED_DEEPSPEED} or later", (SetVersion("deepspeed", FIXED_DEEPSPEED),))
        ]
        if config.root.span and not config.generated:
            change = SetKey(config.root.span, (ZERO, spelling(config, THRESHOLD)), 0)
            remedies.append(Remedy(f"set `{THRESHOLD}` to 0", (change,)))
        if model.adapter_call:
            change = SetKey(model.adapter_call, ("autocast_adapter_dtype",), False)
            remedies.append(Remedy("pass `autocast_adapter_dtype=False`", (change,)))
        yield from self._report("the first step", conditions, remedies, remedies[0].title)

    def _report(self, when: str, conditions: Conditions, remedies: list[Remedy], advice: str) -> Iterator[Finding]:
        return self.report(
            conditions,
            when,
            "fail: ZeRO-3 gathers shards into a buffer of another dtype",
            symptom=f"RuntimeError: {MISMATCH}",
            remedies=remedies,
            help=advice,
        )


def _require_zero_init(conditions: Conditions, run: Run) -> None:
    under_zero3(conditions, run)
    conditions.assume(run.deepspeed.zero_init, "the model is built under zero.Init")


def _require_persistent_adapters(conditions: Conditions, run: Run, config: DeepSpeedConfig) -> None:
    budget = config.root.fact(ZERO, spelling(config, BUDGET), default=AMPLE_BUDGET).value
    if not (isinstance(budget, int | float) and budget >= AMPLE_BUDGET):
        conditions.add(Truth.NO if budget == 0 else Truth.UNKNOWN, unknown=f"whether {BUDGET} leaves room for adapters")
    key = spelling(config, THRESHOLD)
    # DoRA's magnitude is a single row.
    rank = Fact.of(1) if run.model.adapter.value == "dora" else run.model.adapter_rank
    threshold = config.root.fact(ZERO, key, default=DEFAULT_THRESHOLD)
    filled = key == THRESHOLD and config.loader in ("trainer", "accelerate")
    largest_rank = _largest_persistent_rank(threshold, run.model.hidden_size, filled)
    reasons = (*rank.labelled("the adapters' rank"), *threshold.labelled("weights up to this size stay gathered"))
    if largest_rank == 0:
        conditions.add(Truth.NO)
    elif largest_rank is None or rank.value is None:
        conditions.add(Truth.UNKNOWN, reasons, f"whether an adapter is no larger than {key}")
    elif rank.value <= largest_rank:
        conditions.add(Truth.YES, reasons)
    else:
        narrow_enough = Truth.MAYBE if rank.value <= largest_rank * NARROWEST_PROJECTION else Truth.NO
        conditions.add(narrow_enough, reasons, "whether a narrow key or value projection has an adapter")


def _largest_persistent_rank(threshold: Fact[object], hidden_size: Fact[int], auto_is_filled: bool) -> float | None:
    """The rank up to which an adapter as wide as the hidden size stays gathered."""
    if threshold.value == "auto" and auto_is_filled:
        return AUTO_THRESHOLD_RANK
    try:
        elements = DEFAULT_THRESHOLD if threshold.value == "auto" else float(str(threshold.value))
    except ValueError:
        return None
    if elements <= 0:
        return 0
    return elements / hidden_size.value if hidden_size.value else None
