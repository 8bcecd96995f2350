"""What the handlers of a `try` statement mean for a failure in its body."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Set

from trainlint.sources.python import last_name

MAY_FAIL = "the body of a `try` may fail"

_NO_FAULT_OF_THE_RUN = frozenset({"KeyboardInterrupt", "OutOfMemoryError"})
_EXITS = frozenset({"sys.exit", "exit", "quit", "os._exit"})


def lineage(error: str) -> set[str]:
    """The names under which a handler catches this class. One that is not built in is taken for an `Exception`."""
    return {error, *(base.__name__ for base in getattr(builtins, error, Exception).__mro__)}


def may_catch(handled: Set[str], error: str) -> bool:
    """Only the built-in classes' bases are known, and a name such as `ERRORS` may hold any of them."""
    if not hasattr(builtins, error):
        return bool(handled)
    if any(name.endswith((error, "BaseException")) for name in handled):  # As OmegaConf's `ConfigKeyError`.
        return True
    return not handled.isdisjoint(lineage(error)) or any(name.isupper() or name.islower() for name in handled)


def recovering(node: ast.Try) -> list[ast.ExceptHandler]:
    """Those after which the run may go on. One that only reports the failure and stops makes no difference."""
    return [
        handler for handler in node.handlers if not (caught_by(handler) <= _NO_FAULT_OF_THE_RUN or _gives_up(handler))
    ]


def caught_by(handler: ast.ExceptHandler) -> set[str]:
    """The last names of the classes."""
    if handler.type is None:
        return {"BaseException"}
    classes = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return {last_name(named) or "BaseException" for named in classes}


def jumps(code: ast.AST) -> bool:
    """In a handler or a `finally`, a jump drops the exception."""
    return any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in ast.walk(code))


def _gives_up(handler: ast.ExceptHandler) -> bool:
    if jumps(handler):
        return False
    last = handler.body[-1]
    if isinstance(last, ast.Expr) and isinstance(call := last.value, ast.Call):
        # Status 0 may follow a fallback that did the work.
        is_exit = isinstance(call.func, ast.Name | ast.Attribute) and ast.unparse(call.func) in _EXITS
        return is_exit and any(map(_is_failure_status, call.args))
    return isinstance(last, ast.Raise)


def _is_failure_status(status: ast.expr) -> bool:
    is_negative = isinstance(status, ast.UnaryOp) and isinstance(status.op, ast.USub)
    return is_negative or isinstance(status, ast.JoinedStr) or (isinstance(status, ast.Constant) and bool(status.value))
