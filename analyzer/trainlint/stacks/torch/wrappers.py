"""Checkpointing that is put on a model's modules from outside, and the policies that choose those modules."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from trainlint.model import Reason
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Partial
from trainlint.script.objects import Class, instance_of
from trainlint.script.values import (
    FALSE,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Hidden,
    Items,
    Native,
    Unknown,
    Value,
    derived,
    each,
    is_none,
    options,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import all_of, any_of, by_default, truthy
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.checkpoint import UNSEEN, Mode, Use, refuse, run_block, verifies
from trainlint.stacks.torch.layers import Container
from trainlint.stacks.torch.modules import Module, Wrapper
from trainlint.stacks.torch.tensors import grad_of, open_block

FORWARDS_ATTRIBUTES = Hidden("the module is, or stands for, a wrapper that looks up what it lacks in the one inside")
Choice = Callable[[Module], Value]
PEFT_WRAP_POLICY = External("peft.fsdp_auto_wrap_policy")
_BLOCK_NAMES = ("Layer", "Block")


class ActivationWrapper(Wrapper):
    """What `checkpoint_wrapper` and `offload_wrapper` make."""

    holds = "_checkpoint_wrapped_module"
    through: Value | None = None
    """The checkpoint function, which is given the module and its arguments."""

    def call_forward(self, call: Call) -> Value:
        if self.through:
            return self.ev.call(self.through, call.with_args([self.inner, *call.args]))
        return super().call_forward(call)

    def is_instance(self, class_name: str) -> bool | None:
        short = class_name.rpartition(".")[2]
        return short in ("Module", "ActivationWrapper", "CheckpointWrapper" if self.through else "OffloadWrapper")

    def item(self, ev: Evaluator, key: Value) -> Value:
        return ev.item(self.inner, key)

    def elements(self, ev: Evaluator) -> Items:
        return ev.elements(self.inner)


def _wrapped(state: RunState, module: Value, through: Value | None, cause: Value) -> Value:
    wrapper = ActivationWrapper(state, "torch.distributed.CheckpointWrapper")
    wrapper.through = through
    if not any("CheckpointWrapper." in name for name in state.ev.patches.slots):
        wrapper.slots[FORWARDS_ATTRIBUTES] = cause
    return wrapper.wrap(module)


def _through_torch(state: RunState, use: Use, switch: Value) -> Value:
    return Native(lambda call: run_block(state, use, call.args[0], call.with_args(call.args[1:]), switch))


def _wrapper_mode(state: RunState, call: Call) -> Mode:
    def reentrant(chosen: Value) -> Value:
        if isinstance(chosen, External):
            return Const(not chosen.name.endswith("NO_REENTRANT"), (Reason("set here", call.span),))
        is_default = is_none(chosen) and state.since("torch", "2.1").truth() is not False
        return by_default(False, "the default of torch's checkpoint wrapper") if is_default else UNKNOWN

    given = call.get(1, "checkpoint_impl")
    return Mode(each(given, reentrant), not is_none(given), verifies=verifies(call))


@library.function("torch:checkpoint_wrapper", "torch:offload_wrapper")
def _wrap(state: RunState, call: Call, name: str) -> Value:
    switch = state.here(True, "the layer is wrapped here", call.span)
    if name.endswith("offload_wrapper"):
        return _wrapped(state, call.get(0, "module"), None, switch)
    own = {k: v for k, v in call.keywords.items() if k not in ("module", "checkpoint_impl", "checkpoint_fn")}
    bound = Call([], own, call.site, False, call.more_keywords, call.keyword_spans)
    usual = _through_torch(state, Use("wrapper", call.span, _wrapper_mode(state, call)), switch)

    def through(function: Value) -> Value:
        return usual if is_none(function) else Native(partial(_call_at, state, Partial(function, bound), call))

    state.note(UNSEEN, Unknown("no module that the checkpoint wrapper is put on was seen to run"))
    return _wrapped(state, call.get(0, "module"), each(call.get(2, "checkpoint_fn"), through), switch)


def _call_at(state: RunState, function: Value, wrapping: Call, call: Call) -> Value:
    """Call the user's own `checkpoint_fn`. How it gets the module's keywords depends on the mode, so they are bound."""
    module, *arguments = call.args
    bound = Partial(module, Call([], call.keywords, more_keywords=call.more_keywords))
    by_keyword = any(value.truth() is None for value in call.keywords.values())
    return state.ev.call(
        function, Call([bound, *arguments], site=wrapping.site, more_args=call.more_args or by_keyword)
    )


@library.function(r"^torch\.distributed\._composable\.(checkpoint_activation\.)?checkpoint$")
def _composable(state: RunState, call: Call, name: str) -> Value:
    """It adds hooks to the module, and no wrapper. Read in torch 2.13.0."""
    ev, switch = state.ev, state.here(True, "the layer is checkpointed here", call.span)
    reentrant = truthy(call.get(None, "use_reentrant"))
    refuse(
        state,
        "torch's composable checkpoint has no reentrant mode",
        "NotImplementedError: use_reentrant=True is not supported in composable checkpoint.",
        "call `torch.utils.checkpoint.checkpoint` in the model's `forward` instead",
        all_of(reentrant, state.since("torch", "2.13")),
    )
    is_read = reentrant.truth() is False and state.since("torch", "2.1").truth() is not False
    mode = by_default(False, "torch's composable checkpoint always is") if is_read else UNKNOWN
    use = Use("wrapper", call.span, Mode(mode, verifies=verifies(call)))

    def hook(module: Value) -> None:
        if not isinstance(module, Module):
            return state.note(UNSEEN, Unknown("which module is checkpointed is not known"))
        forward = ev.attribute(module, "forward")

        def inside(given: Call) -> Value:
            if block := open_block(state):
                block.modules.append(module)
            return ev.call(forward, given)

        return ev.write(module, "forward", Native(lambda given: run_block(state, use, Native(inside), given, switch)))

    ev.for_each(call.get(0, "module"), hook)
    return call.get(0, "module")


@library.function("torch:ModuleWrapPolicy")
def _by_class(state: RunState, call: Call, name: str) -> Value:
    bound = Call([], {"transformer_layer_cls": call.get(0, "module_classes")})
    return Partial(External("torch.distributed.fsdp.wrap.transformer_auto_wrap_policy"), bound)


@library.function("torch:transformer_auto_wrap_policy", "torch:lambda_auto_wrap_policy")
def _policy(state: RunState, call: Call, name: str) -> Value:
    if call.get(1, "recurse").truth():
        return TRUE
    module = call.get(0, "module")
    if "lambda" in name:
        return state.ev.call(call.get(3, "lambda_fn"), Call([module]))
    classes = state.ev.elements(call.get(3, "transformer_layer_cls"))
    is_one = instance_of(module, classes)
    if is_one is None and isinstance(module, Module) and classes.exact:
        names = [one.name if isinstance(one, External | Class) else "" for one in classes.items]
        return UNKNOWN if _may_be_among(module, names) else FALSE
    return derived(is_one)


def _may_be_among(module: Module, names: Collection[str]) -> bool:
    """The classes of a sketch have other names in truth, but only its layers are anyone's blocks."""
    is_sketched = not module.cls and module.base.startswith("transformers.")
    return not is_sketched or is_stock_layer(module) or not all(name.endswith(_BLOCK_NAMES) for name in names)


