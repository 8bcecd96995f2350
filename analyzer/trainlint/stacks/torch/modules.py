"""`nn.Module`: a tree of modules and parameters that can be walked, frozen, cast and called."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from trainlint.model import Cause, Doubt, Step
from trainlint.script.containers import Dict, List, perhaps
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Decorated, Partial
from trainlint.script.values import (
    MISSING,
    NONE,
    OPEN,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Either,
    External,
    Hidden,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    doubt_of,
    each,
    is_none,
    join,
    options,
    or_else,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import any_of, citing, doubted, truthy
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.torch import gradients, modes, shards
from trainlint.stacks.torch.dtypes import DEPTH, FLOAT, FORWARD
from trainlint.stacks.torch.tensors import (
    NUMBER,
    Buffer,
    Parameter,
    Tensor,
    cast_target,
    dtype_of,
    note_cast,
    open_block,
)

PRE_HOOKS = Hidden("a module's forward pre-hooks")
HOOKS = Hidden("forward hooks")
OUTPUT_NEEDS_GRAD = Hidden("enable_input_require_grads has hooked this module")
AROUND = Hidden("what a sharding engine does around the forward pass")
SHARDED = Hidden("the module is part of a model that FSDP or `zero.Init` has sharded")
PART_FROZEN = Hidden("a part that we cannot name was frozen")
BUILT = Key("the script itself has built this module of its own", bool)
CALLED = Key("the script itself has called this module", bool)

_MODULE_METHODS = frozenset({"buffers", "named_buffers"})
MAX_FORWARD_STEPS = 40_000
BODY_NAMES = ("model", "language_model", "llm", "transformer")
"""What architectures call the part that holds their decoder."""
_AFFINE = ("affine", "elementwise_affine")
_CASTS = ("to", "type", "half", "float", "bfloat16", "double")


class Module(Modelled):
    named = True
    """Whether the names of its children are the real ones."""

    stands_for_several = False
    """It is a sample from a sampled stack, which different indexes may have led to."""

    def construct(self, call: Call) -> Value:
        if self.cls and not self.ev.sampling_layers:
            self.state.note(BUILT.of(self), TRUE)
        with self.ev.sampled_layers():
            super().construct(call)
        if not self.cls and any(call.get(None, name, TRUE).truth() is False for name in _AFFINE):
            self.slots.pop("weight", None)
        if not self.ev.sampling_layers and isinstance(unit := self.state[shards.INIT], shards.Unit):
            for module in self.modules():
                for weight in (one for _, one in module.own_parameters() if one.partitioned and one.born > self.born):
                    module.slots[SHARDED], weight.slots[shards.OWNER] = TRUE, unit
        return self

    def call___init__(self, call: Call) -> None:
        pass

    def children(self) -> list[tuple[str, Value]]:
        return [(name, value) for name, value in self.slots.items() if isinstance(value, _TREE) and type(name) is str]

    def walk(self) -> list[tuple[Value, Module, str]]:
        """Itself and each module below it: its name, and why it may not be there."""
        found: list[tuple[Value, Module, str]] = []
        seen: set[Module] = set()

        def visit(path: str | None, module: Module, doubt: str) -> None:
            seen.add(module)
            found.append((_UNNAMED if path is None else Const(path), module, doubt))
            for name, value in module.children():
                for child in options(value):
                    if isinstance(child, Module) and child not in seen:
                        inner = f"{path}.{name}".lstrip(".") if path is not None and module.named else None
                        visit(inner, child, doubt or ("" if child is value else doubt_of(value)))

        visit("", self, "")
        return found

    def modules(self) -> list[Module]:
        """Like `walk`, without the cost of naming them."""
        return list(self.each_module())

    def each_module(self) -> Iterator[Module]:
        """For a search that stops at the first match."""
        return self._descend([])

    def _descend(self, weights: list[Parameter]) -> Iterator[Module]:
        """Also adds each module's own parameters to `weights`. A loop over a model may call it in every turn."""
        found: set[Module] = set()
        pending: list[Value] = [self]
        while pending:
            value = pending.pop()
            if type(value) is Either:
                pending += value.options
            elif isinstance(value, Module) and value not in found:
                found.add(value)
                yield value
                below = []
                for child in value.parts():
                    if type(child) is Parameter:
                        weights.append(child)
                        continue
                    below.append(child)
                    if type(child) is Either:
                        weights += [option for option in child.options if type(option) is Parameter]
                pending += reversed(below)

    def parts(self) -> list[Value]:
        """The children without their names, among its other attributes."""
        return [value for name, value in self.slots.items() if type(name) is str and type(value) is not Const]

    def own_parameters(self) -> list[tuple[str, Parameter]]:
        return [(name, p) for name, value in self.children() for p in options(value) if isinstance(p, Parameter)]

    def parameters(self) -> list[Parameter]:
        weights: list[Parameter] = []
        deque(self._descend(weights), maxlen=0)
        return weights

    def find(self, slot: object) -> Value:
        """The value of a hidden slot in the first module that has it."""
        return next((module[slot] for module in self.each_module() if slot in module.slots), MISSING)

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        return ev.call_method(self, "__call__", call) if self.overrides("__call__") else self._enter(call)

    def _enter(self, call: Call) -> Value:
        state, ev = self.state, self.ev
        if ev.contexts[DEPTH] is not MISSING:
            return self._run(ev, call)
        ev.step(Step.FORWARD)
        state.note(CALLED.of(self), TRUE)
        modes.forward(self, call)
        lost = ev.lost_calls
        try:
            with ev.within(FORWARD, Const(ev.handlers)), shards.Caller(call.site).context(ev):
                output = ev.within_steps(MAX_FORWARD_STEPS, partial(self._run, ev, call))
        finally:
            if ev.lost_calls != lost:
                state.note(keys.STEP_HAS_GAPS, TRUE)
        if output:
            return output
        state.note(keys.STEP_HAS_GAPS, TRUE)
        why = Doubt(f"this forward pass was followed only for its limit of {MAX_FORWARD_STEPS:,} steps", Cause.LIMIT)
        state.uncheck(why, call.span)
        return Unknown(why)

    def _run(self, ev: Evaluator, call: Call) -> Value:
        depth = constant(ev.contexts[DEPTH]) or 0
        if (block := open_block(self.state)) and block.depth == depth:
            block.modules.append(self)
            block.given += (*call.args, *call.keywords.values())
        if SHARDED in self.slots:
            shards.gather(self)
            shards.use(self.state, MISSING if self.cls else self["weight"], by_its_layer=True)
        with ev.within(DEPTH, Const(depth + 1)), ev.sampled_layers():
            for hook in self._hooks(PRE_HOOKS):
                changed = ev.call(hook, Call([self, Items(tuple(call.args)), Dict(call.keywords.items())]))
                if not is_none(changed):
                    call = Call([], {}, call.site, more_args=True, more_keywords=True)
            around = self[AROUND]
            output = self.forward(call) if around is MISSING else ev.call(around, call.with_args([self, *call.args]))
            for hook in self._hooks(HOOKS):
                replaced = ev.call(hook, Call([self, Items(tuple(call.args)), output]))
                output = output if is_none(replaced) else replaced
            return each(output, self._hooked) if OUTPUT_NEEDS_GRAD in self.slots else output

    def forward(self, call: Call) -> Value:
        return self.ev.call_method(self, "forward", call)

    def _hooked(self, output: Value) -> Value:
        if not isinstance(output, Tensor):
            return output
        return Tensor(self.state, output.dtype, any_of((output.grad, self[OUTPUT_NEEDS_GRAD])), output.history)

    def _hooks(self, kind: Hidden) -> tuple[Value, ...]:
        return self.ev.elements(self[kind]).items if kind in self.slots else ()

    def defined(self, name: str, after: Value | None = None) -> Value | None:
        found = super().defined(name, after)
        if SHARDED in self.slots and isinstance(found, Partial | Decorated) and self.ev.contexts[DEPTH] is MISSING:
            return Decorated(found, shards.Caller(self.ev.site))
        return found

    def inherited(self, name: str, base: str) -> Value | None:
        if name in _CASTS:
            return Native(partial(self._cast, name))
        if name == "__call__":
            return Native(self._enter)
        return SOMETHING if name in _MODULE_METHODS else super().inherited(name, base)

    def fallback(self, name: str) -> Value:
        from_torch = all(base.startswith("torch.") for base in (self.cls.outside_bases if self.cls else [self.base]))
        own = from_torch and (name == "config" or self.base.endswith(".Module")) and self._bases_known()
        return MISSING if own and OPEN not in self.slots and not name.startswith("_") else super().fallback(name)

    def _bases_known(self) -> bool:
        return not self.cls or not any(isinstance(entry, Unknown) for entry in self.cls.mro)

    def is_instance(self, class_name: str) -> bool | None:
        short = class_name.rpartition(".")[2]
        if short == "Module" or super().is_instance(class_name):
            return True
        return False if self.base.startswith("torch.") or short.startswith(("Peft", "Distributed", "DataPar")) else None

    def invalidate(self, ev: Evaluator, why: str) -> None:
        ev.write(self, OPEN, Unknown(why))
        self.escape(ev)
        for parameter in self.parameters():
            parameter.invalidate(ev, why)

    def escape(self, ev: Evaluator) -> None:
        if self.state[shards.LATEST] is not MISSING:
            shards.hand_over(self.parameters())

    def copy(self) -> Value:
        return SOMETHING

    def get_training(self) -> Value:
        return TRUE

    def call_train(self, call: Call) -> Value:
        modes.switch(self, call, call.get(0, "mode", TRUE).truth())
        self.set_training(truthy(call.get(0, "mode", TRUE)))
        return self

    def call_eval(self, call: Call) -> Value:
        modes.switch(self, call, False)
        self.set_training(Const(False))
        return self

    def set_training(self, mode: Value) -> None:
        for module in self.modules():
            if module.cls or module is self or module.slots.keys() & {"training", "gradient_checkpointing"}:
                self.ev.write(module, "training", mode)

    def call_zero_grad(self, call: Call) -> None:
        self.ev.step(Step.ZERO_GRAD)
        gradients.clear(self, call)

    def call_unshard(self, call: Call) -> Value:
        shards.gather(self)
        return SOMETHING

    def call_set_reshard_after_backward(self, call: Call) -> None:
        shards.hand_over(self.parameters(), "")

    call_set_reshard_after_forward = call_set_reshard_after_backward

    def call_cuda(self, call: Call) -> Value:
        self.state.note(keys.MOVED.of(self), Const("cuda"))
        return self

    def call_cpu(self, call: Call) -> Value:
        return self

    call_to_empty = call_cpu

    def call_requires_grad_(self, call: Call) -> Value:
        self.require_grad(call.get(0, "requires_grad", TRUE), "requires_grad is set", call)
        return self

    def require_grad(self, needed: Value, text: str, call: Call) -> None:
        value = citing(truthy(needed), *self.ev.because(text, call.span), first=True)
        for parameter in self.parameters():
            parameter.set_trainable(value)

    def _cast(self, method: str, call: Call) -> Value:
        dtype = cast_target(self.state, method, call) or MISSING
        if method == "to" and constant(device := call.get(0, "device")) not in FLOAT and not is_none(device):
            self.state.note(keys.MOVED.of(self), device)
        if dtype is MISSING:
            return self
        parameters = self.parameters()
        if call.span and any(parameter.partitioned for parameter in parameters):
            note_cast(self.state, dtype, call.span)
        slots = (value for module in self.modules() for value in module.slots.values())
        floats = [value for value in slots if isinstance(value, Buffer) and constant(value["dtype"]) in FLOAT]
        for tensor in (*parameters, *floats):
            tensor.cast(or_else(dtype, tensor["dtype"]))
        return self

    def call__apply(self, call: Call) -> Value:
        for parameter in self.parameters():
            parameter.cast(Unknown("a function is applied to the weights"))
        return self

    def call_load_state_dict(self, call: Call) -> Value:
        if call.get(2, "assign").truth() is not False:
            self.call__apply(call)
        return SOMETHING

    def call_parameters(self, call: Call) -> Value:
        return self._listing(call, _parameters_of, with_names=False)

    def call_named_parameters(self, call: Call) -> Value:
        return self._listing(call, _parameters_of, with_names=True)

    def call_modules(self, call: Call) -> Value:
        return self._listing(call, _module_itself, with_names=False)

    def call_named_modules(self, call: Call) -> Value:
        return self._listing(call, _module_itself, with_names=True)

    def _listing(
        self, call: Call, entries: Callable[[Value, Module], list[tuple[Value, Value]]], with_names: bool
    ) -> Items:
        items = []
        for path, module, doubt in self.walk()[: 1 if constant(call.get(None, "recurse")) is False else None]:
            for pair in entries(path, module):
                item = Items(pair) if with_names else pair[1]
                # What a loop does to a parameter holds wherever that parameter exists.
                items.append(perhaps(item, doubt) if doubt and pair[1] is module else item)
        return Items(tuple(items), sampled=True)

    def call_named_children(self, call: Call) -> Value:
        pairs = [(Const(name) if self.named else _UNNAMED, m) for name, m in self.children() if isinstance(m, Module)]
        return Items(tuple(Items(pair) for pair in pairs), sampled=bool(pairs))

    def call_children(self, call: Call) -> Value:
        found = tuple(child for _, child in self.children() if isinstance(child, Module))
        return Items(found, sampled=bool(found))

    def call_get_submodule(self, call: Call) -> Value:
        path, found = constant(call.get(0, "target")), each(self, lambda module: module)
        for name in path.split(".") if isinstance(path, str) else ():
            found = self.ev.attribute(found, name)
        return found if isinstance(path, str) else Part(self)

    def call_apply(self, call: Call) -> Value:
        function = call.get(0)
        # Most functions given here initialise weights, which changes nothing that is followed.
        if "init" not in getattr(function.function if isinstance(function, Partial) else function, "name", ""):
            for module in self.modules():
                self.ev.call(function, Call([module], site=call.site))
        return self

    def call_register_forward_hook(self, call: Call) -> Value:
        self.ev.write(self, HOOKS, Items((*self._hooks(HOOKS), call.get(0, "hook"))))
        return SOMETHING

    def call_register_forward_pre_hook(self, call: Call) -> Value:
        self.ev.write(self, PRE_HOOKS, Items((*self._hooks(PRE_HOOKS), call.get(0, "hook"))))
        return SOMETHING

    def call_add_module(self, call: Call) -> None:
        name = constant(call.get(0, "name"))
        self.assign(
            self.ev, name if isinstance(name, str) else f"module{len(self.slots)}", call.get(1, default=UNKNOWN)
        )

    call_register_module = call_register_parameter = call_add_module

    def call_register_buffer(self, call: Call) -> None:
        tensor = call.get(1, "tensor")
        buffer = tensor if is_none(tensor) else Buffer(self.state, dtype_of(tensor))
        self.assign(self.ev, str(constant(call.get(0, "name"))), buffer)

    def call_state_dict(self, call: Call) -> Value:
        weights = Dict([("weight", RawWeights(self, self.pieces()))])
        weights.slots[OPEN] = Unknown("it depends on the model's weights")
        return weights

    def pieces(self, only_adapter: bool = False) -> shards.Pieces | None:
        if self.state[shards.LATEST] is MISSING:
            return None
        weights = (weight for weight in self.parameters() if weight.kind == "adapter" or not only_adapter)
        return shards.pieces_of(weights, self.modules())


