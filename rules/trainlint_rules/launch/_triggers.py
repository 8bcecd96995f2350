"""The named conditions under which a bad set of versions shows."""

from collections.abc import Callable
from operator import not_

from trainlint.model import Conditions, Fact, Run, Truth
from trainlint_rules._deepspeed import ACCUMULATION, ZERO, has_block, numeric, offloads_optimizer, whole
from trainlint_rules._step import HALF, under_zero3

Trigger = Callable[[Conditions, Run], None]

BITSANDBYTES_OPTIMS = ("8bit", "paged_", "lion")
"""Parts of the values of Trainer's `optim` that choose a bitsandbytes optimizer."""


def _setting(run: Run, *keys: str) -> Fact[object]:
    config = run.deepspeed.config
    return config.root.fact(*keys) if config else Fact()


def _deepspeed(conditions: Conditions, run: Run) -> None:
    conditions.require(run.sharding, "the run uses DeepSpeed", lambda sharding: sharding.startswith("zero"))


def _deepspeed_argument(conditions: Conditions, run: Run) -> None:
    _deepspeed(conditions, run)
    if run.deepspeed.config and run.deepspeed.config.from_accelerate:
        conditions.add(Truth.MAYBE, unknown="whether it also fails where accelerate's launcher selects DeepSpeed")


def _imports_deepspeed(conditions: Conditions, run: Run) -> None:
    if (
        run.uses("import:deepspeed").holds is Truth.YES
        or run.sharding.test(lambda s: s.startswith("zero")) < Truth.MAYBE
    ):
        conditions.require(run.uses("import:deepspeed"), "DeepSpeed is imported")
    else:
        _deepspeed(conditions, run)


def _imports_peft(conditions: Conditions, run: Run) -> None:
    """Trainer imports it wherever it is installed."""
    by_trainer = run.driver.map(lambda driver: driver == "trainer")
    conditions.require(max(run.uses("import:peft"), by_trainer, key=lambda fact: fact.holds), "peft is imported")


def _accumulation(conditions: Conditions, run: Run) -> None:
    configured = _setting(run, ACCUMULATION)
    steps = configured if whole(configured) else run.arguments[ACCUMULATION]
    conditions.assume(steps, "gradients are accumulated", lambda value: numeric(value) != 1)


def _fractional_prefetch(conditions: Conditions, run: Run) -> None:
    prefetch = _setting(run, ZERO, "stage3_prefetch_bucket_size")
    conditions.require(prefetch, "this becomes 0.9 times the hidden size squared", lambda value: value == "auto")
    conditions.assume(run.model.hidden_size, "the hidden size gives a fraction", lambda size: 0.9 * size * size % 1)


def _trainers_optimizer(conditions: Conditions, run: Run) -> None:
    """Trainer builds the optimizer and its scheduler, and DeepSpeed gets that very optimizer."""
    config = run.deepspeed.config
    if config is None:
        conditions.add(Truth.NO)
        return
    replaced = max(has_block(config, "optimizer"), has_block(config, "scheduler"), offloads_optimizer(config).holds)
    conditions.add(replaced.negated, unknown="whether the DeepSpeed config brings its own optimizer or scheduler")
    conditions.assume(run.optimizer, "Trainer builds the optimizer", lambda name: name == "none")


def _zero_warmup(conditions: Conditions, run: Run) -> None:
    steps = _setting(run, "scheduler", "params", "warmup_num_steps")
    conditions.require(steps, "the warm-up follows the trainer's", lambda value: value == "auto")
    conditions.require(_setting(run, "scheduler", "type"), "it needs a warm-up", lambda name: "Warmup" in str(name))
    conditions.require(run.arguments["warmup_steps"].map(numeric), "the trainer has no warm-up", not_)
    if run.versions["transformers"].at_least("5.15") is not Truth.YES:
        conditions.assume(run.arguments["warmup_ratio"].map(numeric), "there is no warm-up ratio", not_)


