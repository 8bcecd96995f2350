"""The first training step: the backward pass, and the facts about the model as it stands then."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import is_

from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    join,
    may_be_missing,
    options,
    or_else,
)
from trainlint.stacks.core.job import Job, library
from trainlint.stacks.core.logic import all_of, any_of, by_default, doubted, negation, test
from trainlint.stacks.torch.checkpoint import Block
from trainlint.stacks.torch.distributed import BYPASSES_DDP, is_distributed
from trainlint.stacks.torch.dtypes import DType
from trainlint.stacks.torch.modules import PART_FROZEN, Module, Wrapper, parameters_in
from trainlint.stacks.torch.tensors import Parameter, Tensor, grad_of, history_of

MAX_PASSAGES_BACK = 3
ORIGIN = Hidden("how a pretrained model was loaded: a Record whose slots are facts of the model")
ADAPTER = Hidden("the adapter that peft added: a Record whose slots are facts of the model")


def backward(job: Job, loss: Value, call: Call) -> Value:
    _pass_gradient(job, loss, call.get(None, "inputs"), call)
    job.ev.milestones += 1
    if job.facts["trains"].truth():
        return NONE
    job.note("trains", job.here(True, "training starts here", call.span))
    job.note("loss_has_grad", grad_of(loss))
    if job.facts["driver"] is MISSING:
        _plain_loop(job)
    return NONE


@library.function("unknown.backward")
def _unknown_backward(job: Job, call: Call, name: str) -> Value:
    """`loss.backward()` on a loss from unmodelled code, or `engine.backward(loss)` on an unmodelled engine."""
    receiver, *arguments = call.args
    if (arguments or not job.called) and job.facts["driver"] is MISSING:
        job.note("driver", Unknown("the training step is run by code that is not modelled"))
        job.note("model", UNKNOWN)
    return backward(job, arguments[0] if arguments else receiver, call)


def _plain_loop(job: Job) -> None:
    job.note("driver", Const("torch"))
    alone = by_default("none", "nothing wraps the model")
    job.note("sharding", job.state("sharding", alone if is_distributed(job).truth() is not None else UNKNOWN))
    job.note("grad_scaler", job.state("grad_scaler"))
    if job.facts[BYPASSES_DDP].truth() and job.called:
        job.note("sharding", Unknown("the forward pass does not go through DDP"))
    full = by_default(DType.fp32, "no autocast")
    job.note("precision", each(job.state("autocast", NONE), lambda dtype: full if is_none(dtype) else dtype))
    learning = [module for module in job.called if any_of(p.grad for p in module.parameters()).truth() is not False]
    describe(job, max(learning, key=lambda module: len(module.parameters()), default=UNKNOWN))


def _pass_gradient(job: Job, outputs: Value, targets: Value, call: Call) -> None:
    """Note what a backward pass from `outputs` does to the checkpointed blocks. `targets` restricts it."""
    history = history_of(outputs)
    blocks = [block for block in job.facts.slots if isinstance(block, Block) and block in history]
    # Of a loss that was not followed, all that is known is which blocks ran before it.
    presumed = isinstance(outputs, Unknown)
    blocks, job.since_backward = job.since_backward if presumed else blocks, []
    for block in blocks:
        repeats = _repeats(job, block, frozenset(blocks), call)
        if presumed or may_be_missing(job.facts[block]):
            repeats = all_of(repeats, join((TRUE, FALSE), "it is not known which forward passes the loss comes from"))
        job.flag((block.use, "repeated"), repeats)
        job.flag((block.use, "partial_backward"), FALSE if is_none(targets) else _reaches(job, block, targets, call))


def _repeats(job: Job, block: Block, in_graph: frozenset[Block], call: Call) -> Value:
    """Whether an earlier passage through the block's module is part of the same graph."""
    twice = job.here(True, "a block runs twice for this backward pass", call.span)

    def search(earlier: Value, depth: int) -> Value:
        if not isinstance(earlier, Block) or not depth:
            return FALSE
        if earlier not in in_graph:
            return each(earlier.previous, lambda before: search(before, depth - 1))
        # Within one pass, a sampled layer may have stood for two different ones.
        sampled = any(module.stands_for_several for module in block.modules)
        distinct = earlier.outermost_call != block.outermost_call or not sampled
        return twice if distinct else UNKNOWN

    return each(block.previous, lambda earlier: search(earlier, MAX_PASSAGES_BACK))


