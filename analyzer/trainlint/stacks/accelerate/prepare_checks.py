"""What `Accelerator.prepare` refuses under DeepSpeed. Read in `_prepare_deepspeed` of accelerate 1.10.1."""

from __future__ import annotations

from trainlint.model import Fact, Reason, Refusal
from trainlint.script.values import FALSE, TRUE, Call, Const, Value, is_none
from trainlint.stacks.core.logic import all_of, negation, test
from trainlint.stacks.core.state import RunState
from trainlint.stacks.deepspeed import zero
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.optim import Optimizer
from trainlint.stacks.torch.schedulers import Scheduler

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_NO_LOADER = Refusal(
    "auto",
    "`prepare` gets no data loader to take it from",
    Fact(),
    "ValueError: When using DeepSpeed, `accelerate.prepare()` requires you to pass at least one of training or "
    "evaluation dataloaders",
    f"pass the data loader to `prepare` as well, or write a number for `{_MICRO_BATCH}`",
    f'fail on the "auto" for `{_MICRO_BATCH}`',
)
_TWO_SCHEDULERS = Refusal(
    "conflict",
    "the scheduler is defined by both the script and the config",
    Fact(),
    "ValueError: You cannot specify a scheduler in the config file and in the code at the same time.",
    "use `accelerate.utils.DummyScheduler`, or remove the config's `scheduler` block",
    "stop at start-up",
)
_NO_SCHEDULER = Refusal(
    "conflict",
    "the scheduler is defined by neither the script nor the config",
    Fact(),
    "ValueError: Either specify a scheduler in the config file or pass in the `lr_scheduler_callable` parameter",
    "add a `scheduler` block to the config, or build a real scheduler",
    "stop at start-up",
)


def check(state: RunState, config: zero.Config, call: Call) -> None:
    if config.doubt:
        return
    prepared = state.here(True, "accelerate prepares the run here", call.span)
    if not call.more_args and all(isinstance(item, Module | Optimizer | Scheduler) for item in call.args):
        state.refuse(_NO_LOADER, all_of(prepared, test(config.get(_MICRO_BATCH), lambda size: size == "auto")))
    configured = _has_block(config, "scheduler")
    for scheduler in (item for item in call.args if isinstance(item, Scheduler)):
        if not scheduler.base.endswith("DummyScheduler"):
            state.refuse(_TWO_SCHEDULERS, all_of(configured, scheduler.built, prepared))
        elif not scheduler.has_callable:
            state.refuse(_NO_SCHEDULER, all_of(scheduler.built, negation(configured), prepared))


def _has_block(config: zero.Config, name: str) -> Value:
    block = config.get(name)
    span = getattr(block, "span", None)
    if block.truth():
        return Const(True, (Reason(f"the config has a {name}", span),)) if span else TRUE
    return FALSE if is_none(block) else block
