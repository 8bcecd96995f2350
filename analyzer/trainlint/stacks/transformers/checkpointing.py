"""`gradient_checkpointing_enable` and its neighbours. Read in modeling_utils.py and trainer.py, 4.26.0 to 5.27.1."""

from __future__ import annotations

from dataclasses import dataclass, replace

from trainlint.knowledge.signatures import signature
from trainlint.model import Cause, Doubt, Reason, RejectedArgument, Span, Truth
from trainlint.script.containers import Dict
from trainlint.script.functions import Function
from trainlint.script.values import (
    MISSING,
    NONE,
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
    or_else,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import any_of, by_default, citing, doubted, pick, truthy
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.checkpoint import TORCH_KEYWORDS, Checkpointer, Mode, as_switch, refuse
from trainlint.stacks.torch.modules import Module, unwrapped
from trainlint.stacks.transformers.switching import FLAG, TRANSFORMERS, is_modified, switch_on

KWARGS = "gradient_checkpointing_kwargs"
NEW_KWARGS = "activation_checkpointing_kwargs"
ENABLE, NEW_ENABLE = "gradient_checkpointing_enable", "activation_checkpointing_enable"
TRAINERS_KEYS = {"every_n_layers": "5.16", "offload": "5.17"}
"""What Trainer takes out of the kwargs and passes as keywords, and from which release."""
HAS_KWARGS = keys.Key("the last call to enable checkpointing gives kwargs", bool)
ON_BEHALF = Hidden("the setting for which a library is enabling checkpointing")
OWN_MODE = Hidden("the mode that a model's code, which is not on disk, uses whatever it is told")


@dataclass(frozen=True, eq=False)
class Request(Value):
    """Who asks for checkpointing: the switch, and where its kwargs would be written."""

    switch: Value
    place: Span | None
    keys: tuple[str, ...] = (KWARGS, "use_reentrant")
    insists: bool = False
    """It makes the call without asking whether the model supports it."""


@dataclass(frozen=True)
class Enabled:
    """A call in the user's code."""

    span: Span
    model: Module


@dataclass(frozen=True)
class Chosen:
    """A mode that the user wrote."""

    reason: Reason
    reentrant: bool


def enable_for(state: RunState, model: Value, kwargs: Value, request: Request) -> None:
    """Enable checkpointing as a trainer or framework does: through the model's method, which may be overridden."""
    state.note(keys.CHECKPOINTING_ASKED, request.switch)
    state.note(keys.CHECKPOINTING_MODE, mode_from(state, kwargs, request).reentrant)
    with state.ev.within(ON_BEHALF, request):
        state.ev.for_each(model, lambda option: _call_enable(state, option, kwargs, request))


def method_called(state: RunState, model: Value) -> tuple[str, str]:
    """The enable method that a library's call arrives at, and its keyword. The stock new one defers to the old."""
    is_new = isinstance(model, Module) and model.overrides(NEW_ENABLE) and state.at_least("transformers", "5.23")
    return (NEW_ENABLE, NEW_KWARGS) if is_new and is_new.truth() is not False else (ENABLE, KWARGS)


def _call_enable(state: RunState, model: Value, kwargs: Value, request: Request) -> None:
    inner = unwrapped(model)
    method, keyword = method_called(state, inner)
    if isinstance(inner, Module) and inner.cls:
        if isinstance(override := inner.cls.member(method), Function):
            leaves = Const(True, (Reason("the model's own method leaves it off", override.span),))
            state.note(keys.CHECKPOINTING_OVERRIDE, leaves)
        elif request.insists and not inner.exposed and state.ev.find_attribute(inner, method) is MISSING:
            error = f"AttributeError: '{inner.class_name}' object has no attribute '{method}'"
            advice = "define that method, and pass the call on to the model inside; or turn checkpointing off"
            refuse(state, f"{inner.class_name} has no `{method}`", error, advice, request.switch)
            return
    state.ev.call_method(model, method, Call([], {} if is_none(kwargs) else {keyword: kwargs}))


def without_keys(state: RunState, kwargs: Value, *names: str) -> Value:
    def strip(given: Value) -> Value:
        if not isinstance(given, Dict) or given.slots.keys().isdisjoint(names):
            return given
        rest = given.copy(state.ev)
        rest.slots = {key: value for key, value in rest.slots.items() if key not in names}
        return rest

    return each(kwargs, strip)


def as_trainer_passes(state: RunState, kwargs: Value) -> Value:
    """From 5.16, kwargs that are empty without Trainer's own keys count as none."""
    own = [key for key, since in TRAINERS_KEYS.items() if state.since("transformers", since).truth() is not False]
    newer = state.since("transformers", "5.16")
    return each(without_keys(state, kwargs, *own), lambda v: pick(newer, NONE, v) if v.truth() is False else v)


def mode_from(state: RunState, kwargs: Value, request: Request) -> Mode:
    def reentrant(option: Value) -> Value:
        if is_none(option):
            newer = state.since("transformers", "5.0")
            return pick(newer, state.default(False, "transformers"), state.default(True, "transformers"))
        if not isinstance(option, Dict):
            return UNKNOWN
        fallback = by_default(True, "kwargs without use_reentrant leave torch's reentrant default")
        return each(or_else(option.lookup("use_reentrant"), NONE), lambda v: fallback if is_none(v) else as_switch(v))

    written = kwargs["use_reentrant"] if isinstance(kwargs, Dict) else MISSING
    explicit = (
        written is not MISSING and not is_none(written) and (not isinstance(written, Const) or _is_written(written))
    )
    if isinstance(kwargs, Dict) and kwargs.span:
        verifies = constant(kwargs["determinism_check"]) != "none"
        return Mode(each(kwargs, reentrant), explicit, kwargs.span, strays=_strays(kwargs), verifies=verifies)
    return Mode(each(kwargs, reentrant), explicit, request.place, request.keys)


def _strays(kwargs: Dict) -> tuple[Reason, ...]:
    """transformers hands every key to torch, which takes those that it does not know for the block's keywords."""
    names = (str(key) for key, value in kwargs.entries() if key not in TORCH_KEYWORDS and not may_be_missing(value))
    return tuple(Reason(name, kwargs.key_span(name)) for name in names)


def _is_written(value: Const) -> bool:
    return bool(value.reasons) and value.reasons[0].span is not None and not value.reasons[0].is_pin


def remember_choice(state: RunState, value: Value) -> None:
    """Note a mode that the user wrote, so that it can be reported if nothing ends up using it."""
    if isinstance(value, Const) and isinstance(value.value, bool) and _is_written(value):
        state.trace.record(Chosen(value.reasons[0], value.value), value.reasons[0].span)


def enable(model: Module, call: Call, method: str = ENABLE) -> None:
    state, request = model.state, model.ev.contexts[ON_BEHALF]
    keyword = KWARGS if method == ENABLE else NEW_KWARGS
    kwargs = call.get(0, keyword)
    if not isinstance(request, Request):
        path = () if call.args else (keyword, "use_reentrant")
        switch = state.here(True, "checkpointing is enabled here", call.span)
        request = Request(switch, call.span if path else None, path, insists=True)
        if call.span:
            state.trace.record(Enabled(call.span, model), call.span)
    if model[OWN_MODE] is MISSING:  # Code that is not on disk may override the method.
        _check_arguments(state, method, call, kwargs)
    mode = mode_from(state, kwargs, request)
    if mode.explicit:
        remember_choice(state, mode.reentrant)
    state.note(keys.CHECKPOINTING_MODE, mode.reentrant)
    state.note(HAS_KWARGS, Const(not is_none(kwargs)))
    state.note(keys.CHECKPOINTING_EXPLICIT, Const(mode.explicit))
    function = Checkpointer(state, _in_effect(model, mode), request.switch)
    switch_on(model, TRANSFORMERS, function, request.switch, request.insists)


def _check_arguments(state: RunState, method: str, call: Call, kwargs: Value) -> None:
    key = f"transformers.{method}"
    table = signature(key, state.ev.process.versions)
    if not table or not call.span or is_modified(state, TRANSFORMERS):
        return
    for name, value in call.keywords.items():
        rejected = table.rejects(name)
        if rejected.holds >= Truth.MAYBE and not may_be_missing(value) and (span := call.keyword_span(name)):
            advice = (
                f'pass `{table.positional[0]}={{"{name}": ...}}`' if name in TORCH_KEYWORDS and table.positional else ""
            )
            argument = RejectedArgument(name, span, f"{method}()", rejected, "transformers", table.names, (key,))
            state.attempt(replace(argument, advice=advice), span)
    given = state.here(True, "it is called here", call.span)
    if table.version.exact and not table.gap(KWARGS) and len(call.args) > len(table.positional):
        error = f"TypeError: {method}() takes ... positional arguments but {len(call.args) + 1} were given"
        advice = "pass them by keyword" if table.positional else "pass nothing, or install transformers 4.35 or later"
        too_many = citing(given, table.version.cited("takes fewer"))
        refuse(state, f"`{method}` gets too many positional arguments", error, advice, too_many)
    elif isinstance(kwargs, Const) and not is_none(kwargs):
        error = f"TypeError: functools.partial() argument after ** must be a mapping, not {type(kwargs.value).__name__}"
        advice = 'pass a dict, such as `{"use_reentrant": True}`, or nothing'
        refuse(state, f"`{method}` gets {kwargs.value!r} in place of a dict", error, advice, given)


def stock_enable(model: Module) -> Value:
    return Native(lambda call: enable(model, call))


def _in_effect(model: Module, mode: Mode) -> Mode:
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
    return any_of(truthy(module[FLAG]) for module in model.modules() if FLAG in module.slots)