_TREE = (Module, Parameter, Either)
_UNNAMED = Unknown("the model's module names are not in the files", exists=True)


def _parameters_of(path: Value, module: Module) -> list[tuple[Value, Value]]:
    prefix = constant(path) if module.named else None
    return [
        (_UNNAMED if prefix is None else Const(f"{prefix}.{name}".lstrip(".")), parameter)
        for name, parameter in module.own_parameters()
    ]


def _module_itself(path: Value, module: Module) -> list[tuple[Value, Value]]:
    return [(path, module)]


class RawWeights(Value):
    """A tensor straight from `state_dict()`. Under ZeRO-3 it is an empty placeholder."""

    def __init__(self, owner: Value, pieces: shards.Pieces | None = None) -> None:
        self.owner, self.pieces = owner, pieces

    def attribute(self, ev: Evaluator, name: str) -> Value | None:
        keeps = name in ("cpu", "detach", "clone", "contiguous", *_CASTS)
        return Native(lambda call: self) if keeps else self if name == "data" else None


class Part(Unknown):
    """Some module or parameter of `owner` that the files do not let us name. Changing it invalidates the whole."""

    def __init__(self, owner: Module, method: str = "", includes: Sequence[Parameter] = ()) -> None:
        super().__init__("the model's structure is not in the files")
        self.owner, self.method = owner, method
        self.includes = includes
        """The parameters that it certainly holds."""

    def attribute(self, ev: Evaluator, name: str) -> Value:
        keeps = name in (*BODY_NAMES, "parameters", "named_parameters", "requires_grad_")
        part = Part(self.owner, name, self.includes if keeps else ())
        return NUMBER if name == "device" else join((part, MISSING), self.why)

    def item(self, ev: Evaluator, key: Value) -> Value:
        return self

    def elements(self, ev: Evaluator) -> Items:
        return Items((Part(self.owner, includes=self.includes),), sampled=True)

    def assign(self, ev: Evaluator, name: str, value: Value) -> None:
        if name in ("requires_grad", "data"):
            self._touch("dtype" if name == "data" else name, value)

    def invoke(self, ev: Evaluator, call: Call) -> Value:
        if self.method in ("register_forward_hook", "register_forward_pre_hook"):
            self.owner.state.note(keys.INPUT_HOOKED, TRUE)
            Part(self.owner)._touch("requires_grad", TRUE)
        elif "freeze" in self.method:
            self._touch("requires_grad", Const("unfreeze" in self.method))
        elif "checkpointing" in self.method:
            ev.call(External(f"unknown.{self.method}"), call)
        elif self.method == "requires_grad_":
            self._touch("requires_grad", call.get(0, "requires_grad", TRUE))
        elif (cast_target(self.owner.state, self.method, call) or MISSING) is not MISSING:
            self._touch("dtype", NONE)
        is_forward = any(isinstance(argument, Tensor) for argument in call.args)
        return UNKNOWN if is_forward else Part(self.owner, includes=self.includes)

    def _touch(self, slot: str, value: Value) -> None:
        ev = self.owner.ev
        if slot == "requires_grad" and value.truth() is False:
            span = ev.site.span if ev.site else None
            ev.write(self.owner, PART_FROZEN, self.owner.state.here(True, "part of the model is frozen", span))
        for parameter in self.owner.parameters():
            if slot == "requires_grad" and parameter in self.includes:
                parameter.require_grad(value)
            elif slot == "dtype" or parameter[slot].truth() is not value.truth():
                ev.write(parameter, slot, doubted(parameter[slot], Doubt(self.why, Cause.INFERRED)))


