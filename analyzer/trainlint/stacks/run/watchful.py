"""The second opinion on a loop. Whatever it cannot follow, and that may be an act, it records as done to anything."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from trainlint.model.loop import Verb
from trainlint.script.cautious import Cautious
from trainlint.script.evaluator import OutOfSteps
from trainlint.script.functions import Frame, Function
from trainlint.script.objects import Instance
from trainlint.script.process import Process
from trainlint.script.values import Call, External, Items, Native, Value, expose_all, now
from trainlint.stacks.core.state import RunState, state_of
from trainlint.stacks.torch.acts import Did, Subject, did
from trainlint.stacks.torch.gradients import Holder
from trainlint.stacks.torch.layers import Container
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.torch.tensors import Parameter, Tensor, tensors_in

_BY_METHOD: dict[str, tuple[Verb, ...]] = {
    "backward": ("backward",),
    "step": ("step", "schedule", "unscale"),
    "zero_grad": ("zero_grad",),
    "unscale_": ("unscale",),
    "update": ("update",),
    "train": ("train",),
    "set_epoch": ("set_epoch",),
}
_BY_HAND: tuple[Verb, ...] = ("backward", "step", "zero_grad", "unscale", "divide", "average")
"""What a script can do once it has the gradients themselves."""
_RUNS_BACKWARD = ("torch.autograd.", "torch.distributed.")
_AT_RANDOM = ("normal", "uniform", "orthogonal")
_HARMLESS = frozenset({"state_dict", "load_state_dict", "get_last_lr", "get_lr", "get_scale", "is_enabled"})


class Watchful(Cautious):
    def __init__(self, process: Process, is_done: Callable[[RunState], bool]) -> None:
        super().__init__(process)
        self._is_done = is_done

    def other_turns(self, since: tuple[int, int], turn: Callable[[], None]) -> None:
        """What only a later turn does, such as its backward pass, shows in the turn after that."""
        if self._has_acted(since) and self._is_done(state_of(self)):
            raise OutOfSteps
        super().other_turns(since, turn)
        if self._has_acted(since):
            super().other_turns(since, turn)

    def _has_acted(self, since: tuple[int, int]) -> bool:
        return any(key[0] is Did and key[1] > since[1] for key in self.trace.slots)

    def call(self, callee: Value, call: Call) -> Value:
        if type(callee) is External and callee.name == "torch.autograd.grad":
            self._may_do("step")
        if not isinstance(callee, Function) or not callee.is_generator:
            return super().call(callee, call)
        # A generator is evaluated ahead of the loop that it feeds, so its acts are out of place.
        start, result = now(), super().call(callee, call)
        expose_all(act.subject for act in self.trace.of(Did) if act.time > start and act.subject)
        return result

    def elements(self, value: Value) -> Items:
        if isinstance(value, Instance) and (value.overrides("__iter__") or value.overrides("__next__")):
            value.expose()
        return super().elements(value)

    def execute(self, body: Sequence[ast.stmt], frame: Frame) -> None:
        """`loss.backward` without its brackets does nothing."""
        acting = [node for node in body if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Attribute))]
        super().execute(acting, frame)

    def _may_do(self, *verbs: Verb) -> None:
        for verb in verbs:
            did(self, verb)

    def _call_method(self, receiver: Value, name: str, call: Call) -> Value:
        events = len(self.trace.slots)
        result = super()._call_method(receiver, name, call)
        if len(self.trace.slots) == events and not (name == "update" and call.args):
            self._may_do(*_BY_METHOD.get(name, ()))
        if isinstance(receiver, Module) and name.startswith("load"):
            did(self, "load", receiver)
        if isinstance(receiver, Subject) and name not in _HARMLESS and not receiver.defined(name):
            receiver.expose()
        return result

    def _from_library(self, name: str, call: Call, result: Value) -> Value:
        # What these do with their lists of weights and layers is modelled.
        return result if isinstance(result, Holder | Container) else super()._from_library(name, call, result)

    def evaluate(self, node: ast.expr, frame: Frame) -> Value:
        value = super().evaluate(node, frame)
        if type(node) is ast.Attribute and type(value) is Native:
            self._may_do(*_BY_METHOD.get(node.attr, ()))  # The method is handed on.
        return value

    def read(self, owner: Value, name: str) -> Value:
        self._touch(owner, name)
        return super().read(owner, name)

    def assign(self, owner: Value, name: str, value: Value) -> None:
        self._touch(owner, name)
        if name == "training":
            self._may_do("train")
        if isinstance(owner, Subject):
            owner.expose()
        super().assign(owner, name, value)

    def _touch(self, owner: Value, name: str) -> None:
        if name in ("grad", "_grad") and not isinstance(owner, External):
            self._may_do(*_BY_HAND)
        elif name == "data" and isinstance(owner, Parameter):
            did(self, "load", owner)
            if self.loops and any(key[0] is Did for key in self.trace.slots):
                self._may_do("average")

    def outside(self, call: Call, name: str = "", why: str = "") -> Value:
        if name.startswith("torch.nn.init.") and any(word in name for word in _AT_RANDOM):
            return call.get(0, "tensor")
        result = super().outside(call, name, why)
        if not name.startswith("torch.") or name.startswith(_RUNS_BACKWARD):
            self._hand_over(call)
        return result

    def not_followed(self, call: Call, why: str) -> Value:
        result = super().not_followed(call, why)
        self._hand_over(call)
        return result

    def _hand_over(self, call: Call) -> None:
        """Code that gets a tensor with its graph may run the backward pass."""
        given = (one for value in (*call.args, *call.keywords.values()) for one in tensors_in(value))
        if any(isinstance(one, Tensor) and one.exposed and one.grad.truth() is not False for one in given):
            self._may_do("backward")
