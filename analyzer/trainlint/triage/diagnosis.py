"""Name a log's events by their rules, merge the ranks' copies, and put the cause first."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import IO

from trainlint.model import Rule
from trainlint.triage.endings import AFTERMATH, DEATH, EXIT_STATUS, KILLED, REFUSAL, SHELL_ERROR, SHUTDOWN, TIMEOUT
from trainlint.triage.events import SURVIVED_STEPS, Event, EventReader
from trainlint.triage.frames import Frame
from trainlint.triage.lines import HEADER
from trainlint.triage.reading import numbered_lines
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
    rules: tuple[Rule, ...] = ()
    """Those whose signatures match, best first."""
    resembles: tuple[Rule, ...] = ()
    frame: Frame | None = None
    traced: bool = False
    fatal: bool = False
    """It ended a process, so no later output can make a warning of it."""
    steps: tuple[int, int] = (0, 0)
    """How many lines of training progress came before its first copy, and before its last."""
    survived: bool = False
    """Training went on after it."""
    led_to: str = ""
    """The last exception of its chain, where that is another."""
    ranks: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)

    @property
    def rule(self) -> Rule | None:
        return self.rules[0] if self.rules else None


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


def triage_log(stream: IO[bytes], rules: Sequence[Rule]) -> Triage:
    signatures = Signatures(rules)
    reader = EventReader(signatures)
    found: dict[object, Diagnosis] = {}
    for event in reader.read(numbered_lines(stream)):
        if not event.ignored:
            _record(found, _diagnose(event, signatures))
    for diagnosis in found.values():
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
    return Diagnosis(
        kind,
        _headline(cause),
        cause.line,
        rules,
        resembles=() if rules else signatures.resembling(cause.message),
        frame=cause.frame or next((link.frame for link in chain if link.frame), None),
        traced=cause.traced,
        fatal=_is_fatal(event),
        steps=(event.steps, event.steps),
        led_to="" if cause is event else _headline(event),
        ranks=set() if event.source.rank is None else {event.source.rank},
        hosts=set(filter(None, [event.source.host])),
    )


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
    return Kind.ERROR if _NAMES_EXCEPTION.search(text) and "Warning: " not in text else Kind.WARNING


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
    if not event.raised:  # A warning starts with a long path.
        text = re.sub(r"^.*?(?=\b\w{0,40}Warning: )", "", text, count=1)
    # DeepSpeed gives the exit status after the whole command.
    status = re.search(r" exits with return code = -?\d+$", text[MAX_ERROR_LENGTH:])
    return shortened(text, MAX_ERROR_LENGTH) + (status[0] if status else "")


def _record(found: dict[object, Diagnosis], new: Diagnosis) -> None:
    key = (new.rule.code, new.kind is Kind.AFTERMATH) if new.rule else _shape(new)
    if key in found:
        found[key] = _combined(found[key], new)
    elif new.rule or len(found) < MAX_UNKNOWN or (new.traced and len(found) < 2 * MAX_UNKNOWN):
        found[key] = new


def _shape(diagnosis: Diagnosis) -> str:
    """Ranks word one error with their own device numbers, sizes and addresses."""
    return re.sub(r"0x[0-9a-f]+|[\d.]+ ?(?:[KMG]iB|bytes)?", "", diagnosis.error)[:80]


def _combined(one: Diagnosis, other: Diagnosis) -> Diagnosis:
    """The better account of one fault, with the ranks of both."""
    best, rest = sorted([one, other], key=lambda found: (not found.rule, found.kind, not found.traced, found.line))
    if rest.kind is not Kind.WARNING:
        best.fatal |= rest.fatal
        best.steps = min(best.steps + rest.steps), max(best.steps + rest.steps)
    if best.kind is rest.kind:
        best.line = min(best.line, rest.line) if best.traced == rest.traced else best.line
        best.frame = best.frame or rest.frame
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


def _ordered(found: list[Diagnosis]) -> list[Diagnosis]:
    known = [diagnosis for diagnosis in found if diagnosis.rule]
    kept = list(known)
    for diagnosis in found:
        # A rank that was killed while it printed leaves the first line of what another rank printed in full.
        whole = next((other for other in known if other.rule in diagnosis.resembles), None)
        if whole:
            _combined(whole, diagnosis)
        elif not diagnosis.rule:
            kept.append(diagnosis)
    kept.sort(key=_precedence)
    causes = [diagnosis for diagnosis in kept if diagnosis.kind is not Kind.AFTERMATH]
    if kept and kept[0].kind is Kind.TRACE:
        # A job that hangs is killed in the end, by its launcher or its time limit. A shell error hangs nothing.
        hangs = (found for found in kept if TIMEOUT.search(found.error) and not found.survived)
        if (hang := next(hangs, None)) and (hang.line < kept[0].line or SHELL_ERROR.search(kept[0].error)):
            return [hang, *(cause for cause in causes if cause is not hang)]
    # Without a cause, the first sign of the aftermath is all that there is to show.
    return [kept[0], *causes] if kept and kept[0].kind is Kind.AFTERMATH else causes
