"""DeepSpeed's own checkpoint functions, and how ZeRO-3's hooks meet a wrapper around a module."""

from __future__ import annotations

from functools import partial

from trainlint.script.values import (
    FALSE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Native,
    Unknown,
    Value,
    each,
    options,
)
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of, any_of, by_default, negation
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.checkpoint import Mode, Use, checkpointed_here, forwarded, refuse, run_block
from trainlint.stacks.torch.dtypes import NO_GRAD
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import grad_of, open_block
from trainlint.stacks.torch.wrappers import FORWARDS_ATTRIBUTES

SHARES_HOOK = Key("a wrapper's first call runs the backward hook of the module inside it", bool)
_CONFIGURED = Key("`deepspeed.checkpointing.configure` has been called", bool)
HAS_LEAVES = Key("some modules are hooked as a whole, without their children", bool)
_HAS_RUN = Hidden("the module has run since DeepSpeed hooked it")
_MAY_CONFIGURE = ("lightning", "pytorch_lightning", "megatron", "sat")


@library.function("deepspeed:checkpointing.checkpoint", "deepspeed:non_reentrant_checkpoint")
def _checkpoint(state: RunState, call: Call, name: str) -> Value:
    """Read in activation_checkpointing/checkpointing.py up to 0.20.4: only `checkpoint` takes keywords, from 0.19.4."""
    reentrant = "non_reentrant" not in name
    function = name.rpartition(".")[2]
    for keyword in [key for key in call.keywords if key != "function" and call.keywords[key] is call.get(None, key)][
        :1
    ]:
        passed = state.here(True, "it is passed here", call.keyword_span(keyword) or call.span)
        refuse(
            state,
            f"DeepSpeed's `{function}` takes no keywords, and gets `{keyword}`",
            f"TypeError: {function}() got an unexpected keyword argument '{keyword}'",
            "pass the block's arguments by position, and leave out torch's own keywords",
            all_of(passed, negation(state.since("deepspeed", "0.19.4")) if reentrant else TRUE),
        )
    use = Use("deepspeed", call.span, Mode(by_default(reentrant, "DeepSpeed's own checkpoint function")))
    return run_block(state, use, call.get(0, "function"), forwarded(call)[0], checkpointed_here(state, call))


@library.function("deepspeed:checkpointing.configure")
def _configure(state: RunState, call: Call, name: str) -> None:
    state.note(_CONFIGURED, state.here(True, "DeepSpeed's checkpointing is configured here", call.span))


@library.function("deepspeed:checkpointing.is_configured")
def _is_configured(state: RunState, call: Call, name: str) -> Value:
    """The engine never configures it, whatever its config's `activation_checkpointing` block says."""
    elsewhere = state.ev.lost_calls or any(package in state.ev.process.imported for package in _MAY_CONFIGURE)
    return state.get(_CONFIGURED, Unknown("code that is not followed may configure it") if elsewhere else FALSE)


@library.function(r"^deepspeed\.(.*\.)?set_z3_leaf_module\w*$")
def _set_leaves(state: RunState, call: Call, name: str) -> Value:
    state.note(HAS_LEAVES, TRUE)
    return UNKNOWN


def hook_wrappers(state: RunState, model: Value, leaves: Value) -> None:
    """`leaves` is the config's own list of leaf modules."""
    if any_of((state[HAS_LEAVES], leaves)).truth() is not False:
        return
    for root in (option for option in options(model) if isinstance(option, Module)):
        for module in root.modules():
            if FORWARDS_ATTRIBUTES in module.slots:
                module.call_register_forward_pre_hook(Call([Native(partial(_before_forward, module))]))


def _before_forward(module: Module, call: Call) -> None:
    """The hook counts the positional inputs that need a gradient. The inner module's first call makes the counter."""
    state, ev = module.state, module.ev
    block = open_block(state)
    if not ev.contexts[NO_GRAD].truth() and not (block and block.use.mode.reentrant.truth() is not False):
        counted = any_of(map(grad_of, ev.elements(call.get(1)).items))
        uncited = each(counted, lambda option: Const(option.value) if isinstance(option, Const) else option)
        state.flag(SHARES_HOOK, all_of(module[FORWARDS_ATTRIBUTES], negation(module[_HAS_RUN]), uncited))
    ev.write(module, _HAS_RUN, TRUE)
