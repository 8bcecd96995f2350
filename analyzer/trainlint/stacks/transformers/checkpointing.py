"""`gradient_checkpointing_enable` and its neighbours."""

from __future__ import annotations

import re
from dataclasses import dataclass

from trainlint.model import Cause, Doubt, Reason, RejectedArgument, Span
from trainlint.script.containers import Dict
from trainlint.script.convert import to_fact
from trainlint.script.functions import Function
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Hidden,
    Native,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    may_be_missing,
    options,
    or_else,
    present,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import own_copy
from trainlint.stacks.core.logic import by_default, doubted, negation, pick, truthy
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.checkpoint import Checkpointer, Mode
from trainlint.stacks.torch.modules import Module, unwrapped

KWARGS = "gradient_checkpointing_kwargs"
_MISSPELT = re.compile(r"re.?e?ntr", re.IGNORECASE)
ON_BEHALF = Hidden("the setting for which a library is enabling checkpointing")
OWN_MODE = Hidden("the mode that a model's code, which is not on disk, uses whatever it is told")


@dataclass(frozen=True, eq=False)
class Request(Value):
    """Who asks for checkpointing: the switch, and where its kwargs would be written."""

    switch: Value
    place: Span | None
    keys: tuple[str, ...] = (KWARGS, "use_reentrant")


@dataclass(frozen=True)
class Enabled:
    """A call in the user's code."""

    span: Span


@dataclass(frozen=True)
class Chosen:
    """A mode that the user wrote."""

    reason: Reason
    reentrant: bool


def enable_for(state: RunState, model: Value, kwargs: Value, request: Request) -> None:
    """Enable checkpointing as a trainer or framework does: through the model's method, which may be overridden."""
    state.note(keys.CHECKPOINTING_ASKED, request.switch)
    state.note(keys.CHECKPOINTING_MODE, mode_from(state, kwargs, request).reentrant)
    for option in options(model):
        inner = unwrapped(option)
        override = (
            inner.cls.member("gradient_checkpointing_enable") if isinstance(inner, Module) and inner.cls else MISSING
        )
        if isinstance(override, Function):
            state.note(
                keys.CHECKPOINTING_OVERRIDE,
                Const(True, (Reason("the model's own method leaves it off", override.span),)),
            )
    with state.ev.within(ON_BEHALF, request):
        state.ev.call_method(
            model, "gradient_checkpointing_enable", Call([], {} if is_none(kwargs) else {KWARGS: kwargs})
        )


def mode_from(state: RunState, kwargs: Value, request: Request) -> Mode:
    def reentrant(option: Value) -> Value:
        if is_none(option):
            newer = state.since("transformers", "5.0")
            return pick(newer, state.default(False, "transformers"), state.default(True, "transformers"))
        if not isinstance(option, Dict):
            return UNKNOWN
        fallback = by_default(True, "kwargs without use_reentrant leave torch's reentrant default")
        return each(or_else(option.lookup("use_reentrant"), NONE), lambda v: fallback if is_none(v) else truthy(v))

    written = kwargs["use_reentrant"] if isinstance(kwargs, Dict) else MISSING
    explicit = (
        written is not MISSING and not is_none(written) and (not isinstance(written, Const) or _is_written(written))
    )
    if isinstance(kwargs, Dict) and kwargs.span:
        verifies = constant(kwargs["determinism_check"]) != "none"
        return Mode(each(kwargs, reentrant), explicit, kwargs.span, strays=_strays(kwargs), verifies=verifies)
    return Mode(each(kwargs, reentrant), explicit, request.place, request.keys)


def _strays(kwargs: Dict) -> tuple[Reason, ...]:
    """Near misses of `use_reentrant`. transformers hands them to torch, which takes them for the block's keywords."""
    keys = (str(key) for key, value in kwargs.entries() if key != "use_reentrant" and not may_be_missing(value))
    return tuple(Reason(key, kwargs.key_span(key)) for key in keys if _MISSPELT.search(key))


def _is_written(value: Const) -> bool:
    return bool(value.reasons) and value.reasons[0].span is not None and not value.reasons[0].is_pin


def remember_choice(state: RunState, value: Value) -> None:
    """Note a mode that the user wrote, so that it can be reported if nothing ends up using it."""
    if isinstance(value, Const) and isinstance(value.value, bool) and _is_written(value):
        state.trace.record(Chosen(value.reasons[0], value.value), value.reasons[0].span)


