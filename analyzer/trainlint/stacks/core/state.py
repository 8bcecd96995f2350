"""The state of one run while it is evaluated. All of it is in slots, so it merges across paths as variables do."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Final, TypeVar

from trainlint.model import Cause, Doubt, Fact, Node, Plan, Problem, Reason, Refusal, RejectedArgument, Span, Truth
from trainlint.script.convert import from_fact, to_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.library import Table
from trainlint.script.objects import Instance
from trainlint.script.process import VERSIONS, Process
from trainlint.script.values import (
    FALSE,
    MISSING,
    TRUE,
    Const,
    Obj,
    Unknown,
    Value,
    doubt_of,
    join,
    options,
    or_else,
    reasons_of,
)
from trainlint.sources.pins import with_framework_ranges
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import any_of

T = TypeVar("T")

_SETUP = Key[object]("the `Setup`")


@dataclass(frozen=True, eq=False)
class Setup(Value):
    """How the run is started, which a framework may revise."""

    plan: Plan
    accelerate: Node | None
    framework: str | None = None
    revisions: int = 0

    def joined(self, other: Value) -> Value | None:
        # A revision only takes back what the launch seemed to say, so it is the safe one to keep.
        return max(self, other, key=lambda setup: setup.revisions) if isinstance(other, Setup) else None


@dataclass(frozen=True)
class Loaded:
    """An event: a pretrained model is loaded."""

    model: Value


class RunState:
    __slots__ = ("_facts", "ev", "first_plan", "trace")

    def __init__(self, plan: Plan, process: Process, evaluator: Callable[[Process], Evaluator] = Evaluator) -> None:
        self.ev: Final = evaluator(process)
        self.first_plan: Final = plan
        self.trace: Final = self.ev.trace
        self._facts: Final = Obj()
        self.note(_SETUP, Setup(plan, plan.launch.accelerate if plan.launch else plan.accelerate))
        self.note(keys.FLASH_FP32, FALSE)

    def __getitem__(self, key: Key[Any]) -> Value:
        return self._facts[key]

    def get(self, key: Key[Any], default: Value = FALSE) -> Value:
        return or_else(self[key], default)

    def note(self, key: Key[Any], value: Value) -> None:
        self.ev.write(self._facts, key, value)

    def flag(self, key: Key[bool], value: Value) -> None:
        """A fact that is true if it is true on any occasion."""
        self.note(key, any_of((self[key], value)))

    def fact(self, key: Key[T], default: Value = MISSING) -> Fact[T]:
        """What is known of it on the paths where it was noted. `default` stands where it was noted on none."""
        if (value := default if self[key] is MISSING else self[key]) is not MISSING:
            return to_fact(value, key.convert)
        return Fact.unknown("no training step was found" if self[keys.TRAINS] is MISSING else "the files do not say")

    def subjects(self, key: Key[Any]) -> Iterator[Any]:
        """The things of which this fact was noted."""
        return (noted.subject for noted in list(self._facts.slots) if noted.purpose == key.purpose)

    @property
    def _setup(self) -> Setup:
        setup = self[_SETUP]
        assert isinstance(setup, Setup)
        return setup

    @property
    def plan(self) -> Plan:
        return self._setup.plan

    @property
    def accelerate(self) -> Node | None:
        return self._setup.accelerate

    @property
    def framework(self) -> str | None:
        return self._setup.framework

    def revise(self, **changes: Any) -> None:
        """Change fields of the `Setup`."""
        self.note(_SETUP, replace(self._setup, revisions=self._setup.revisions + 1, **changes))

    def use_framework(self, name: str, library: str = "") -> None:
        self.revise(framework=name)
        process = self.ev.process
        self.ev.write(process.changes, VERSIONS, Const(with_framework_ranges(process.versions, library or name)))

    @property
    def loaded(self) -> list[Value]:
        return [event.model for event in self.trace.of(Loaded)]

    @property
    def complete(self) -> bool:
        """Whether the whole step was followed."""
        # A patch of a library's class may lead anywhere, unless the sketch of the model ran it.
        patches = {name for name in self.ev.patches.slots if "modeling" in name or name.endswith(".forward")}
        stepped = self[keys.MODEL].truth() and self[keys.TRAINS].truth() and self[keys.STEP_HAS_GAPS] is MISSING
        return bool(stepped) and patches <= set(self.subjects(keys.PATCH_APPLIED))

    def merged(self, values: list[Value]) -> Value:
        return join(values, "it differs between parts of the run")

    def attempt(self, what: object, identity: Hashable = None) -> None:
        """Record something that fails the run, unless a `try` around it catches the failure."""
        if isinstance(what, RejectedArgument) and "TypeError" in self.ev.expected:
            return  # The script is trying which spelling this release takes.
        if self.ev.handlers:
            self.ev.paths.branch([lambda: self.trace.record(what, identity), lambda: None], "a `try` may handle it")
        else:
            self.trace.record(what, identity)

    def since(self, library: str, bound: str) -> Value:
        """Whether the library is at least this release."""
        version = self.ev.process.versions[library]
        truth = version.at_least(bound)
        if truth is Truth.UNKNOWN:
            return Unknown(Doubt(f"it depends on the release of {library}", Cause.RELEASE))
        return Const(truth is Truth.YES, (version.cited(),))

    def at_least(self, library: str, bound: str) -> Value:
        """Like `since`, but an unknown release is perhaps a recent one."""
        known = self.since(library, bound)
        return join((TRUE, known), doubt_of(known)) if known.truth() is None else known

    def default(self, value: object, library: str, what: str = "the default") -> Const:
        """A library's choice. It cites no pin, so that a finding is anchored at a line of the run itself."""
        return Const(value, (Reason(f"{self.ev.process.versions[library]} makes it {what}"),))

    def setting(self, *names: str, default: object = None) -> Value:
        """One of accelerate's settings."""
        return from_fact(self.accelerate.fact(*names, default=default)) if self.accelerate else Const(default)

    def evidenced(self, fact: Fact[T]) -> Fact[T]:
        """With no launch command, that some mix of a script's flags gives a value is no evidence for it."""
        stands = fact.known or self.plan.launch or fact.cause in (Cause.RELEASE, Cause.INFERRED) or self.framework
        return fact if stands else Fact.unknown(fact.why_unknown)

    def refuse(self, refusal: Refusal, when: Value) -> None:
        if any(option.truth() for option in options(when)):
            self.trace.record(replace(refusal, applies=to_fact(when, bool)), refusal.what)

    def uncheck(self, reason: str, span: Span | None = None) -> None:
        self.ev.unchecked.append(Problem(span or self.plan.entry, str(reason), Cause.of(reason)))

    def here(self, value: object, text: str, span: Span | None, *causes: Value) -> Const:
        """A value that this line brings about."""
        reasons: tuple[Reason, ...] = (*self.ev.because(text, span), *reasons_of(*causes))
        return Const(value, reasons)


def state_of(ev: Evaluator) -> RunState:
    return next(state for one in ev.libraries if isinstance(state := getattr(one, "context", None), RunState))


class Modelled(Instance):
    """An object of a library's class."""

    def __init__(self, state: RunState, base: str = "") -> None:
        super().__init__(state.ev, base)
        self.state = state


library: Table[RunState] = Table()
"""Every stack registers what it models here; `start` imports them all."""
