"""The evaluator's state, and the operations through which its parts and the libraries reach one another."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

from trainlint.model import Cause, Crash, Doubt, Problem, Reason, Span, Step
from trainlint.script import expressions, faults, statements
from trainlint.script.containers import Dict, List, index_items, sample
from trainlint.script.functions import Frame, Function, Scope
from trainlint.script.handlers import MAY_FAIL, lineage, may_catch
from trainlint.script.imports import Importer
from trainlint.script.interfaces import Interfaces
from trainlint.script.interruption import stop_if_unwanted
from trainlint.script.library import Library, TableLibrary
from trainlint.script.loops import Loop
from trainlint.script.names import INDIRECT
from trainlint.script.objects import Instance, Record, forced
from trainlint.script.paths import Paths, Raised
from trainlint.script.process import Process
from trainlint.script.stdlib import TABLES, methods, system
from trainlint.script.trace import Trace
from trainlint.script.values import (
    ANY_ITEMS,
    MISSING,
    NONE,
    SOMETHING,
    UNKNOWN,
    Call,
    Const,
    Either,
    External,
    Hidden,
    Items,
    Obj,
    Site,
    Unknown,
    Value,
    constant,
    doubt_of,
    each,
    expose_all,
    is_none,
    join,
    now,
    options,
    or_else,
    present,
    remembered,
    site_at,
)

MAX_STEPS = 400_000
FIRST_BACKWARD = Hidden("when the first backward pass happened")

PHASE = Hidden("when the code that is evaluated out of its turn really runs")

_READS = re.compile(
    r"(pprint|logging|wandb|json)\.|builtins\.(repr|id)$|dataclasses\.(fields|is_)|.*(dump|to_yaml|telemetry)$"
)
_LOGS = frozenset({"debug", "info", "warning", "error", "print", "log", "write", "format", "init_trackers"})
_MUTATES = re.compile(r"(merge|update|override|overwrite)\w*$")
_BUILT_IN = (Const, Items, List, Dict)
_AS_IT_IS = nullcontext()
PERHAPS_ANYTHING = join((UNKNOWN, MISSING), UNKNOWN.why)


class OutOfSteps(Exception):
    pass


@dataclass(frozen=True)
class Suspicion:
    """An event: the program's own code is seen to raise."""

    crash: Crash
    is_decided: bool
    """No other path leads past it."""
    is_periodic: bool
    entered: int = field(compare=False)
    """How many of `Evaluator.entered` came before it."""


