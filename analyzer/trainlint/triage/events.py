"""Assemble a log's lines into exceptions and other messages of note, keeping each writer's apart."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from trainlint.masking import mask
from trainlint.triage.endings import DIVERGED, ENDING, FINISHED, RELAYED, STEP
from trainlint.triage.frames import FORMS, Frame, frame_in
from trainlint.triage.lines import CHAINED, CLEANED, EXCEPTION, HEADER, Line, LineCleaner, Source
from trainlint.triage.sieve import Sieve
from trainlint.triage.signatures import MAX_MESSAGE_LENGTH, Signatures

MAX_MESSAGE_LINES = 40
MAX_DISTANCE = 5000
"""How many lines of the log may pass before a writer's unfinished traceback or message is taken as over."""
MAX_CHAIN = 8
MAX_FRAMES = 500
MAX_WRITERS = 4096
MAX_WATCHED_WRITERS = 64
MAX_SHAPES = 50_000
MAX_SHAPE_LENGTH = 400
MAX_ENDING_LENGTH = 600
"""How much of a longer line's start, and of its end, is searched for an ending."""
SURVIVED_STEPS = 10
"""After this many lines of progress, training has gone on. Ranks that are about to fall still print a few."""

_EXCEPTION = re.compile(rf"[\s|]*({EXCEPTION}.*)")
# Straight after a traceback's frames, a class need not be called `...Error`.
_ANY_CLASS = re.compile(r"(?!\w*Warning)((?:(?:[a-z_]\w*\.)+[A-Z]\w*|(?:[A-Z][a-z]+){2,})(?::.*|$))")
_OTHER_OUTPUT = re.compile(
    r"Warning: |\[(?:INFO|WARNING|ERROR)\b|\b(?:INFO|WARNING)[: ]|^\[?[WEI]\d{3,4} |%\||^wandb: |^\{'\w+': |^={20}"
)
_IGNORED = re.compile(r"Exception ignored (?:in|on|while)|--- Logging error ---")
_DEVICE = re.compile(r"(?:index=|cuda:)\d+")
_OTHER_FAILURES, _ROOT_CAUSE = "Failures:", "Root Cause (first observed failure):"
_SUMMARY_RANK = re.compile(r"\brank : (\d{1,7}) \(local_rank")
_NUMBER_MATTERS = re.compile(rb"(?i)exit|signal|local_rank|norm': '?nan")
_NO_DIGITS = b"0123456789"
_READ = (*FORMS, _EXCEPTION, _IGNORED, _SUMMARY_RANK, STEP, FINISHED, DIVERGED)
"""With the endings and the signatures, all that a line may be read for outside a traceback or its message."""


@dataclass
class Event:
    line: int
    source: Source
    texts: list[str]
    """The message, line by line."""
    steps: int = 0
    """How many lines of training progress came before it."""
    raised: bool = False
    """It is an exception, and not just a line of output."""
    traced: bool = False
    uncaught: bool = False
    """Its traceback reaches the top level."""
    ignored: bool = False
    """Python printed it and went on."""
    frames: tuple[Frame, ...] = ()
    earlier: tuple[Event, ...] = ()
    """The exceptions that it is chained to, the first one first."""

    @property
    def message(self) -> str:
        return " ".join(" ".join(self.texts).split())[:MAX_MESSAGE_LENGTH]


@dataclass
class _Writer:
    last_line: int = 0
    header: Event | None = None
    """The start of a traceback whose exception is still to come."""
    traced: bool = False
    uncaught: bool = False
    ignored: bool = False
    frames: dict[Frame, None] = field(default_factory=dict)
    """Each only once, at its last place, since ranks without prefixes repeat them."""
    after_frame: bool = False
    chain: tuple[Event, ...] = ()
    exception: Event | None = None
    """Held back until it is clear that no other is chained to it."""
    listening: bool = False
    """Whether more lines may belong to the exception's message."""

    @property
    def is_midway(self) -> bool:
        """Whether its next line may be part of a traceback or a message, whatever that line holds."""
        return self.traced or self.after_frame or bool(self.exception and self.listening)

    def end_traceback(self) -> None:
        self.traced = self.uncaught = self.ignored = False
        self.header, self.frames, self.chain = None, {}, ()


