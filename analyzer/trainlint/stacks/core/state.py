"""The state of one run while it is evaluated. Its facts are slots, so they merge across paths as variables do."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from trainlint.model import Fact, Node, Plan, Problem, Reason, Refusal, RejectedArgument, Span, Truth
from trainlint.script.convert import from_fact, to_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.library import Table
from trainlint.script.objects import Instance
from trainlint.script.process import Process
from trainlint.script.values import (
    FALSE,
    TRUE,
    Const,
    Obj,
    Unknown,
    Value,
    doubt_of,
    join,
    may_be_missing,
    options,
    or_else,
    reasons_of,
)
from trainlint.sources.pins import with_framework_ranges
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.core.logic import any_of

if TYPE_CHECKING:
    from trainlint.stacks.torch.checkpoint import Block
    from trainlint.stacks.torch.modules import Module

Record = TypeVar("Record")

_TRAINS = re.compile(rb"backward\(|Trainer|deepspeed\.initialize|\.fit\(|autograd\.grad")


class RunState:
    def __init__(self, plan: Plan, process: Process) -> None:
        self.plan = plan
        self.ev = Evaluator(process, self.record, plan.step_limit)
        self.facts = Obj()
        """Keyed by the name of the `Run` field that each becomes."""
        self.facts.slots["flash_fp32"] = FALSE
        self.framework: str | None = None
        self.accelerate: Node | None = plan.launch.accelerate if plan.launch else plan.accelerate
        self.finished = False
        """Whether the program was followed to its end."""
        self.blocks: list[Block] = []
        """The checkpointed blocks being evaluated."""
        self.since_backward: list[Block] = []
        self.running: list[Module] = []
        self.called: list[Module] = []
        """The modules that the script itself has called."""
        self.built: list[Module] = []
        """The modules that the script itself has built."""
        self.loaded: list[Value] = []
        self.forward_passes = 0
        self.handlers_around_forward = 0
        self.applied_patches: set[str] = set()
        self.lost_in_step = 0
        """How many calls inside forward passes could not be followed."""
        self.optimizers: list[list[Value]] = []
        """The parameters given to each optimizer that the script builds."""
        self.trained: Module | None = None
        self.may_skim = False
        """Whether models may be left unbuilt while none of the code read so far could train one."""
        self.skimmed = False
        self._searched = 0

    def skims(self) -> bool:
        """Evaluation and export scripts load the same large models, and building those is most of the work."""
        self.may_skim = self.may_skim and not self.mentions(_TRAINS, self._searched)
        self._searched = len(self.ev.importer.files)
        return self.may_skim and not self.framework

    @property
    def complete(self) -> bool:
        """Whether the whole step was followed."""
        # A patch of a library's class may lead anywhere, unless the sketch of the model ran it.
        patches = {name for name in self.ev.patches.slots if "modeling" in name or name.endswith(".forward")}
        stepped = self.facts["model"].truth() and self.facts["trains"].truth()
        return bool(stepped) and self.lost_in_step == 0 and patches <= self.applied_patches

    def mentions(self, pattern: re.Pattern[bytes], first: int = 0) -> bool:
        """Whether the project's code that has been read holds this text."""
        for path in self.ev.importer.files[first:]:
            with suppress(Unreadable):
                if pattern.search(self.ev.process.workspace.read_bytes(path)):
                    return True
        return False

    def use_framework(self, name: str, library: str = "") -> None:
        self.framework = name
        self.ev.process.versions = with_framework_ranges(self.ev.process.versions, library or name)

    def note(self, key: object, value: Value) -> None:
        self.ev.write(self.facts, key, value)

    def flag(self, key: object, value: Value) -> None:
        """A fact that is true if it is true on any occasion."""
        self.note(key, any_of((self.facts[key], value)))

    def merged(self, values: list[Value]) -> Value:
        return join(values, "it differs between parts of the run")

    def fact(self, key: object, default: Value = FALSE) -> Value:
        return or_else(self.facts[key], default)

    def record(self, item: object, identity: object = None) -> None:
        """Remember something that happened. Of two with one identity, the later stands."""
        reasons = tuple(self.ev.deciding[-1:])
        self.note((type(item), item if identity is None else identity), Const(item, reasons))

    def attempt(self, item: object, identity: object = None) -> None:
        """Remember something that fails the run, unless a `try` around it catches the failure."""
        if isinstance(item, RejectedArgument) and "TypeError" in self.ev.expected:
            return  # The script is trying which spelling this release takes.
        if self.ev.handlers:
            self.ev.paths.branch([lambda: self.record(item, identity), lambda: None], "a `try` may handle it")
        else:
            self.record(item, identity)

    def records(self, kind: type[Record]) -> Iterator[tuple[Record, Fact[bool]]]:
        """Each record of this kind, and whether the run certainly gets to it."""
        for key, value in self.facts.slots.items():
            if isinstance(key, tuple) and key[0] is kind:
                first = next(option for option in options(value) if not may_be_missing(option))
                if isinstance(first, Const):
                    certain = not may_be_missing(value)
                    yield first.value, Fact((True,), not certain, first.reasons, "" if certain else doubt_of(value))

    def since(self, library: str, bound: str) -> Value:
        """Whether the library is at least this release."""
        version = self.ev.process.versions[library]
        truth = version.at_least(bound)
        if truth is Truth.UNKNOWN:
            return Unknown(f"it depends on the release of {library}")
        return Const(truth is Truth.YES, (version.cited(),))

    def at_least(self, library: str, bound: str) -> Value:
        """Like `since`, but an unknown release is perhaps a recent one."""
        known = self.since(library, bound)
        return join((TRUE, known), doubt_of(known)) if known.truth() is None else known

    def default(self, value: object, library: str, what: str = "the default") -> Const:
        """A library's choice. It cites no pin, so that a finding is anchored at a line of the run itself."""
        return Const(value, (Reason(f"{self.ev.process.versions[library]} makes it {what}"),))

    def setting(self, *keys: str, default: object = None) -> Value:
        """One of accelerate's settings."""
        return from_fact(self.accelerate.fact(*keys, default=default)) if self.accelerate else Const(default)

    def evidenced(self, fact: Fact[Record]) -> Fact[Record]:
        """With no launch command, that some mix of a script's flags gives a value is no evidence for it."""
        beyond_flags = "release of" in fact.why_unknown or "model's name" in fact.why_unknown
        stands = fact.known or self.plan.launch or beyond_flags or self.framework
        return fact if stands else Fact.unknown(fact.why_unknown)

    def refuse(self, refusal: Refusal, when: Value) -> None:
        if any(option.truth() for option in options(when)):
            applies = to_fact(when, bool)
            self.record(Refusal(refusal.topic, refusal.what, applies, refusal.error, refusal.advice), refusal.what)

    def uncheck(self, reason: str, span: Span | None = None) -> None:
        self.ev.unchecked.append(Problem(span or self.plan.entry, reason))

    def here(self, value: object, text: str, span: Span | None, *causes: Value) -> Const:
        """A value that this line brings about."""
        reasons: tuple[Reason, ...] = (*self.ev.because(text, span), *reasons_of(*causes))
        return Const(value, reasons)


class Modelled(Instance):
    """An object of a library's class."""

    def __init__(self, state: RunState, base: str = "") -> None:
        super().__init__(state.ev, base)
        self.state = state


library: Table[RunState] = Table()
"""Every stack registers what it models here; `start` imports them all."""