class Evaluator:
    cautious = False
    volatile: set[str] | None = None
    """The variables that a function which is not followed may assign, where they are told apart."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.paths = Paths()
        self.write = self.paths.write
        self.trace = Trace(self)
        self.libraries: list[Library] = [TableLibrary(self, TABLES)]
        self.interfaces = Interfaces()
        self.importer: Importer = Importer(self)
        self.patches = Obj()
        """What the program has assigned to outside names."""
        self.argv = system.initial_argv(process.argv)
        self.environment = system.Environment(process.env)
        self.contexts = Obj()
        self.steps_left = MAX_STEPS
        self.stack: list[ast.AST] = []
        self.loops: list[Loop] = []
        self.site: Site | None = None
        """The statement or attribute being evaluated."""
        self.deciding: list[Reason] = []
        """The lines outside the code that chose the branches being evaluated."""
        self.guards: list[statements.Guard] = []
        """The enclosing `if` statements that are decided."""
        self.handlers = 0
        """How many enclosing `try` statements would catch an exception."""
        self.expected: frozenset[str] = frozenset()
        """The exception classes that those statements name."""
        self.periodic = 0
        """How many of the undecided tests around this line take a remainder, as `step % 500 == 0` does."""
        self.mutes = 0
        """How many enclosing constructs other than `try` may swallow an exception."""
        self.sampling_layers = False
        """Whether long ranges are sampled, as they are while a model's identical layers are built and run."""
        self.sampling_since = -1
        """When the innermost loop that is only sampled began."""
        self.latest = Obj()
        """When each `Step` last happened. The first training step is the one modelled, so it ends its loops."""
        self.end = self.paths.new_exit()
        """Where the paths go that train and then exit."""
        self.exits: list[tuple[Site | None, Value]] = []
        """For each of those, its exit and its first backward pass."""
        # What was missed is about the analysis, and not the program, so no branch takes it back.
        self.unchecked: list[Problem] = []
        self.lost_calls = 0
        self.may_have_ended = False
        """Some path has exited with success."""
        self.passed: set[Span] = set()
        """The `raise` statements that evaluation went on behind."""
        self.may_be_empty: set[Span] = set()
        """The loops that are only taken to run."""
        self.outside_calls: dict[str, Call] = {}
        """The first call of each outside name that nothing models."""
        self.entered: dict[ast.AST, Scope] = {}
        """The functions that were called, each with the scope that it was defined in."""
        self.literals: dict[ast.AST, Const] = {}

    def evaluate(self, node: ast.expr, frame: Frame) -> Value:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise OutOfSteps
        handler = expressions.HANDLERS.get(type(node))
        return handler(self, node, frame) if handler else UNKNOWN

    def within_steps(self, steps: int, action: Callable[[], Value]) -> Value | None:
        """None where `action` takes more than its share of the steps. The evaluation can then go on without it."""
        reserve = max(self.steps_left - steps, 0)
        self.steps_left -= reserve
        try:
            return action()
        except OutOfSteps:
            if not reserve:
                raise
            return None
        finally:
            self.steps_left += reserve

    def execute(self, body: Sequence[ast.stmt], frame: Frame) -> None:
        stop_if_unwanted()
        for node in body:
            if handler := statements.HANDLERS.get(type(node)):
                self.site = site_at((frame.scope.code, node))
                handler(self, node, frame)

    def for_each(self, value: Value, action: Callable[[Value], Value | None]) -> Value:
        """Apply an action with side effects to each alternative, on a path of its own."""
        if type(value) is not Either:
            return action(value) or UNKNOWN
        return self.paths.branch([partial(action, option) for option in value.options], value.why)

    def when(
        self, condition: Value, then: Callable[[], Value | None], otherwise: Callable[[], Value | None] = lambda: None
    ) -> Value:
        truth = condition.truth()
        if truth is None:
            return self.paths.branch([then, otherwise], doubt_of(condition))
        return (then if truth else otherwise)() or UNKNOWN

    def perhaps(self, action: Callable[[], Value | None]) -> Value:
        """Evaluate what the program may skip, such as a generator's body. It is taken to run."""
        return action() or NONE

    def other_turns(self, since: tuple[int, int], turn: Callable[[], None]) -> None:
        """A loop has more turns than were evaluated. They are taken to be alike."""

    def call(self, callee: Value, call: Call) -> Value:
        if type(callee) is Either:
            return self._for_usable(callee, lambda option: self.call(option, call))
        if type(callee) is External:
            for library in self.libraries:
                if result := library.call(callee.name, call):
                    return result
            if not (instance := self.allocate(callee.name)):
                return self.outside(call, callee.name)
            # The library may call these later, when nothing follows it.
            expose_all(given for given in (*call.args, *call.keywords.values()) if isinstance(given, Function))
            return instance.construct(call)
        if isinstance(callee, Unknown) and any(isinstance(arg, Obj) for arg in call.args):
            self.lost_calls += 1
        return callee.invoke(self, call) or self.outside(call, why=doubt_of(callee))

    def call_method(self, receiver: Value, name: str, call: Call) -> Value:
        if type(receiver) is not Either:
            return self._call_method(receiver, name, call)
        return self._for_usable(receiver, lambda option: self._call_method(option, name, call))

    def _for_usable(self, value: Value, action: Callable[[Value], Value]) -> Value:
        # The test that chose an alternative may also have chosen the arguments that suit it.
        with self.muted(type(value := usable(value)) is Either):
            return self.for_each(value, action)

    def _call_method(self, receiver: Value, name: str, call: Call) -> Value:
        # Some methods tell a library what is going on by their name alone, as `backward` does.
        if type(receiver) is Unknown and self.knows(f"unknown.{name}"):
            return self.call(External(f"unknown.{name}"), call.with_args([receiver, *call.args]))
        site = call.site if call.written and name == _method_name(call) else None
        return self.call(self.attribute(receiver, name, site), call)

    def allocate(self, name: str) -> Instance | None:
        for library in self.libraries:
            if instance := library.allocate(name):
                return instance
        return None

    def outside(self, call: Call, name: str = "", why: str = "") -> Value:
        """The result of a call that nothing models, by `name` or else of an unknown callee. Arguments stay intact."""
        if not _only_reads(name) and _method_name(call) not in _LOGS:
            call.expose()
        for argument in (*call.args, *call.keywords.values()):
            for one in (argument, *_directly_in(argument)):
                one.escape(self)
            is_settings = isinstance(argument, Dict) or type(argument) in (Instance, Record)
            if is_settings and _MUTATES.search(name) and not _only_reads(name):
                argument.invalidate(self, f"{name}() may change it")
        if not name:
            return Unknown(why) if Cause.of(why) is Cause.LIBRARY else UNKNOWN
        self.outside_calls.setdefault(name, call)
        return Unknown(*_result_of(name))

    def not_followed(self, call: Call, why: str) -> Value:
        """The result of project code that is not evaluated, and so may have changed its arguments."""
        self.lost_calls += 1
        call.expose()
        for argument in (*call.args, *call.keywords.values()):
            argument.invalidate(self, why)
        return Unknown(why)

    def find_attribute(self, owner: Value, name: str) -> Value:
        """The attribute: MISSING, or an `Either` with it, where it may be absent."""
        if owner is UNKNOWN:
            return PERHAPS_ANYTHING
        if type(owner) is Either:
            return each(usable(owner), lambda option: self.find_attribute(option, name))
        if type(owner) is External:
            return self.outside_name(f"{owner.name}.{name}")
        if isinstance(owner, _BUILT_IN):
            return methods.attribute(self, owner, name)
        found = owner.attribute(self, name)
        if not found:
            return Either((_unknown_like(owner), MISSING), doubt_of(owner))
        return forced(found) if type(found) in INDIRECT else found

    def read(self, owner: Value, name: str) -> Value:
        """`find_attribute` for the program itself, and not for a library's model."""
        return self.find_attribute(owner, name)

    def attribute(self, owner: Value, name: str, site: Site | None = None) -> Value:
        """`site` is where the program itself reads it."""
        found = self.read(owner, name) if site else self.find_attribute(owner, name)
        if found is not MISSING:
            return present(found) if type(found) is Either else found
        if site:
            faults.read_attribute(self, owner, name, site)
        if isinstance(owner, Instance):
            owner.lacks(name)
        return self.fail("AttributeError")

    def assign(self, owner: Value, name: str, value: Value) -> None:
        if type(owner) is Either:
            self.for_each(usable(owner), lambda option: self.assign(option, name, value))
        elif isinstance(owner, External):
            self.write(self.patches, f"{owner.name}.{name}", value)
        else:
            owner.assign(self, name, value)

    def outside_name(self, name: str) -> Value:
        if name in self.patches.slots:
            return present(self.patches[name])
        for library in self.libraries:
            if value := library.get(name):
                return value
        return External(name)

    def knows(self, name: str) -> bool:
        return any(library.knows(name) for library in self.libraries)

    def context(self, manager: Value) -> AbstractContextManager[object]:
        if not isinstance(manager, Either):
            return manager.context(self)
        return self._uncertain_context(manager)

    @contextmanager
    def _uncertain_context(self, manager: Either) -> Iterator[None]:
        """Managers keep their state in `contexts`, so each possible one is entered on a path of its own."""
        before = dict(self.contexts.slots)
        states = []
        for option in manager.options:
            with option.context(self):
                states.append(dict(self.contexts.slots))
        keys = {key for state in states for key in state}
        self.contexts.slots = {key: join((state.get(key, MISSING) for state in states), manager.why) for key in keys}
        try:
            yield
        finally:
            self.contexts.slots = before

    def within(self, key: object, value: Value) -> AbstractContextManager[None]:
        """Hold a setting, such as autocast's dtype, for the extent of a block."""
        return _Holding(self.contexts, "slots", lambda slots: {**slots, key: value})

    def hold(self, key: object, value: Value) -> None:
        """Hold a setting until the enclosing `with` block ends."""
        self.contexts.slots = {**self.contexts.slots, key: value}

    def keeping_contexts(self) -> AbstractContextManager[None]:
        return _Holding(self.contexts, "slots", lambda slots: slots)

    def item(self, owner: Value, key: Value) -> Value:
        if type(owner) is Either:
            return each(usable(owner), lambda option: self.item(option, key))
        if isinstance(owner, Items):
            return index_items(self, owner, key)
        if isinstance(owner, Const):
            return methods.index_text(owner, key)
        return owner if isinstance(owner, External) else owner.item(self, key) or _unknown_like(owner)

    def elements(self, value: Value) -> Items:
        if type(value) is Either:
            merged = join((self.elements(option) for option in options(usable(value))), value.why)
            assert isinstance(merged, Items)
            return merged
        return value.elements(self) or ANY_ITEMS

    def unpack(self, value: Value, count: int) -> list[Value]:
        if type(value) is Either:
            rows = [self.unpack(option, count) for option in options(usable(value))]
            return [join(column, value.why) for column in zip(*rows, strict=True)]
        sequence = self.elements(value)
        if not sequence.sampled and len(sequence.items) == count:
            return [present(item) for item in sequence.items]
        if sequence.sampled and len(sequence.items) == 1:
            return [sample(sequence)] * count
        return [_unknown_like(value)] * count

    def fail(self, error: str) -> Value:
        """A lookup finds nothing. Unless a handler expects that, we may have missed a write, and so go on."""
        if self.handlers and may_catch(self.expected, error):
            raise Raised(self.site, error=error)
        return UNKNOWN

    def catches(self, error: str) -> bool:
        """Whether a handler around this line recovers from an exception of this class."""
        return not self.expected.isdisjoint(lineage(error))

    def crash(self, crash: Crash, site: Site | None = None) -> Value:
        """This line raises. Unless a handler takes over, evaluation goes on, to find what lies behind it."""
        self.site = site or self.site
        if self.catches(crash.error):
            raise Raised(self.site, error=crash.error)
        self.trace.record(self._dated(crash), (crash.kind, crash.message, self.site))
        return UNKNOWN

    def trusts(self, owner: Value, name: str = "") -> bool:
        """Whether what `owner` is not seen to have is really absent. Outside code is taken to add nothing."""
        return not isinstance(owner, Obj) or owner.exposed or not owner.has_gaps

    @property
    def is_decided(self) -> bool:
        return set(self.paths.conditions) <= {MAY_FAIL} and not self.paths.waiting and not self.may_have_ended

    def suspect(self, crash: Crash, site: Site | None) -> bool:
        """Record that the program's own code raises here, unless something may catch it."""
        if self.mutes or may_catch(self.expected, crash.error):
            return False
        self.site = site or self.site
        suspicion = Suspicion(self._dated(crash), self.is_decided, self.periodic > 0, len(self.entered))
        self.trace.record(suspicion, (crash.kind, self.site, self.is_decided))
        return True

    def _dated(self, crash: Crash) -> Crash:
        return replace(crash, phase=constant(self.contexts[PHASE]) or crash.phase)

    def as_on_import(self, build: Callable[[], Value]) -> Value:
        """Evaluate a definition that was put off until its first use."""
        with self.within(PHASE, Const("on import")):
            return self.paths.once(build)[0]

    def refuse(self, crash: Crash, site: Site | None) -> NoReturn:
        """The program stops on purpose, because of the tests that led here."""
        raised = Raised(site, error=crash.error)
        if self.is_decided:
            raised.is_suspected = self.suspect(replace(crash, reasons=statements.cited(self.guards)), site)
        raise raised

    def muted(self, mutes: bool = True) -> AbstractContextManager[None]:
        return _Holding(self, "mutes", lambda count: count + 1) if mutes else _AS_IT_IS

    def exit(self, status: Value, site: Site | None) -> NoReturn:
        succeeds = not status.truth()
        if succeeds and Step.BACKWARD in self.latest.slots:
            self.end.why = self.paths.conditions[-1] if self.paths.conditions else self.end.why
            self.paths.arrive(self.end, UNKNOWN)
            self.exits.append((site, self.latest[FIRST_BACKWARD]))
        self.may_have_ended |= succeeds
        if isinstance(status, Const) and not succeeds:
            self.refuse(Crash("raise", "SystemExit", str(status.value)), site)
        raise Raised(site, succeeds, "SystemExit")

    def step(self, step: Step) -> None:
        self.trace.record(step)
        self.write(self.latest, step, Const(now()))
        if step is Step.BACKWARD:
            self.write(self.latest, FIRST_BACKWARD, or_else(self.latest[FIRST_BACKWARD], self.latest[step]))

    def unreadable(self, problem: Problem) -> None:
        if self.handlers:
            self.unchecked.append(problem)
        else:
            self.trace.record(problem, problem)

    def because(self, text: str, span: Span | None) -> tuple[Reason, ...]:
        """The reasons for something that this line does, with the setting that led here."""
        return (Reason(text, span), *self.deciding[-1:])

    def sampled_layers(self) -> AbstractContextManager[None]:
        return _AS_IT_IS if self.sampling_layers else _Holding(self, "sampling_layers", lambda _: True)


