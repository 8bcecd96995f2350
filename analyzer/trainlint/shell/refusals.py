"""Scripts that bash or sbatch refuses, or reads otherwise than their author does."""

from __future__ import annotations

import re

from trainlint.model import Obstacle, Reason, Remedy, Span, UseLfLineEnds
from trainlint.shell.chars import Chars, Piece, Place, Source
from trainlint.shell.command import Command
from trainlint.sources.discovery import kind_of
from trainlint.sources.shell.parser import loose_commands, parse
from trainlint.sources.shell.syntax import Script

_OTHER_SHELL = re.compile(r"#!(?!.*\b(?:ba|da)?sh\b)")
_TEMPLATE = re.compile(r"(?<!\$)\{[{%]|^\.\.\.$")
_PLACEHOLDER = re.compile(r"[^#]*<[^<>(#]+>")
_BEFORE_RETURN = re.compile(r"""["'}]*\r\n""")
_MUST_BE_EXACT = re.compile(r"--?[A-Za-z][\w-]*|.*\.(?:py|json|ya?ml)|(?:.*=)?(?:[Tt]rue|[Ff]alse)")
_USE_LF = "save the file with LF line ends"


def as_meant(code: Chars, *, is_job: bool) -> tuple[Obstacle | None, Chars]:
    """Why a script file is refused for how it was saved, and its code as an editor shows it."""
    source = _file_of(code)
    if source is None:
        return None, code
    content, start = source.text.content, Span(source.text.path)
    if source.text.encoding != "utf-8":
        return _refusal("bash", "refuse a script that is saved as UTF-16", start, "save the file as UTF-8"), code
    if "\n" not in content and "\r" in content.rstrip():
        obstacle = _refusal("bash", "read this script as one line, since its lines end in CR alone", start, _USE_LF)
        return obstacle, Chars([Piece(content.replace("\r", "\n"), source)])
    if is_job and source.text.bom:
        outcome = "refuse a script that starts with a byte order mark"
        return _refusal("sbatch", outcome, start, "save the file as UTF-8 without a byte order mark"), code
    if is_job and (end := content.find("\r\n")) >= 0:
        first = Place(source, content.rfind("\n", 0, end) + 1, end).span
        symptom = "Batch script contains DOS line breaks"
        return _crlf("sbatch", "refuse a script with CRLF line ends", first, symptom), code
    return None, code


def syntax_obstacle(code: Chars, script: Script) -> tuple[Obstacle, int] | None:
    """The error at which bash certainly stops, and the offset from which it runs nothing."""
    source, error = _file_of(code), script.error
    if source is None or _OTHER_SHELL.match(code.text):
        return None
    content = source.text.content
    if error is None and content != code.text:
        # To bash, a `fi` with a carriage return after it is no keyword.
        raw = parse(content)
        if raw.error and raw.error.certain:
            span = Place(source, raw.error.offset, raw.error.offset + 1).span
            outcome = "stop at a syntax error, since the lines end in CRLF"
            return _crlf("bash", outcome, span, "syntax error"), raw.lost_from - content.count("\r\n", 0, raw.lost_from)
    place = code.slice(error.offset, error.offset + 1).place if error and error.certain else None
    if error is None or place is None or _is_template(code.text, script.lost_from, source.text.line(place.span.line)):
        return None
    reasons, outcome = (Reason("bash refuses this", place.span),), f"stop at a syntax error: {error.reason}"
    return Obstacle("bash", outcome, reasons, "correct the syntax", "syntax error", topic="file"), script.lost_from


def _is_template(code: str, start: int, faulty_line: str) -> bool:
    """Whether the error may go once the blanks are filled in."""
    words = (word for command in loose_commands(code, start) for word in command.words)
    return bool(_PLACEHOLDER.match(faulty_line)) or any(_TEMPLATE.match(word.text) for word in words)


def stray_characters(command: Command) -> tuple[Obstacle, ...]:
    """bash keeps the CR of a CRLF as the end of the line's last word. Python's `int` and `float` don't mind."""
    found = [(field, place) for field in command.fields if (place := _return_in(field))]
    if (first := command.fields[0].place) and first.source.text.bom and not first.start and not first.source.cell:
        outcome = "take the byte order mark for part of the program's name"
        return (_refusal("bash", outcome, first.span, "save the file as UTF-8 without a byte order mark"),)
    for field, place in found:
        if _MUST_BE_EXACT.fullmatch(field.text):
            return (
                _crlf(
                    "bash", f"pass `{field.concealed().text}` with the carriage return of a CRLF line end", place.span
                ),
            )
    for field, place in found:
        if not re.fullmatch(r"(?:.*=)?[-+.\de]+", field.text):
            outcome = "misread a value that ends in the carriage return of a CRLF line end"
            return (_crlf("the script", outcome, place.span, doubt="whether the script strips it"),)
    return ()


def _return_in(field: Chars) -> Place | None:
    for piece in field.pieces:
        own = [Place(piece.source, piece.offset, piece.offset + len(piece.text))] if piece.source else []
        for place in (*own, *piece.trail):
            text = place.source.text
            if _BEFORE_RETURN.match(text.content, place.end) and kind_of(text.path) not in ("makefile", "notebook"):
                return place
    return None


def _file_of(code: Chars) -> Source | None:
    """The file, if this is all of one. What a script builds for `eval` or `bash -c` may not be known exactly."""
    first = code.pieces[0] if code.pieces else None
    if first is None or first.source is None or first.offset or first.trail or first.source.cell:
        return None
    return first.source if code.text == first.source.text.content.replace("\r\n", "\n") else None


def _crlf(subject: str, outcome: str, span: Span, symptom: str = "", doubt: str = "") -> Obstacle:
    reasons, remedy = (Reason("this line ends in CRLF", span),), Remedy(_USE_LF, (UseLfLineEnds(span.path),))
    return Obstacle(subject, outcome, reasons, _USE_LF, symptom, remedy, doubt, topic="file")


def _refusal(subject: str, outcome: str, span: Span, advice: str) -> Obstacle:
    return Obstacle(subject, outcome, (Reason("reading stops here", span),), advice, topic="file")
