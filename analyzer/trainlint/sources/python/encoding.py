"""Where Python refuses a file's bytes. We read such a file all the same, so that its other faults are found."""

from __future__ import annotations

import re

from trainlint.model import Problem
from trainlint.sources.python.mask import mask
from trainlint.sources.python.module import PythonModule, read_module
from trainlint.sources.text import decode, python_encoding
from trainlint.sources.workspace import Unreadable, Workspace

_DECLARATION = re.compile(r"(?:.*\n)?[ \t\f]*#.*coding[:=]")


def encoding_problem(workspace: Workspace, path: str, started: bool) -> Problem | None:
    """The script that Python `started` must decode in full, while a comment in an import may hold any byte."""
    try:
        return read_module(workspace, path).ask(_in_script if started else _in_import)
    except Unreadable:
        return None


def _in_script(module: PythonModule, _: str) -> Problem | None:
    return _in_import(module, _, comments_too=True)


def _in_import(module: PythonModule, _: str, comments_too: bool = False) -> Problem | None:
    text = decode(module.path, data := module.data)
    if text.encoding.startswith("utf-16"):
        return Problem(text.span(0, 1), "the file is saved as UTF-16, which Python cannot read; save it as UTF-8")
    try:
        if not (encoding := python_encoding(data)).startswith("utf-8"):
            data.decode(encoding)
            return None
    except (SyntaxError, ValueError, LookupError) as error:
        return Problem(text.span(0, 1), f"the `# coding:` line does not fit the file: {error}")
    odd = list(text.odd_bytes())
    if odd and (not comments_too or text.bom or _DECLARATION.match(text.content)):
        masked = mask(text.content.replace("\r\n", "\n ").replace("\r", "\n"))
        odd = [offset for offset in odd if masked[offset] != " "]
    reason = "the text is not UTF-8, and no `# coding:` line names its encoding"
    return Problem(text.span(odd[0], odd[0] + 1), reason) if odd else None