def named_classes(names: Collection[str] | None) -> Choice:
    """As accelerate and peft look a model's classes up by name. With no `names`, the model's own list is not known."""

    def chosen(module: Module) -> Value:
        if not names:
            return TRUE if is_stock_layer(module) else UNKNOWN if module.cls else FALSE
        if module.class_name in names or (is_stock_layer(module) and any(n.endswith(_BLOCK_NAMES) for n in names)):
            return TRUE
        if module.cls:
            return Const(any(getattr(base, "name", "").rpartition(".")[2] in names for base in module.cls.mro))
        return UNKNOWN if not module.base.startswith(("torch.", "peft.")) and _may_be_among(module, names) else FALSE

    return chosen


def with_adapters(blocks: Choice) -> Choice:
    """peft's policy also makes a unit of each layer that trains and has no module inside it."""
    return lambda module: any_of((blocks(module), FALSE if module.modules()[1:] else grad_of(module["weight"])))


def chosen_by(state: RunState, policy: Value) -> Choice:
    """Whether one of FSDP's `auto_wrap_policy` values wraps a module."""
    if policy == PEFT_WRAP_POLICY:
        return with_adapters(named_classes(None))
    fixed = {"recurse": FALSE, "nonwrapped_numel": SOMETHING}
    return lambda module: truthy(state.ev.call(policy, Call([], {"module": module, **fixed})))


