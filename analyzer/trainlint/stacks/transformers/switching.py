"""How transformers and diffusers switch a model's checkpointing: `_set_gradient_checkpointing` sets flags on modules.

In its old format that method gets each module and `value`; in the new one it gets `enable` and the checkpoint function.
Read in modeling_utils.py of transformers 4.26.0 to 5.27.1, and of diffusers 0.21.4, 0.32.2, 0.33.0 and 0.43.0.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from trainlint.model import Reason, RejectedArgument, Span
from trainlint.script.convert import to_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Function, Partial
from trainlint.script.objects import Class
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    TRUE,
    Call,
    Const,
    External,
    Hidden,
    Native,
    Unknown,
    Value,
    is_none,
    options,
    or_else,
    present,
    reasons_of,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import own_copy
from trainlint.stacks.core.logic import all_of, any_of, by_default, citing, negation
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.checkpoint import UNSEEN, Checkpointer, Mode, refuse
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import Number, open_block

FLAG, FUNCTION, SETTER = "gradient_checkpointing", "_gradient_checkpointing_func", "_set_gradient_checkpointing"
NO_FUNCTION = Hidden("the old format has switched this module on, and so has given it no checkpoint function")
_INSISTS = Hidden("whether a model that cannot be switched on fails the run")
_CACHES = ("use_cache", "past_key_value", "past_key_values", "layer_past")
_PLAIN_MIXINS = (".Module", ".GenerationMixin", ".ConfigMixin", ".PeftAdapterMixin", ".FromOriginalModelMixin")


@dataclass(frozen=True)
class Convention:
    library: str
    base: str
    """The class that models derive from, which supports no checkpointing by itself."""
    permission: str
    new_format: str
    """The first release that calls the method in the new format."""
    old_format_too: str | None = None
    """The first release that still calls it in the old one, if it has the parameter `value`."""
    every_n_layers: str | None = None


TRANSFORMERS = Convention("transformers", "PreTrainedModel", "supports_gradient_checkpointing", "4.35", "4.36", "5.16")
DIFFUSERS = Convention("diffusers", "ModelMixin", "_supports_gradient_checkpointing", "0.33")


def is_modified(state: RunState, convention: Convention) -> bool:
    """Whether the library may differ from its releases."""
    is_patched = any(f".{convention.base}." in name for name in state.ev.patches.slots)
    return is_patched or "unsloth" in state.ev.process.imported or bool(own_copy(state.ev.process, convention.library))


def _is_all_in_view(module: Module, convention: Convention) -> bool:
    """Whether what the project's classes and the library's base do not give it is certainly absent."""
    lineage = module.cls.mro if module.cls else []
    plain = (f".{convention.base}", *_PLAIN_MIXINS)
    known = all(isinstance(one, Class) or (isinstance(one, External) and one.name.endswith(plain)) for one in lineage)
    return bool(lineage) and known and OPEN not in module.slots and not is_modified(module.state, convention)


def inherited_permission(model: Module, convention: Convention) -> Value:
    """Most stock architectures support checkpointing, and a class that derives from one is taken to."""
    return FALSE if _is_all_in_view(model, convention) else TRUE


def switch_on(model: Module, convention: Convention, function: Value, switch: Value, insists: bool = True) -> None:
    """What the enable method does once it has made the checkpoint `function`."""
    state, name = model.state, model.class_name
    if model.cls and model.ev.attribute(model, convention.permission).truth() is False:
        if not insists:
            return
        if not model.exposed:
            refuse(
                state,
                f"{name} does not support gradient checkpointing",
                f"ValueError: {name} does not support gradient checkpointing.",
                f"turn checkpointing off; or set `{convention.permission} = True` if its layers checkpoint",
                citing(switch, Reason(f"`{convention.permission}` is not true for this class", _header(model))),
            )
    state.note(keys.CHECKPOINTING_ASKED, switch)
    with state.ev.within(_INSISTS, Const(insists)):
        _call_setter(model, convention, Const(True, reasons_of(switch)), function, insists)


def switch_off(model: Module, convention: Convention) -> None:
    model.state.note(keys.CHECKPOINTING_ASKED, FALSE)
    _call_setter(model, convention, FALSE, NONE, checked=False)


def _header(model: Module) -> Span | None:
    span = model.cls.site.span if model.cls else None
    return span and replace(span, end_line=span.line, end_column=span.column + len("class"))


def _call_setter(model: Module, convention: Convention, on: Value, function: Value, checked: bool) -> None:
    state, ev = model.state, model.ev
    setter = present(model.cls.member(SETTER)) if model.cls and SETTER not in model.slots else MISSING
    takes_value = isinstance(setter, Function) and "value" in setter.parameters()
    is_old = negation(state.since(convention.library, convention.new_format))
    if takes_value and convention.old_format_too:
        is_old = any_of((is_old, state.since(convention.library, convention.old_format_too)))
    refused = isinstance(setter, Function) and checked and _lacks_keyword(model, convention, setter, is_old, on)
    if setter is MISSING and checked and _is_all_in_view(model, convention):
        error = f"AttributeError: '{model.class_name}' object has no attribute '{SETTER}'"
        advice = f"install {convention.library} {convention.new_format} or later, which defines it"
        refuse(state, f"{model.class_name} lacks `{SETTER}`", error, advice, all_of(on, is_old))
    # Where the release is unknown or wrong, the rest of the run is followed as the method's author meant it.
    by_format = takes_value if refused or is_old.truth() is None else is_old.truth()
    if setter is MISSING or not by_format:
        ev.call_method(
            model, SETTER, Call([], {"enable": on, **({} if is_none(function) else {FUNCTION[1:]: function})})
        )
        return
    for module in model.modules():
        if module.cls or FLAG in module.slots:
            ev.call_method(model, SETTER, Call([module], {"value": on}))
            if checked and not refused and FUNCTION not in module.slots:
                ev.write(
                    module, NO_FUNCTION, Const(True, (Reason("this is the old format", getattr(setter, "span", None)),))
                )


def _lacks_keyword(model: Module, convention: Convention, setter: Function, is_old: Value, on: Value) -> bool:
    state, since = model.state, convention.every_n_layers
    if not setter.parameters() or setter.node.args.kwarg or getattr(setter.node, "decorator_list", None):
        return False
    is_new = negation(is_old)
    passed = {"value": is_old, "enable": is_new, FUNCTION[1:]: is_new}
    passed["every_n_layers"] = all_of(is_new, state.since(convention.library, since)) if since else FALSE
    name = next((name for name, when in passed.items() if when.truth() and name not in setter.parameters()), None)
    if name is None or is_modified(state, convention):
        return False
    advice = {
        "value": f"install {convention.library} {convention.new_format} or later, which this method is written for",
        "every_n_layers": "add `**kwargs` to it",
    }.get(name, f"delete the method: the inherited one sets `{FLAG}` on every module that has it")
    rejected = to_fact(citing(on, state.ev.process.versions[convention.library].cited("passes it")), bool)
    receiver = f"the project's {SETTER}()"
    state.attempt(RejectedArgument(name, setter.span, receiver, rejected, advice=advice, fault="override"), setter.span)
    return True


def set_flags(model: Module, call: Call, convention: Convention) -> None:
    """The inherited `_set_gradient_checkpointing`, in either format."""
    state = model.state
    if isinstance(module := call.get(0, "module"), Module):
        return module.store({FLAG: call.get(1, "value", FALSE)}) if _has_flag(module) else None
    on, function = call.get(0, "enable", TRUE), call.get(1, FUNCTION[1:])
    if call.span and not isinstance(function, Checkpointer):
        on = all_of(state.here(True, "checkpointing is enabled here", call.span), on)
        state.note(keys.CHECKPOINTING_ASKED, on)
    if is_none(function):
        function = Checkpointer(state, Mode(by_default(True, "torch's checkpoint is called without use_reentrant")), on)
    modules = model.modules()
    for module in filter(_has_flag, modules):
        module.store({FLAG: on, FUNCTION: function})
    is_checked = or_else(model.ev.contexts[_INSISTS], TRUE).truth()
    if (
        is_checked
        and not any(map(_has_flag, modules))
        and all(_hides_no_module(module, convention) for module in modules)
    ):
        refuse(
            state,
            f"no module of {model.class_name} has a `{FLAG}` attribute",
            f"ValueError: {model.class_name} is not compatible with gradient checkpointing."
            if convention is TRANSFORMERS
            else f"ValueError: The module {model.class_name} does not support gradient checkpointing.",
            f"set `self.{FLAG} = False` in the module that runs the layers, and have it call `self.{FUNCTION}`",
            all_of(on, state.since(convention.library, convention.new_format)),
        )
    return None


def _has_flag(module: Module) -> bool:
    return FLAG in module.slots or module.overrides(FLAG)


def _hides_no_module(module: Module, convention: Convention) -> bool:
    is_known = _is_all_in_view(module, convention) if module.cls else module.base.startswith("torch.nn.")
    held = (*(child for _, child in module.children()), *(v for k, v in module.slots.items() if isinstance(k, str)))
    is_vague = any(isinstance(one, Unknown) and not isinstance(one, Number) for v in held for one in options(v))
    is_unfilled = not module.cls and module.base.endswith(("List", "Dict", "Sequential")) and not module.children()
    return is_known and not (is_vague or is_unfilled or module.exposed or module.overrides("__getattr__"))


def absent_function(module: Module) -> None:
    """A module that the old format has switched on calls the function of the new one."""
    refuse(
        module.state,
        f"{module.class_name} calls `{FUNCTION}`, which the old format of `{SETTER}` never sets",
        f"AttributeError: '{module.class_name}' object has no attribute '{FUNCTION}'",
        f"delete `{SETTER}`: the inherited one sets both the flag and the function",
        module[NO_FUNCTION],
    )


def function_of(module: Module) -> Value:
    """The checkpoint function of a stock module whose flag is on. Before 4.35 it calls torch's by itself."""
    if FUNCTION in module.slots:
        return present(module[FUNCTION])
    state = module.state
    is_old = state.since("transformers", "4.35").truth() is False
    mode = (
        state.default(True, "transformers") if is_old else Unknown("only the flag is set, and no checkpoint function")
    )
    return Checkpointer(state, Mode(mode), module[FLAG])


