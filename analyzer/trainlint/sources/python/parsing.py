"""Parses one piece of a file. Results are kept by text, so that an edit costs only the piece that it touches."""

from __future__ import annotations

import ast
import re
import symtable
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from trainlint.sources.python.limits import Refused, check_complexity, check_size
from trainlint.sources.python.tokens import Cursor

MAX_REMEMBERED_PIECES = 2_048
MAX_REMEMBERED_CHARACTERS = 40_000

_BLOCK_OPENER = "if 1:\n"
_MAY_BE_NEWER = re.compile(r"invalid syntax|expected '.'|f-string.*|multiple exception types.*")


def parse_piece(path: str, code: str, masked: str, line: int, indented: bool) -> Sequence[ast.stmt]:
    """The statements of `code`, which starts on `line`. They are shared, and must not be changed. Raises Refused."""
    check_size(code, line)
    if len(code) > MAX_REMEMBERED_CHARACTERS:
        return _parse(code, masked, line, indented)
    slot = _remembered(code, indented)
    if not slot:
        slot[:] = path, line, _parse(code, masked, line, indented)
    elif slot[:2] != [path, line]:
        slot[:] = path, line, _moved(slot[2], line - slot[1])
    statements: list[ast.stmt] = slot[2]
    return statements


def host_accepts(code: str, indented: bool) -> bool:
    """Whether this interpreter parses `code`. A long piece is not tried: Python 3.10 can overflow its stack."""
    return len(code) <= MAX_REMEMBERED_CHARACTERS and _parses_on_host(_BLOCK_OPENER + code if indented else code)


def host_accepts_file(code: str) -> bool:
    is_safe = sys.version_info >= (3, 11) or len(code) <= MAX_REMEMBERED_CHARACTERS
    return is_safe and _parses_on_host.__wrapped__(code)


@lru_cache(maxsize=MAX_REMEMBERED_PIECES)
def _parses_on_host(code: str) -> bool:
    # A symbol table takes under half the time of a tree, but is refused for more than syntax.
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        warnings.simplefilter("ignore")
        symtable.symtable(code, "", "exec")
        return True
    try:
        host_tree(code)
    except SyntaxError:
        return False
    return True


def host_tree(code: str) -> ast.Module:
    """Parse with this interpreter, silently. Raises SyntaxError."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(code)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) if isinstance(error, ValueError) else "nested too deeply") from None


@lru_cache(maxsize=MAX_REMEMBERED_PIECES)
def _remembered(code: str, indented: bool) -> list[Any]:
    """A slot for the path and line at which this text last stood, and its parse there."""
    return []


def _parse(code: str, masked: str, line: int, indented: bool) -> list[ast.stmt]:
    if indented:
        block: Any = _parse(_BLOCK_OPENER + code, _BLOCK_OPENER + masked, line - 1, indented=False)
        return [*block[0].body, *block[1:]]
    import libcst

    from trainlint.sources.python.statements import Statements

    cursor = Cursor(code, masked, line)
    check_complexity(cursor, masked)
    try:
        statements = Statements(cursor).statements(libcst.parse_module(code).body)
        if cursor.index == len(cursor.matches):
            return statements
        failed_line = None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in libcst's native parser is not an Exception.
        failed_line = getattr(error, "raw_line", None)
    return _second_opinion(code, line, failed_line)


def _second_opinion(code: str, line: int, failed_line: int | None) -> list[ast.stmt]:
    """libcst refuses a few valid forms, such as `(a): int`, and Python words its errors better."""
    try:
        return parse_on_host(code, line)
    except SyntaxError as error:
        at = error.lineno or 1
        if failed_line and _MAY_BE_NEWER.fullmatch(error.msg) and failed_line > _next_code_line(code, at):
            # The host stopped earlier, at syntax that is newer than itself.
            raise Refused("invalid syntax", line + min(failed_line, code.rstrip().count("\n") + 1) - 1) from None
        reason = error.msg.partition(" (detected at")[0].partition(" on line ")[0]
        raise Refused(reason, line + at - 1, max((error.offset or 1) - 1, 0)) from None


def parse_on_host(code: str, line: int) -> list[ast.stmt]:
    """The statements of `code`, which starts on `line`, with columns in characters. Raises SyntaxError."""
    tree = host_tree(code)
    lines = [text.encode(errors="surrogatepass") for text in code.split("\n")]
    node: Any
    for node in ast.walk(tree):
        if hasattr(node, "col_offset"):
            node.col_offset = len(lines[node.lineno - 1][: node.col_offset].decode(errors="replace"))
            node.end_col_offset = len(lines[node.end_lineno - 1][: node.end_col_offset].decode(errors="replace"))
    return ast.increment_lineno(tree, line - 1).body


def _next_code_line(code: str, line: int) -> int:
    """libcst reports an error at the token after it, which may be on the next line of code."""
    later = enumerate(code.split("\n")[line:], line + 1)
    return next((number for number, text in later if text.strip()[:1] not in ("", "#")), code.count("\n") + 2)


def _moved(statements: list[ast.stmt], lines: int) -> list[ast.stmt]:
    """A copy, `lines` further down. It is made without recursion, since a tree may be hundreds of levels deep."""
    pending: list[dict[str, Any]] = [{"body": statements}]

    def copy(value: Any) -> Any:
        if not isinstance(value, ast.AST) or not value.__dict__:
            return value
        clone = type(value).__new__(type(value))
        clone.__dict__.update(value.__dict__)
        pending.append(clone.__dict__)
        return clone

    for fields in pending:
        for name, value in fields.items():
            if type(value) is list:
                fields[name] = [*map(copy, value)]
            elif type(value) is not int:
                fields[name] = copy(value)
            elif name in ("lineno", "end_lineno"):
                fields[name] = value + lines
    moved: list[ast.stmt] = pending[0]["body"]
    return moved