def _offloaded_bitsandbytes(conditions: Conditions, run: Run) -> None:
    config = run.deepspeed.config
    prepared = config is not None and config.loader in ("trainer", "accelerate") and not config.root.get("optimizer")
    conditions.require(offloads_optimizer(config) if config and prepared else Fact(), "the optimizer is offloaded")
    own = run.optimizer.map(lambda name: name.startswith("bitsandbytes."))
    named = run.arguments["optim"].map(lambda name: any(part in str(name) for part in BITSANDBYTES_OPTIMS))
    conditions.require(max(own, named, key=lambda fact: fact.holds), "it comes from bitsandbytes")


def _wrapper_shares_hook(conditions: Conditions, run: Run) -> None:
    conditions.require(run.checkpointing.wrapper_shares_hook, "a wrapper is put around a module")
    trainer = run.trainer.value
    is_plain = trainer in ("Trainer", "Seq2SeqTrainer") or (
        trainer == "SFTTrainer" and run.versions["trl"].below("1.0") is Truth.YES
    )
    changed = max(run.arguments[name].holds for name in ("eval_on_start", "use_liger_kernel")) >= Truth.MAYBE
    if changed or not (is_plain or run.driver.is_("deepspeed", "accelerate") is Truth.YES):
        conditions.doubt("whether the trainer first runs that module without gradients, or bypasses it")


def _one_of(fact: Callable[[Run], Fact[object]], part: str, *values: object) -> Trigger:
    return lambda conditions, run: conditions.require(fact(run), part, lambda value: value in values)


def _feature(name: str, part: str) -> Trigger:
    return lambda conditions, run: conditions.require(run.uses(name), part)


TRIGGERS: dict[str, Trigger] = {
    "accumulate-context": _feature("accumulate", "the step runs under `accumulate`"),
    "accumulation": _accumulation,
    "deepspeed": _deepspeed,
    "deepspeed-argument": _deepspeed_argument,
    "empty-parameter-group": _one_of(lambda run: run.model.trains_undecayed, "no bias or norm is trainable", False),
    "flash-attention-2": _one_of(lambda run: run.model.attention, "flash attention is on", "flash_attention_2"),
    "fractional-prefetch": _fractional_prefetch,
    "half-precision": _one_of(lambda run: run.precision, "training is in half precision", *HALF),
    "imports-deepspeed": _imports_deepspeed,
    "imports-peft": _imports_peft,
    "imports-setfit": _feature("import:setfit", "SetFit is imported"),
    "imports-unsloth": _feature("import:unsloth", "Unsloth is imported"),
    "late-accelerator": _feature("late-accelerator", "a bare `Accelerator()` is built"),
    "offloaded-bitsandbytes-optimizer": _offloaded_bitsandbytes,
    "own-loop": _one_of(lambda run: run.driver, "accelerate runs the training", "accelerate"),
    "partitioned-gradients": _one_of(lambda run: run.sharding, "ZeRO partitions the gradients", "zero2", "zero3"),
    "ppo-or-rloo": _one_of(
        lambda run: run.trainer.map(lambda name: name.rpartition(".")[2]),
        "this trainer builds a bare `Accelerator()`",
        "PPOTrainer",
        "RLOOTrainer",
    ),
    "qwen2.5-vl": _one_of(lambda run: run.model.model_type, "the model is Qwen2.5-VL", "qwen2_5_vl"),
    "several-processes": lambda conditions, run: conditions.assume(
        run.processes, "there are several processes", lambda count: count > 1
    ),
    "trainer": _one_of(lambda run: run.driver, "Trainer runs the training", "trainer"),
    "trainers-optimizer": _trainers_optimizer,
    "unpatched-model": lambda conditions, run: conditions.require(run.uses("patched-model"), "", not_),
    "unpatched-no-sync": lambda conditions, run: conditions.require(run.uses("patched-no-sync"), "", not_),
    "wrapper-shares-hook": _wrapper_shares_hook,
    "zero-warmup": _zero_warmup,
    "zero3": under_zero3,
}
