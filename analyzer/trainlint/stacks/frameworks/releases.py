"""What each release of a framework does and refuses. The rows are in knowledge/data/frameworks.json.

`read` gives the first and last release whose source was read. stacks/core/refusals.py describes a row's fields. In
`when`, `a__b` is the setting `b` inside `a`.
"""

from __future__ import annotations

from trainlint.knowledge.tables import load
from trainlint.model import Fact, Refusal
from trainlint.script.values import Value
from trainlint.stacks.core.logic import all_of, any_of
from trainlint.stacks.core.refusals import Lookup, bounds, conditions, in_release
from trainlint.stacks.core.state import RunState


def does(state: RunState, library: str, change: str, variant: str = "") -> Value:
    """Whether the run's release of the library behaves in this way."""
    rows = (row for row in load("frameworks")[library]["changes"][change] if variant in row.get("for", ("",)))
    return any_of(all_of(*bounds(state, library, row, state.since)) for row in rows)


def check_refusals(state: RunState, library: str, title: str, lookup: Lookup) -> None:
    """Record each refusal that may apply. `lookup` gives the settings and conditions that the rows name."""
    table = load("frameworks")[library]
    for row in table["refusals"]:
        held = conditions(state, row, lambda name: lookup(name.replace("__", ".")))
        what = f"{title} refuses {row['what']}" if row["error"] else f"{title} {row['what']}"
        refusal = Refusal(row["topic"], what, Fact(), row["error"], row["advice"])
        state.refuse(refusal, all_of(held, in_release(state, library, row, table["read"][1], title)))