class CheckpointingLayer(Module):
    """`GradientCheckpointingLayer`: it checkpoints its own call, and only the positional arguments go through torch."""

    @property
    def exists(self) -> Value:
        """Before 4.52 a project falls back on `nn.Module`, and the stock layers are plain ones."""
        return Const(self.state.since("transformers", "4.52").truth() is not False)

    def construct(self, call: Call) -> Value:
        if self.exists.truth() is not False:
            self.slots[FLAG] = or_else(self.cls.member(FLAG), FALSE) if self.cls else FALSE
        return super().construct(call)

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        run, block = super().invoke, open_block(self.state)
        if FLAG not in self.slots or (block and block.use.kind == "model"):
            return run(ev, call)
        keywords = {name: NONE if name in _CACHES else value for name, value in call.keywords.items()}
        bound = Partial(Native(lambda given: run(ev, given)), Call([], keywords, more_keywords=call.more_keywords))
        inner = Call([bound, *call.args], site=call.site, more_args=call.more_args)
        is_on = all_of(self[FLAG], ev.attribute(self, "training"), self.exists)
        return ev.when(is_on, lambda: ev.call(function_of(self), inner), lambda: run(ev, call))

    def is_instance(self, class_name: str) -> bool | None:
        is_base = class_name.endswith(".GradientCheckpointingLayer")
        return self.exists.truth() if is_base else super().is_instance(class_name)


@library.class_("transformers:GradientCheckpointingLayer")
def _checkpointing_layer(state: RunState, name: str) -> Module:
    return CheckpointingLayer(state, name)


@library.function(r"^unknown\.(\w+_checkpointing_enable|enable_gradient_checkpointing|set_grad_checkpointing)$")
def _switch_unseen(state: RunState, call: Call, name: str) -> Value:
    state.note(UNSEEN, Unknown("checkpointing is switched on in a model that is not known"))
    return NONE