def enable(model: Module, call: Call) -> None:
    state, ev = model.state, model.ev
    request = ev.contexts[ON_BEHALF]
    if not isinstance(request, Request):
        path = () if call.args else (next(iter(call.keywords), KWARGS), "use_reentrant")
        request = Request(
            state.here(True, "checkpointing is enabled here", call.span), call.span if path else None, path
        )
        if call.span:
            state.trace.record(Enabled(call.span), call.span)
        _check_keywords(state, call)
    kwargs = call.get(
        0, "activation_checkpointing_kwargs" if "activation_checkpointing_kwargs" in call.keywords else KWARGS
    )
    mode = mode_from(state, kwargs, request)
    if mode.explicit:
        remember_choice(state, mode.reentrant)
    state.note(keys.CHECKPOINTING_ASKED, request.switch)
    state.note(keys.CHECKPOINTING_MODE, mode.reentrant)
    state.note(keys.CHECKPOINTING_EXPLICIT, Const(mode.explicit))
    _switch(model, request.switch, mode)


def _check_keywords(state: RunState, call: Call) -> None:
    """Read in modeling_utils.py: the method has no parameter up to 4.34.1, and takes `**kwargs` in 5.27.1."""
    for name, first_accepted, advice in (
        (KWARGS, "4.35", "install transformers 4.35 or later"),
        ("use_reentrant", "5.0", f'pass `{KWARGS}={{"use_reentrant": ...}}`'),
    ):
        refuses = negation(state.since("transformers", first_accepted))
        if refuses.truth() and (span := call.keyword_span(name)) and not own_copy(state.ev.process, "transformers"):
            receiver = "gradient_checkpointing_enable()"
            state.attempt(RejectedArgument(name, span, receiver, to_fact(refuses, bool), advice=advice), span)


def stock_enable(model: Module) -> Value:
    return Native(lambda call: enable(model, call))


def set_function(model: Module, call: Call) -> None:
    """`_set_gradient_checkpointing` as it is from 4.35, called by the script itself."""
    state, function = model.state, call.get(1, "gradient_checkpointing_func")
    if not call.get(0, "enable", TRUE).truth():
        return disable(model)
    switch = state.here(True, "checkpointing is enabled here", call.span)
    mode = Mode(
        by_default(True, "torch's checkpoint is called without use_reentrant") if is_none(function) else UNKNOWN
    )
    state.note(keys.CHECKPOINTING_ASKED, switch)
    state.note(keys.CHECKPOINTING_MODE, mode.reentrant)
    _switch(model, switch, mode)
    for module in () if is_none(function) else model.modules():
        if "_gradient_checkpointing_func" in module.slots:
            state.ev.write(module, "_gradient_checkpointing_func", function)
    return None


def disable(model: Module) -> None:
    model.state.note(keys.CHECKPOINTING_ASKED, FALSE)
    _switch(model, FALSE, Mode(UNKNOWN))


def _switch(model: Module, switch: Value, mode: Mode) -> None:
    ev = model.ev
    on = Const(switch is not FALSE, reasons_of(switch))
    own_hook = present(model.cls.member("_set_gradient_checkpointing")) if model.cls else MISSING
    if isinstance(own_hook, Function) and "value" in own_hook.parameters():
        # The old format: the model sets its own flags, and never sees the kwargs.
        for module in model.modules():
            if module.cls or "gradient_checkpointing" in module.slots:
                ev.call(own_hook, Call([model, module], {"value": on}))
    for module in model.modules():
        if "gradient_checkpointing" in module.slots or (module.cls and module.overrides("gradient_checkpointing")):
            if not (isinstance(own_hook, Function) and "value" in own_hook.parameters()):
                ev.write(module, "gradient_checkpointing", on)
            ev.write(module, "_gradient_checkpointing_func", Checkpointer(model.state, _effective(model, mode), switch))


def _effective(model: Module, mode: Mode) -> Mode:
    if any(name.endswith(".checkpoint") for name in model.ev.patches.slots):
        return Mode(Unknown("the script replaces torch's checkpoint function"))
    own = model[OWN_MODE]
    if isinstance(own, Mode):
        return own
    if own is MISSING:
        return mode
    why = Doubt("the model's own code is not on disk, and may choose the mode itself", Cause.MODEL)
    return Mode(doubted(mode.reentrant, why), mode.explicit, mode.place, mode.keys)


def is_on(model: Module) -> Value:
    flags = [module["gradient_checkpointing"] for module in model.modules() if "gradient_checkpointing" in module.slots]
    return next((truthy(flag) for flag in flags if flag.truth() is not False), FALSE)