def is_stock_layer(module: Module) -> bool:
    return module.base.startswith("transformers.") and module.base.endswith("DecoderLayer")


@library.function("torch:apply_activation_checkpointing")
def _apply(state: RunState, call: Call, name: str) -> None:
    ev = state.ev
    make = call.get(1, "checkpoint_wrapper_fn", External("torch.checkpoint_wrapper"))
    check, policy = call.get(2, "check_fn"), call.get(3, "auto_wrap_policy")

    def chosen(module: Module) -> Value:
        if not is_none(policy):
            return chosen_by(state, policy)(module)
        return TRUE if is_none(check) else truthy(ev.call(check, Call([module])))

    def wrap(module: Module) -> Value:
        made = ev.call(make, Call([module], site=call.site))
        return module if isinstance(made, Unknown) else made

    _replace_modules(state, call.get(0, "model"), chosen, wrap)


def wrap_layers(state: RunState, model: Value, switch: Value, classes: Collection[str] = ()) -> None:
    """As libraries do it: torch's wrapper goes on each stock layer, and on the project's modules of these classes."""
    mode = Mode(by_default(False, "torch's checkpoint wrapper is non-reentrant"))
    through = _through_torch(state, Use("wrapper", None, mode), switch)
    state.note(keys.CHECKPOINTING_ASKED, switch)
    state.note(keys.CHECKPOINTING_MODE, mode.reentrant)
    _replace_modules(
        state,
        model,
        lambda module: Const(is_stock_layer(module) or module.class_name in classes),
        # They use FSDP, or like Axolotl they patch the wrapper to work under DeepSpeed.
        lambda module: _wrapped(state, module, through, FALSE),
    )


def _replace_modules(state: RunState, model: Value, chosen: Choice, wrap: Callable[[Module], Value]) -> None:
    """Replace each chosen module below the root, children first."""
    ev = state.ev
    state.note(UNSEEN, Unknown("no module that the checkpoint wrapper is put on was seen to run"))

    def replaced(holder: Module, child: Value) -> Value:
        if not isinstance(child, Module) or isinstance(child, Wrapper) or isinstance(holder, ActivationWrapper):
            return child
        choice = chosen(child)
        # A choice that cannot be made for the parts of a stock model most likely means its layers.
        if choice.truth() is None and not (child.cls or is_stock_layer(child)):
            return child
        return ev.when(choice, lambda: wrap(child), lambda: child)

    def visit(root: Value) -> None:
        for holder in reversed(root.modules()) if isinstance(root, Module) else ():
            change = partial(ev.for_each, action=partial(replaced, holder))
            if isinstance(holder, Container):
                old = holder.layers.contents
                holder.layers.replace(ev, Items(tuple(map(change, old.items)), old.sampled, old.length))
            for name, child in Module.children(holder):
                if any(isinstance(option, Module) for option in options(child)) and (new := change(child)) is not child:
                    ev.write(holder, name, new)

    ev.for_each(model, visit)
