"""What each release of a framework does and refuses. The rows are in knowledge/data/frameworks.json.

`read` gives the first and last release whose source was read. A row holds from `since` and below `before`, for the
variants in `for`, and names its `source` file. A refusal applies when every entry of `when` holds: true is "on", false
is "off or unset", a list gives the values, and `{"not": [...]}` the values that it must not have. An unknown release is
perhaps a recent one, except to a `pinned` row: it refuses what was once usual, so the setting suggests an old release.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainlint.knowledge.tables import load
from trainlint.model import Cause, Doubt, Fact, Refusal, Truth
from trainlint.script.values import TRUE, Const, Value, each, is_none, options
from trainlint.stacks.core.logic import all_of, any_of, doubted, negation, test, truthy
from trainlint.stacks.core.state import RunState

Row = dict[str, Any]


def does(state: RunState, library: str, change: str, variant: str = "") -> Value:
    """Whether the run's release of the library behaves in this way."""
    rows = (row for row in load("frameworks")[library]["changes"][change] if variant in row.get("for", ("",)))
    return any_of(all_of(*_bounds(state, library, row, state.since)) for row in rows)


def check_refusals(state: RunState, library: str, title: str, lookup: Callable[[str], Value]) -> None:
    """Record each refusal that may apply. `lookup` gives the settings and conditions that the rows name."""
    last = load("frameworks")[library]["read"][1]
    is_newer = state.ev.process.versions[library].at_most(last) is Truth.NO
    unread = (
        doubted(TRUE, Doubt(f"{title} is newer than {last}, the last release that was read", Cause.RELEASE))
        if is_newer
        else TRUE
    )
    for row in load("frameworks")[library]["refusals"]:
        entries = (_holds(lookup(name), wanted) for name, wanted in row["when"].items())
        bounds = _bounds(state, library, row, state.since if row.get("pinned") else state.at_least)
        applies = all_of(*entries, *bounds, unread)
        if any(option.truth() for option in options(applies)):
            what = f"{title} refuses {row['what']}" if row["error"] else f"{title} {row['what']}"
            state.refuse(Refusal(row["topic"], what, Fact(), row["error"], row["advice"]), applies)


def _bounds(state: RunState, library: str, row: Row, reaches: Callable[[str, str], Value]) -> list[Value]:
    lower = [reaches(library, row["since"])] if "since" in row else []
    return lower + ([negation(state.since(library, row["before"]))] if "before" in row else [])


def _holds(value: Value, wanted: bool | list[object] | dict[str, list[object]]) -> Value:
    if isinstance(wanted, dict):
        return negation(_holds(value, wanted["not"]))
    held = (
        test(value, wanted.__contains__) if isinstance(wanted, list) else truthy(value) if wanted else negation(value)
    )
    # That a setting is absent is no line to cite.
    return each(held, lambda option: Const(option.value) if isinstance(option, Const) and is_none(value) else option)
