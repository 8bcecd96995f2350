"""Turns a notebook cell into plain Python, keeping every line and column of its real code."""

from __future__ import annotations

import re

from trainlint.sources.python.mask import BROKEN_STRING, mask
from trainlint.sources.python.outline import open_brackets

MAX_OPEN_CHARACTERS = 20_000

_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*%%(\w*)")
_PYTHON_CELL_MAGICS = frozenset({"time", "timeit", "capture", "prun", "debug", "memit", "wandb"})
_SHELL_WORDS = "pip|conda|mamba|cd|ls|ll|pwd|cat|cp|mv|rm|mkdir|env|run|load_ext|autoreload|matplotlib"
_MAGIC_LINE = re.compile(
    r"^[ \t]*(?:(?P<timed>%time )(?=(?!(?:for|while|if|with)\b)\w)"
    r"|(?P<target>[\w.]+(?:, *[\w.]+)* *= *)?"
    rf"(?P<magic>(?:[!%?]|[\w.]+\?\??$|(?:{_SHELL_WORDS}) +(?!(?:if|in|is|and|or|not)\b)(?:[\w~$\"']|[-./][^ =]))"
    r"(?:.*\\\n)*.*))",
    re.MULTILINE,
)


def plain_python(source: str) -> str:
    """Magics and shell lines become `pass`, and a cell in another language becomes empty."""
    cell_magic = _CELL_MAGIC.match(source)
    if cell_magic and cell_magic[1] not in _PYTHON_CELL_MAGICS:
        return "\n" * source.count("\n")
    pieces: list[str] = []
    done = 0
    for line in _MAGIC_LINE.finditer(source):
        if not _is_complete(source[max(done, line.start() - MAX_OPEN_CHARACTERS) : line.start()]):
            continue
        part = "timed" if line["timed"] else "magic"
        stand_in = "pass; " if line["timed"] else "get_ipython()" if line["target"] else "pass"
        pieces += source[done : line.start(part)], stand_in, "\n" * line[part].count("\n")
        done = line.end(part)
    return "".join(pieces) + source[done:]


def _is_complete(code: str) -> bool:
    """Whether a new statement starts after `code`. Elsewhere `%` and `!=` are operators, or text."""
    masked = mask(code)
    return BROKEN_STRING not in masked and open_brackets(masked, 0, len(masked)) <= 0 and not masked.endswith("\\\n")
