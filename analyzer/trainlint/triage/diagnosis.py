"""Name a log's events by their rules and kinds, merge the ranks' copies, and put the cause first."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import IO

from trainlint.model import Finding, Rule
from trainlint.triage.endings import (
    AFTERMATH,
    DEATH,
    DIVERGED,
    EXIT_STATUS,
    KILLED,
    REFUSAL,
    SHELL_ERROR,
    SHUTDOWN,
    TIMEOUT,
)
from trainlint.triage.events import SURVIVED_STEPS, Event, EventReader
from trainlint.triage.explanation import Explanation, explain
from trainlint.triage.frames import Frame, users_last
from trainlint.triage.lines import HEADER
from trainlint.triage.reading import numbered_blocks
from trainlint.triage.signatures import Signatures
from trainlint.triage.wording import shortened

MAX_UNKNOWN = 200
"""How many different unknown errors are told apart."""
MAX_SHOWN_UNKNOWN = 5
MAX_ERROR_LENGTH = 300
MAX_RANKS = 100_000

# What launchers and the surviving ranks raise once some rank has failed.
_RAISED_AFTERMATH = re.compile(
    r"ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|KeyboardInterrupt|SystemExit|BrokenPipeError"
    r"|CalledProcessError: .*(?:python|torchrun|deepspeed|accelerate|pdsh)|Rendezvous(?:Connection|Closed)Error"
    r"|[Cc]onnection (?:closed|reset) by (?:remote )?peer|Connection was likely closed|[Ff]ailed to recv, got 0 bytes"
    r"|NCCL communicator was aborted|ncclRemoteError|remote process exited|Timed out waiting \d+ms for"
    rf"|killed by signal: Terminated|{TIMEOUT.pattern}"
)
# Code catches these as a matter of course, so in a chain the next exception is the one that speaks.
_ROUTINE = re.compile(r"(?:Key|Attribute|Index)Error|StopIteration|_?queue\.Empty")
_NAMES_EXCEPTION = re.compile(r"\w(?:Error|Exception): |\berror: |\bERROR\b")


class Kind(IntEnum):
    """In the order in which they explain a failed job."""

    ERROR = 0
    TRACE = 1
    """A sign of failure with no traceback and no rule: a killed process, or an exception's text in a log line."""
    AFTERMATH = 2
    WARNING = 3


@dataclass
class Diagnosis:
    kind: Kind
    error: str
    line: int
    """Where the log first has it."""
    messages: tuple[str, ...]
    """Its whole message, and those of the exceptions that it led to."""
    frames: tuple[Frame, ...]
    matched: Rule | None
    """The rule by which its copies are merged. Only what is left after that gets an explanation, which costs more."""
    explanation: Explanation = field(default_factory=Explanation)
    traced: bool = False
    fatal: bool = False
    """It ended a process, so no later output can make a warning of it."""
    steps: tuple[int, int] = (0, 0)
    """How many lines of training progress came before its first copy, and before its last."""
    survived: bool = False
    """Training went on after it."""
    led_to: str = ""
    """The last exception of its chain, where that is another."""
    also: list[str] = field(default_factory=list)
    """Other lines that tell of the same death."""
    ranks: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)

    @property
    def rule(self) -> Rule | None:
        return self.explanation.rule


@dataclass(frozen=True)
class Triage:
    diagnoses: tuple[Diagnosis, ...]
    """What ended the job first, and warnings last."""
    lines: int
    omitted: int
    """Further unknown errors."""
    internal_errors: tuple[str, ...]

    @property
    def failed(self) -> bool:
        return any(diagnosis.kind is not Kind.WARNING for diagnosis in self.diagnoses)


def triage_log(stream: IO[bytes], rules: Sequence[Rule], findings: Sequence[Finding] = ()) -> Triage:
    """`findings` are those of the project, if it is at hand."""
    signatures = Signatures(rules)
    reader = EventReader(signatures)
    found: dict[object, Diagnosis] = {}
    for event in reader.read(numbered_blocks(stream)):
        if not event.ignored:
            _record(found, _diagnose(event, signatures))
    for diagnosis in found.values():
        diagnosis.explanation = _explained(diagnosis, signatures, findings)
        _note_survival(diagnosis, reader.steps)
    ordered = _ordered(list(found.values()))
    if ordered and not ordered[0].ranks and ordered[0].kind is not Kind.WARNING and reader.blamed_rank is not None:
        ordered[0].ranks.add(reader.blamed_rank)
    surplus = [diagnosis for diagnosis in ordered if not diagnosis.rule][MAX_SHOWN_UNKNOWN:]
    shown = tuple(diagnosis for diagnosis in ordered if diagnosis not in surplus)
    return Triage(shown, reader.lines, len(surplus), tuple(signatures.errors))