def _reaches(job: Job, block: Block, targets: Value, call: Call) -> Value:
    passes = job.here(True, "this asks for some gradients only", call.span)
    wanted = [targets] if isinstance(targets, Tensor) else job.ev.elements(targets).items
    inside = block.parameters()
    if any(target in block.inputs or target in inside for target in wanted):
        return passes
    known = list(parameters_in(job.ev, targets))
    if known and all(isinstance(target, Parameter) for target in known):
        return FALSE
    is_unseen = any(isinstance(target, Unknown) for target in (targets, *wanted))
    return doubted(passes, "what the gradient is taken with respect to is not known") if is_unseen else UNKNOWN


def describe(job: Job, model: Value) -> None:
    """Note the facts about the model that is trained."""
    job.ev.for_each(model, lambda option: _describe(job, option))


def _describe(job: Job, model: Value) -> None:
    while isinstance(model, Wrapper) and model.holds == "module":
        model = model.inner
    if not isinstance(model, Module):
        job.note("model", UNKNOWN)
        return
    job.trained = model
    job.note("model", TRUE)
    modules, parameters = model.modules(), model.parameters()
    opaque = not parameters or any(
        isinstance(module, Wrapper) and isinstance(module.inner, Unknown) for module in modules
    )
    for name, default in (("adapter", "none"), ("quantization", "none"), ("attention", "default")):
        job.note(f"model.{name}", UNKNOWN if opaque else by_default(default, f"no {name} is chosen"))
    for slot in (ORIGIN, ADAPTER):
        for record in options(model.find(slot)):
            for name, value in getattr(record, "slots", {}).items():
                job.note(f"model.{name}", value)
    adapters = [parameter["dtype"] for parameter in parameters if parameter.kind == "adapter"]
    weights = [parameter["dtype"] for parameter in parameters if parameter.kind != "adapter"]
    job.note("model.adapter_dtype", job.merged(adapters))
    job.note("model.dtype", weights[0] if weights else UNKNOWN)
    job.note("model.own_classes", Const(frozenset(module.class_name for module in modules if module.cls)))
    job.note(
        "model.stock",
        Const(any(not module.cls and not module.base.startswith(("torch", "peft")) for module in modules)),
    )
    job.note("model.has_config", _has_config(job, model))
    job.note("zero_init", job.state("model.zero_init", Const(any(parameter.partitioned for parameter in parameters))))
    unseen = [Unknown("part of the model is not in the files")] if opaque else []
    frozen = (negation(parameter.grad) for parameter in parameters if parameter.grad is not TRUE)
    job.note("model.frozen", any_of([*frozen, or_else(model.find(PART_FROZEN), FALSE), *unseen]))
    _describe_trainable(job, _optimised(job, parameters), unseen)


def _has_config(job: Job, model: Module) -> Value:
    config = job.ev.find_attribute(model, "config")
    if any(isinstance(option, Unknown) for option in options(config)):
        return UNKNOWN
    return each(config, lambda option: FALSE if option is MISSING else TRUE)


def _optimised(job: Job, parameters: list[Parameter]) -> Sequence[Value]:
    """The parameters that an optimizer steps: those given to the script's own, or else all."""
    return [parameter for given in job.optimizers for parameter in given] or parameters


def _describe_trainable(job: Job, parameters: Sequence[Value], unseen: list[Unknown]) -> None:
    known = [parameter for parameter in parameters if isinstance(parameter, Parameter)]
    unseen = unseen if len(known) == len(parameters) else [UNKNOWN]
    # Of several models in a plain loop, an optimizer that is not followed may step any.
    is_guess = not job.optimizers and constant(job.facts["driver"]) == "torch" and len(job.built) > 1
    # Most parameters share their values, so each pair is judged once. A set would cite tied pairs in any order.
    pairs = dict.fromkeys((parameter["dtype"], parameter.grad) for parameter in known if not parameter.quantized)
    ordered = sorted(pairs, key=lambda pair: str(constant(pair[0])) + str(pair[1].truth()))
    for half in (DType.fp16, DType.bf16):
        found = (all_of(test(dtype, partial(is_, half)), grad) for dtype, grad in ordered)
        trainable = any_of([*found, *unseen])
        job.note(
            f"model.trainable_{half.name}", doubted(trainable, "the optimizer is not known") if is_guess else trainable
        )
    undecayed = (parameter.grad for parameter in known if parameter.kind == "norm")
    job.note("model.trains_undecayed", any_of([*undecayed, job.state("model.trains_bias"), *unseen]))
