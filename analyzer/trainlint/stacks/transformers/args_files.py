"""The files of flags that `parse_args_into_dataclasses` puts before the command line, as of transformers 4.57.6."""

from __future__ import annotations

import os
import re

from trainlint.model import Reason
from trainlint.script.evaluator import Evaluator
from trainlint.script.stdlib import command_line
from trainlint.script.stdlib.command_line import Argument, Option
from trainlint.script.stdlib.files import absolute
from trainlint.script.values import MISSING, TRUE, Call, Items, Unknown, Value, constant, is_none
from trainlint.sources.text import decode
from trainlint.sources.workspace import Unreadable

_UNREAD = Unknown("more arguments are in a file that was not read")


def with_args_files(ev: Evaluator, call: Call, script: str | None) -> Value:
    """All the words that this call parses: None where they are just the command line's."""
    given, named, flag = call.get(0, "args"), call.get(3, "args_filename"), call.get(4, "args_file_flag")
    beside = f"{os.path.splitext(script)[0]}.args" if script and call.get(2, "look_for_args_file", TRUE).truth() else ""
    paths = [] if is_none(named) else [absolute(ev, named)]
    if not paths and beside and ev.process.workspace.is_file(beside):
        paths.append(beside)
    if not paths and is_none(flag):
        return given
    words = command_line.words(ev) if is_none(given) else ev.elements(given)
    if not is_none(flag):
        if not isinstance(constant(flag), str):
            return Items((_UNREAD,), words.sampled)
        found = command_line.parse([Option((constant(flag),), "file")], words)
        paths += (absolute(ev, path) for _, _, path in found.given)
        words = Items((*found.rest, *([Unknown(found.doubt)] if found.doubt else ())), words.sampled)
    return Items((*(word for path in paths for word in _words_in(ev, path)), *words.items), words.sampled)


def _words_in(ev: Evaluator, path: str | None) -> list[Value]:
    """The parser passes over a file that is absent, but an earlier step may make it."""
    if path is None or ev.process.written(path) is not MISSING:
        return [_UNREAD]
    try:
        text = ev.process.workspace.parsed(path, decode)
    except Unreadable:
        return [_UNREAD]
    places = ((word[0], text.span(*word.span())) for word in re.finditer(r"\S+", text.content))
    return [Argument(word, (Reason("passed here", span),), None, span) for word, span in places]
