"""Checks flags, keys and keywords against the argument tables."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from dataclasses import replace

from trainlint.knowledge.signatures import Signature, signature
from trainlint.model import Cause, Doubt, Fact, Reason, RejectedArgument, Truth
from trainlint.script.convert import to_fact
from trainlint.script.objects import Instance
from trainlint.script.process import Rejection
from trainlint.script.values import Call, may_be_missing
from trainlint.sources.pins.declared import CHECKOUT
from trainlint.stacks.core.copies import copy_declares, own_copy
from trainlint.stacks.core.state import RunState


def check_names(state: RunState, keys: Sequence[str], name: str, rejection: Rejection, *causes: Reason) -> None:
    """Report a name that none of these tables accepts. With no table, the user's own parser has decided."""
    tables = [table for key in keys if (table := signature(key, state.ev.process.versions))]
    verdicts = [table.rejects(name) for table in tables]
    if len(tables) < len(keys) or any(verdict.holds is Truth.NO for verdict in verdicts):
        return
    copies = [table for table in tables if own_copy(state.ev.process, table.package)]
    # A checkout of a library states its version. A copy inside another project may be any, and is there to be changed.
    if not all(table.version.source and table.version.source.text.startswith(CHECKOUT) for table in copies):
        return
    if any(copy_declares(state.ev.process, package, name) for package in sorted({table.package for table in tables})):
        return
    decider = next((table for table in tables if table.ever_accepts(name)), tables[0] if tables else None)
    if decider and any(verdict.holds is Truth.UNKNOWN for verdict in verdicts):
        library, what = decider.undecided_library(name), f"`{rejection.name}`"
        return _leave_unchecked(state, rejection, library, what, decider.accepted_by_newest(name))
    doubt = next((verdict.why_unknown for verdict in verdicts if not verdict.known), "")
    if copies and not (decider and decider.ever_accepts(name)):
        doubt = doubt or "this checkout of the library may have added it"
    launch = state.plan.launch
    argument = replace(
        _rejected(rejection, doubt, *(decider.rejects(name).reasons if decider else causes)),
        library=decider.library(name) if decider else None,
        accepted=rejection.accepted or (decider.names if decider else ()),
        tables=tuple(keys),
        from_launcher=bool(launch and launch.rank_flag and name == "local_rank" and rejection.span is None),
    )
    return state.attempt(argument, (name, rejection.span))


def check_value(state: RunState, table: Signature | None, name: str, rejection: Rejection, errors: list[str]) -> None:
    """`errors` has what each release in range says of the value. With no table, the project declares the field."""
    if table is None:
        return state.attempt(_rejected(rejection, ""), (name, rejection.span))
    library = table.library(name)
    if is_altered(state, table):
        return None
    if not all(errors):
        return _leave_unchecked(state, rejection, library, f"this value of `{rejection.name}`", not errors[-1])
    argument = _rejected(rejection, table.gap(name), state.ev.process.versions[library].cited("refuses it"))
    return state.attempt(replace(argument, library=library), (name, rejection.span))


def _rejected(rejection: Rejection, doubt: str, *causes: Reason) -> RejectedArgument:
    part = "this parser refuses it" if rejection.error else "this parser does not know it"
    reasons = (*([Reason(part, rejection.parser_span)] if rejection.parser_span else []), *causes)
    doubt = doubt or ("" if rejection.certain else "the parser differs from one path to another")
    return RejectedArgument(
        rejection.name,
        rejection.span,
        rejection.parser,
        Fact.maybe(True, doubt, *reasons) if doubt else Fact.of(True, *reasons),
        accepted=rejection.accepted,
        fault="value" if rejection.error else "name",
        value=to_fact(rejection.value),
        error=rejection.error,
    )


def _leave_unchecked(state: RunState, rejection: Rejection, library: str, what: str, newest_accepts: bool) -> None:
    """Of a declared range an installer picks the newest release. With none, any release may be installed."""
    version = state.ev.process.versions[library]
    if not newest_accepts:
        reason = f"only some releases of {library} accept {what}; pin the one that the run uses"
        state.uncheck(Doubt(reason, Cause.RELEASE), rejection.span)
    elif not version.text:  # One line for the run: most arguments are younger than the oldest tabled release.
        state.uncheck(Doubt(f"{library} is not pinned, and its older releases refuse some arguments", Cause.RELEASE))


def is_altered(state: RunState, table: Signature) -> bool:
    """Whether the class may differ from the tabled one: a copy of its library is at hand, or it is patched."""
    process, packages = state.ev.process, {table.package, "transformers"}
    parts = (f".{table.key.rpartition('.')[2]}.", "transformers.training_args.", "transformers.trainer_utils.")
    is_patched = any(part in name for name in state.ev.patches.slots for part in parts)
    return is_patched or "unsloth" in process.imported or any(own_copy(process, one) for one in sorted(packages))


def lacks_attribute(state: RunState, owner: Instance, table: Signature | None, name: str) -> bool:
    """Whether the object is certainly without an argument of other releases."""
    if table is None or owner.has_other_bases or not table.lacks_attribute(name):
        return False
    return not is_altered(state, table) and not copy_declares(state.ev.process, table.package, name)


def report_attribute(state: RunState, owner: Instance, table: Signature | None, name: str) -> None:
    site = state.ev.site
    if table and site and isinstance(site.node, ast.Attribute) and "AttributeError" not in state.ev.expected:
        span = replace(site.span, line=site.span.end_line, column=site.span.end_column - len(name))
        reason = state.ev.process.versions[table.library(name)].cited("has no such attribute")
        doubt = "whether code that is not followed sets it"
        rejected = Fact.maybe(True, doubt, reason) if owner.exposed else Fact.of(True, reason)
        argument = RejectedArgument(name, span, owner.class_name, rejected, table.library(name), tables=(table.key,))
        state.attempt(replace(argument, fault="attribute"), (name, span))


def check_keywords(state: RunState, key: str, call: Call, own: Collection[str] = ()) -> None:
    """`own` are the names that a project's subclass adds."""
    if key.startswith("trl.") and "unsloth" in state.ev.process.imported:
        return  # Importing it patches TRL's classes to take their old keywords.
    if any(name.endswith(f".{key.rpartition('.')[2]}.__init__") for name in state.ev.patches.slots):
        return
    for name, value in call.keywords.items():
        if name not in own and not may_be_missing(value) and (span := call.keyword_span(name)):
            check_names(state, (key,), name, Rejection(name, span, key.rpartition(".")[2], None, (), True, value))