class Wrapper(Module):
    """A module that stands in for the one in its slot `holds`, and passes on what it does not define."""

    holds = "module"

    def wrap(self, inner: Value) -> Wrapper:
        self.slots[self.holds] = inner
        return self

    @property
    def inner(self) -> Value:
        return or_else(self[self.holds], UNKNOWN)

    def call_forward(self, call: Call) -> Value:
        return self.ev.call(self.inner, call)

    def fallback(self, name: str) -> Value:
        return self.ev.find_attribute(self.inner, name)


def unwrapped(value: Value) -> Value:
    return each(value, lambda module: unwrapped(module.inner) if isinstance(module, Wrapper) else module)


@library.class_("torch:Module")
def _module(state: RunState, name: str) -> Module:
    return Module(state, name)


@library.function("transformers:unwrap_model", "accelerate:extract_model_from_parallel")
def _unwrap(state: RunState, call: Call, name: str) -> Value:
    return without_engine(call.get(0, "model"))


def without_engine(value: Value) -> Value:
    """The model inside DDP, FSDP or DeepSpeed's engine."""
    return each(value, lambda m: without_engine(m.inner) if isinstance(m, Wrapper) and m.holds == "module" else m)


def parameters_in(ev: Evaluator, value: Value, depth: int = 3) -> Iterator[Value]:
    """The parameters in an optimizer's list or groups; anything unknown there is given as it is."""
    for option in options(value):
        if depth and isinstance(option, Dict):
            yield from parameters_in(ev, option["params"], depth - 1)
        elif depth and isinstance(option, Items | List):
            for item in ev.elements(option).items:
                yield from parameters_in(ev, item, depth - 1)
        elif option is not MISSING:
            yield option if isinstance(option, Parameter) and option is value else UNKNOWN