def _diagnose(event: Event, signatures: Signatures) -> Diagnosis:
    chain = (*event.earlier, event)
    matches = [(link, rules) for link in reversed(chain) if (rules := signatures.matching(link.message))]
    telling = (link for link in chain if not _ROUTINE.match(link.message) and _kind(link, ()) is not Kind.AFTERMATH)
    cause, rules = matches[0] if matches else (next(telling, event), ())
    kind = _kind(cause, rules)
    callers = (link.frames for link in chain if users_last(link.frames) and not users_last(cause.frames))
    return Diagnosis(
        kind,
        _headline(cause),
        cause.line,
        tuple(link.message for link in chain[chain.index(cause) :]),
        (*next(callers, ()), *cause.frames),
        rules[0] if rules else None,
        traced=cause.traced,
        fatal=_is_fatal(event),
        steps=(event.steps, event.steps),
        led_to="" if cause is event else _headline(event),
        ranks=set() if event.source.rank is None else {event.source.rank},
        hosts=set(filter(None, [event.source.host])),
    )


def _explained(diagnosis: Diagnosis, signatures: Signatures, findings: Sequence[Finding]) -> Explanation:
    """Libraries wrap a bare error, such as a 401, in one that says what it means."""
    wrapped = diagnosis.frames and not diagnosis.frames[-1].is_users
    messages = diagnosis.messages if wrapped else diagnosis.messages[:1]
    found = [explain(message, diagnosis.frames, signatures, findings) for message in messages]
    return min(found, key=lambda one: (not one.is_specific, not one.cause))


def _kind(event: Event, rules: Sequence[Rule]) -> Kind:
    text = _opening(event)
    if text == HEADER or (_RAISED_AFTERMATH.search(text) and not KILLED.search(text)):
        return Kind.AFTERMATH
    if event.raised:
        return Kind.ERROR if event.traced or rules else Kind.TRACE
    if REFUSAL.search(text):
        return Kind.ERROR
    if not rules and AFTERMATH.search(text) and not DEATH.search(text):
        return Kind.AFTERMATH
    if DEATH.search(text) or SHELL_ERROR.search(text) or AFTERMATH.search(text):
        return Kind.ERROR if rules else Kind.TRACE
    warns = "Warning: " in text or DIVERGED.search(text)
    return Kind.ERROR if _NAMES_EXCEPTION.search(text) and not warns else Kind.WARNING


def _is_fatal(event: Event) -> bool:
    text = _opening(event)
    if event.raised or text == HEADER:
        return event.uncaught or bool(KILLED.search(text))
    # An exit status may be a helper's, unless srun gives it.
    if EXIT_STATUS.search(text):
        return bool(SHELL_ERROR.search(text))
    return any(pattern.search(text) for pattern in (REFUSAL, DEATH, AFTERMATH))


def _opening(event: Event) -> str:
    """The first line, and the second if the first only introduces it."""
    return " ".join(" ".join(event.texts[: 2 if event.texts[0].endswith(":") else 1]).split())


def _headline(event: Event) -> str:
    text = _opening(event)
    if not event.raised:  # A warning starts with a long path, and any line may follow a progress bar.
        text = re.sub(r"^.*?(?=\b\w{0,40}Warning: )|^.*%\|.*?(?:it/s|s/it)\] ?(?=.)", "", text, count=1)
    # DeepSpeed gives the exit status after the whole command.
    status = re.search(r" exits with return code = -?\d+$", text[MAX_ERROR_LENGTH:])
    return shortened(text, MAX_ERROR_LENGTH) + (status[0] if status else "")


def _record(found: dict[object, Diagnosis], new: Diagnosis) -> None:
    key = (new.matched.code, new.kind is Kind.AFTERMATH) if new.matched else _shape(new)
    if key in found:
        found[key] = _combined(found[key], new)
    elif new.matched or len(found) < MAX_UNKNOWN or (new.traced and len(found) < 2 * MAX_UNKNOWN):
        found[key] = new