@dataclass
class EventReader:
    signatures: Signatures
    lines: int = 0
    steps: int = 0
    blamed_rank: int | None = None
    """The rank that torchrun's summary names as the first to fail."""
    _cleaner: LineCleaner = field(default_factory=LineCleaner)
    _writers: dict[Source, _Writer] = field(default_factory=dict)
    _dull: dict[bytes, int] = field(default_factory=dict)
    """The shapes of lines that tell of no fault, with the steps that each stands for."""
    _attentive_until: int = 0
    _section: str = ""
    """Of torchrun's summary."""
    _noticed: bool = False

    def __post_init__(self) -> None:
        faults, titles = [ENDING.pattern, *self.signatures.patterns], map(re.escape, (_OTHER_FAILURES, _ROOT_CAUSE))
        self._sieve = Sieve(faults)
        self._worth_reading = Sieve([*faults, *titles, *CLEANED, *(pattern.pattern for pattern in _READ)])

    def read(self, blocks: Iterable[tuple[int, str]]) -> Iterator[Event]:
        """Events in no particular order. Each drawing of a progress bar has the number of its line, as in an editor."""
        for first, block in blocks:
            for number, raw, passes in zip(count(first), block.split("\n"), self._worth_reading.sift(block)):
                self.lines = number
                if passes or self.lines <= self._attentive_until:
                    for drawing in raw.split("\r"):
                        # Most of a long log differs only in its numbers, and is looked at once.
                        shape = drawing.encode().translate(None, _NO_DIGITS)
                        if self.lines > self._attentive_until and shape in self._dull:
                            self.steps += self._dull[shape]
                        else:
                            yield from self._look_at(drawing, shape)
        for source in list(self._writers):
            yield from self._forget(source)

    def _look_at(self, raw: str, shape: bytes) -> Iterator[Event]:
        self._noticed, steps = False, self.steps
        for line in self._cleaner.clean(raw):
            yield from self._take(line)
        if len(self._writers) <= MAX_WATCHED_WRITERS and not any(one.is_midway for one in self._writers.values()):
            self._attentive_until = 0
        if not self._noticed and len(shape) <= MAX_SHAPE_LENGTH and not _NUMBER_MATTERS.search(shape):
            if len(self._dull) >= MAX_SHAPES:
                self._dull.clear()
            self._dull[shape] = self.steps - steps

    def _take(self, line: Line) -> Iterator[Event]:
        known = self._writers.get(line.source)
        if known and self.lines - known.last_line > MAX_DISTANCE:
            yield from self._forget(line.source)
        writer = self._writers.get(line.source) or _Writer()
        after_frame, writer.after_frame = writer.after_frame, False
        if self._took_structure(writer, line):
            self._notice(line.source, writer)
        elif head := _EXCEPTION.match(line.text) or (writer.traced and _ANY_CLASS.match(line.text)):
            yield from self._raise(writer, self._event(line, head[1][:MAX_MESSAGE_LENGTH]))
            self._notice(line.source, writer)
        elif (after_frame or (writer.traced and line.text[0] in " │")) and not _interrupts(line.text):
            self._noticed = self._noticed or after_frame  # Source code, which may quote an error without raising it.
        else:
            yield from self._output(writer, line)
        if len(self._writers) > MAX_WRITERS:
            yield from self._forget(next(iter(self._writers)))

    def _event(self, line: Line, text: str) -> Event:
        return Event(self.lines, line.source, [text], self.steps)

    def _notice(self, source: Source, writer: _Writer) -> None:
        self._writers[source], writer.last_line = writer, self.lines
        self._noticed, self._attentive_until = True, self.lines + MAX_DISTANCE

    def _took_structure(self, writer: _Writer, line: Line) -> bool:
        text = line.text
        if frame := frame_in(text):
            writer.traced, writer.after_frame = True, True
            writer.uncaught |= frame.is_top_level
            writer.frames.pop(frame if len(writer.frames) < MAX_FRAMES else next(iter(writer.frames)), None)
            writer.frames[frame] = None
        elif text.startswith(HEADER):
            if (held := writer.exception) and RELAYED.search(held.texts[0]):
                writer.frames, writer.uncaught, writer.exception = dict.fromkeys(held.frames), held.uncaught, None
            writer.traced = True  # The frames so far stay: ranks without prefixes write into each other's.
            writer.header = self._event(line, HEADER)
        elif text.startswith(CHAINED) and writer.exception:
            writer.chain = (*writer.exception.earlier[: MAX_CHAIN - 1], writer.exception)
            writer.exception = None
        elif _IGNORED.match(text):
            writer.ignored, writer.listening = True, False
        else:
            return False
        return True

    def _raise(self, writer: _Writer, event: Event) -> Iterator[Event]:
        held = writer.exception
        if held and writer.listening and held.texts[0] == event.texts[0]:
            held.frames = held.frames or tuple(writer.frames)  # Another rank's copy, whose message is still to come.
        else:
            yield from filter(None, [held])
            event.raised, event.uncaught = True, writer.uncaught
            event.traced, event.frames, event.earlier = writer.traced, tuple(writer.frames), writer.chain
            event.ignored = writer.ignored or any(earlier.ignored for earlier in writer.chain)
            writer.exception, writer.listening = event, True
        writer.end_traceback()

    def _output(self, writer: _Writer, line: Line) -> Iterator[Event]:
        text = " ".join(line.text.split())
        self._read_summary(text)
        suspect = self._sieve.passes(text)
        # torchrun has itself killed the ranks that it lists before the root cause.
        swept = self._section == _OTHER_FAILURES and text.startswith("traceback :")
        ending = suspect and not swept and _is_ending(text)
        steps = SURVIVED_STEPS if FINISHED.match(text) else bool(STEP.search(text[:MAX_ENDING_LENGTH]))
        self.steps += steps
        if writer.exception and writer.listening:
            texts, own = writer.exception.texts, _DEVICE.sub("", text[:MAX_MESSAGE_LENGTH])
            if not (ending or steps or _OTHER_OUTPUT.search(text)) and len(texts) < MAX_MESSAGE_LINES:
                if own not in texts:  # Ranks without prefixes repeat each line, with their own devices.
                    texts.append(own)
                self._noticed = True
                return
            writer.listening = False
        if "nan" in text.lower() and DIVERGED.search(text[:MAX_ENDING_LENGTH]):
            suspect = ending = True
        if not suspect:
            return
        for start in range(0, len(text), MAX_MESSAGE_LENGTH // 2):  # In overlapping parts, to bound backtracking.
            if ending or self.signatures.matching(text[start : start + MAX_MESSAGE_LENGTH]):
                self._noticed = True
                yield self._event(line, text if ending else mask(text)[start : start + MAX_MESSAGE_LENGTH])
                return

    def _read_summary(self, text: str) -> None:
        if text in (_OTHER_FAILURES, _ROOT_CAUSE):
            self._section, self._noticed = text, True
        elif self._section == _ROOT_CAUSE and self.blamed_rank is None and (match := _SUMMARY_RANK.search(text)):
            self.blamed_rank = int(match[1])

    def _forget(self, source: Source) -> Iterator[Event]:
        writer = self._writers.pop(source)
        # A log that is cut off inside a chain still has the chain's last complete exception.
        yield from filter(None, [writer.exception or (writer.chain[-1] if writer.chain else None)])
        if writer.header and not writer.ignored:
            yield replace(writer.header, frames=tuple(writer.frames), uncaught=writer.uncaught)


def _is_ending(text: str) -> bool:
    return any(map(ENDING.search, {text[:MAX_ENDING_LENGTH], text[-MAX_ENDING_LENGTH:]}))


def _interrupts(text: str) -> bool:
    """Whether a line among frames is not their source code."""
    return "%|" in text or (not text.startswith("    ") and _is_ending(" ".join(text.split())))