class _Holding:
    """Changes an attribute for the extent of a block. One made with `@contextmanager` takes four times as long."""

    __slots__ = ("_before", "_change", "_name", "_owner")

    def __init__(self, owner: object, name: str, change: Callable[[Any], object]) -> None:
        self._owner, self._name, self._change = owner, name, change

    def __enter__(self) -> None:
        self._before = getattr(self._owner, self._name)
        setattr(self._owner, self._name, self._change(self._before))

    def __exit__(self, *exception: object) -> None:
        setattr(self._owner, self._name, self._before)


def _directly_in(value: Value) -> Sequence[Value]:
    contents = value.contents if isinstance(value, List) else value
    return contents.items if isinstance(contents, Items) else [*value.slots.values()] if type(value) is Dict else ()


@remembered
def _only_reads(name: str) -> bool:
    return _READS.match(name) is not None


@remembered
def _result_of(name: str) -> tuple[Doubt, bool]:
    """By convention a capitalised name is a class, whose call never gives None."""
    return Doubt(f"it comes from {name}()", Cause.LIBRARY), name.rpartition(".")[2][:1].isupper()


def _method_name(call: Call) -> str:
    return getattr(getattr(call.site and call.site.node, "func", None), "attr", "")


def usable(value: Value) -> Value:
    """Without the alternatives on which any use would raise."""
    if type(value) is not Either:
        return value
    kept = [option for option in value.options if option is not MISSING and not is_none(option)]
    return value if len(kept) == len(value.options) else join(kept, value.why)


def _unknown_like(source: Value) -> Value:
    if not isinstance(source, Unknown):
        return UNKNOWN
    return UNKNOWN if source is SOMETHING else Unknown(source.why) if source.exists else source