def _shape(diagnosis: Diagnosis) -> str:
    """Ranks word one error with their own device numbers, sizes and addresses."""
    if diagnosis.kind is Kind.WARNING and DIVERGED.search(diagnosis.messages[0]):
        return DIVERGED.pattern
    return re.sub(r"0x[0-9a-f]+|[\d.]+ ?(?:[KMG]iB|bytes)?", "", diagnosis.error)[:80]


def _combined(one: Diagnosis, other: Diagnosis) -> Diagnosis:
    """The better account of one fault, with the ranks of both."""
    best, rest = sorted([one, other], key=lambda found: (not found.matched, found.kind, not found.traced, found.line))
    if rest.kind is not Kind.WARNING:
        best.fatal |= rest.fatal
        best.steps = min(best.steps + rest.steps), max(best.steps + rest.steps)
    if best.kind is rest.kind:
        best.line = min(best.line, rest.line) if best.traced == rest.traced else best.line
        best.frames = best.frames if users_last(best.frames) else rest.frames or best.frames
    if (best.kind is Kind.WARNING) == (rest.kind is Kind.WARNING) and len(best.ranks) + len(best.hosts) < MAX_RANKS:
        best.ranks |= rest.ranks
        best.hosts |= rest.hosts
    return best


def _note_survival(diagnosis: Diagnosis, steps: int) -> None:
    """A handled error that keeps coming back is survived too, but its last copy may be the one that was not."""
    first, last = (steps - before >= SURVIVED_STEPS for before in diagnosis.steps)
    diagnosis.survived = diagnosis.kind is not Kind.WARNING and (last if diagnosis.fatal else first)
    if last and not diagnosis.fatal and not diagnosis.rule:
        diagnosis.kind = Kind.WARNING


def _precedence(diagnosis: Diagnosis) -> tuple[int, ...]:
    # A killed process is as good a cause as an exception, so the earlier one speaks.
    kind = Kind.ERROR if diagnosis.kind is Kind.TRACE and diagnosis.fatal else diagnosis.kind
    says_nothing = diagnosis.error == HEADER or bool(SHUTDOWN.search(diagnosis.error))
    return kind is Kind.WARNING, diagnosis.survived, kind, says_nothing, diagnosis.line


def _folded(found: list[Diagnosis]) -> list[Diagnosis]:
    """A kernel, a shell, a launcher and a scheduler may each tell of one death."""
    ends = [one for one in found if one.fatal and not one.survived and one.kind < Kind.AFTERMATH]
    kinds = [one.explanation.failure for one in ends if one.explanation.failure]
    settled = {name: failure for failure in kinds for name in failure.instead_of}
    firsts: dict[object, Diagnosis] = {}
    for death in (one for one in ends if one.kind is Kind.TRACE and not one.traced):
        failure = settled.get(death.explanation.name, death.explanation.failure)
        if failure and failure.general and death is not ends[0] and failure not in firsts:
            failure = None  # What came before is the reason for this signal.
        death.explanation = replace(death.explanation, failure=failure)
        first = firsts.setdefault(failure or id(death), death)
        if first is not death:
            first.also.append(death.error)
            first.ranks |= death.ranks
            first.hosts |= death.hosts
            found.remove(death)
    return found


def _ordered(found: list[Diagnosis]) -> list[Diagnosis]:
    known = [diagnosis for diagnosis in found if diagnosis.rule]
    kept = list(known)
    for diagnosis in found:
        # A rank that was killed while it printed leaves the first line of what another rank printed in full.
        whole = next((other for other in known if other.rule in diagnosis.explanation.resembles), None)
        if whole:
            _combined(whole, diagnosis)
        elif not diagnosis.rule:
            kept.append(diagnosis)
    kept = _folded(sorted(kept, key=_precedence))
    causes = [diagnosis for diagnosis in kept if diagnosis.kind is not Kind.AFTERMATH]
    if kept and kept[0].kind is Kind.TRACE:
        # A job that hangs is killed in the end, by its launcher or its time limit. A shell error hangs nothing.
        hangs = (found for found in kept if TIMEOUT.search(found.error) and not found.survived)
        if (hang := next(hangs, None)) and (hang.line < kept[0].line or SHELL_ERROR.search(kept[0].error)):
            return [hang, *(cause for cause in causes if cause is not hang)]
    # Without a cause, the first sign of the aftermath is all that there is to show.
    return [kept[0], *causes] if kept and kept[0].kind is Kind.AFTERMATH else causes
