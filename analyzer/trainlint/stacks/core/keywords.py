"""Checks flags, keys and keywords against the argument tables."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from trainlint.knowledge.signatures import signature
from trainlint.model import Fact, Reason, RejectedArgument, Truth
from trainlint.script.functions import Function
from trainlint.script.objects import Instance
from trainlint.script.process import Rejection
from trainlint.script.values import MISSING, Call, may_be_missing
from trainlint.sources.pins.declared import CHECKOUT
from trainlint.stacks.core.copies import copy_declares, own_copy
from trainlint.stacks.core.state import RunState


def check_names(state: RunState, keys: Sequence[str], name: str, rejection: Rejection, *causes: Reason) -> None:
    """Report a name that none of these tables accepts. With no table, the user's own parser has decided."""
    tables = [table for key in keys if (table := signature(key, state.ev.process.versions))]
    verdicts = [table.rejects(name) for table in tables]
    copies = [table for table in tables if own_copy(state.ev.process, table.package)]
    # A checkout of a library states its version. A copy inside another project may be any, and is there to be changed.
    if not all(table.version.source and table.version.source.text.startswith(CHECKOUT) for table in copies):
        return
    if len(tables) < len(keys) or any(verdict.holds < Truth.MAYBE for verdict in verdicts):
        return
    if any(copy_declares(state.ev.process, package, name) for package in sorted({table.package for table in tables})):
        return
    decider = next((table for table in tables if table.ever_accepts(name)), tables[0] if tables else None)
    reasons = [Reason("this parser does not know it", rejection.parser_span)] if rejection.parser_span else []
    reasons += decider.rejects(name).reasons if decider else causes
    doubt = next((verdict.why_unknown for verdict in verdicts if not verdict.known), "")
    doubt = doubt or ("" if rejection.certain else "the parser differs from one path to another")
    if copies and not (decider and decider.ever_accepts(name)):
        doubt = doubt or "this checkout of the library may have added it"
    launch = state.plan.launch
    argument = RejectedArgument(
        rejection.name,
        rejection.span,
        rejection.parser,
        Fact.maybe(True, doubt, *reasons) if doubt else Fact.of(True, *reasons),
        decider.library(name) if decider else None,
        rejection.accepted or (decider.names if decider else ()),
        tuple(keys),
        from_launcher=bool(launch and launch.rank_flag and name == "local_rank" and rejection.span is None),
    )
    state.attempt(argument, (name, rejection.span))


def check_keywords(state: RunState, key: str, call: Call, own: Collection[str] = ()) -> None:
    """`own` are the names that a project's subclass adds."""
    if key.startswith("trl.") and "unsloth" in state.ev.process.imported:
        return  # Importing it patches TRL's classes to take their old keywords.
    if any(name.endswith(f".{key.rpartition('.')[2]}.__init__") for name in state.ev.patches.slots):
        return
    for name, value in call.keywords.items():
        if name not in own and not may_be_missing(value) and (span := call.keyword_span(name)):
            check_names(state, (key,), name, Rejection(name, span, key.rpartition(".")[2], None, (), True))


def check_override(state: RunState, owner: Instance, method: str, keyword: str, since: str) -> None:
    """From the release `since`, Trainer passes `keyword` to a method that the project may have overridden."""
    function = owner.cls.member(method) if owner.cls else MISSING
    passes = state.since("transformers", since)
    if not isinstance(function, Function) or not passes.truth() or own_copy(state.ev.process, "transformers"):
        return
    if (parameters := function.parameters()) and keyword not in parameters and not function.node.args.kwarg:
        reason = state.ev.process.versions["transformers"].cited("passes it")
        rejected = Fact.maybe(True, "whether something adapts Trainer's call", reason)
        advice = f"give `{method}` the parameter `{keyword}=None`, or `**kwargs`"
        state.trace.record(
            RejectedArgument(keyword, function.span, f"the project's {method}()", rejected, advice=advice)
        )
