from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainlint.knowledge.releases import FIXED_DEEPSPEED
from trainlint.model import (
    CheckpointSite,
    CheckpointUse,
    Fact,
    Finding,
    Reason,
    Remedy,
    Rule,
    Run,
    SetKey,
    Signature,
    SourceFile,
    Truth,
    Version,
)
from trainlint_rules._step import rewrite

FIRST_TORCH_WITH_PARAMETER = {"checkpoint": "1.11", "checkpoint_sequential": "2.0"}


class CheckpointMissingReentrant(Rule):
    """A call of torch's `checkpoint` leaves `use_reentrant` out.

    With `use_reentrant` absent or None, `checkpoint` and `checkpoint_sequential` run in the reentrant mode, and from
    torch 2.1 they warn that this will become an error. A direct call also ignores the trainer's
    `gradient_checkpointing_kwargs`. Neither mode suits every run (TL102, TL105, TL106, TL107), so choose one.

    Aliases, `functools.partial`, attributes and star imports are followed. A call whose `**kwargs` are not known is not
    reported, nor is one for a torch that lacks the parameter. The fallback arm of a test of torch's version gets a
    note.

    ## Example

    ```python
    hidden = torch.utils.checkpoint.checkpoint(layer, hidden)
    ```

    ## Remedy

    Pass `use_reentrant=True` to keep what happens now, or `use_reentrant=False`, which torch recommends. Under ZeRO-3
    with frozen weights, False crashes on DeepSpeed before 0.19.3.

    ## Fix safety

    Both modes are offered, with the one that the runs allow first. Adding False is unsafe. Adding True states the mode
    in effect, and is safe only where the callee can be nothing but torch's function, on a torch that has the parameter.
    It is unsafe for a callee that other code can replace: an attribute, a parameter, or a function that a file of the
    project patches. There is no fix where the callee is seen to be another function on some path, such as DeepSpeed's,
    or the one that `gradient_checkpointing_enable` binds.

    ## Source

    Run on a CPU with torch 2.0.0 to 2.13.0, none of which raises. By their source, `checkpoint` has the parameter from
    1.11 and `checkpoint_sequential` from 2.0.
    """

    code = "TL101"
    name = "checkpoint-missing-reentrant"
    evidence = "cpu"
    signatures = (
        Signature(r"the use_reentrant parameter should be passed explicitly"),
        Signature(r"please pass in use_reentrant=True or use_reentrant=False explicitly"),
    )

    def check_file(self, file: SourceFile, runs: Sequence[Run]) -> Iterator[Finding]:
        torches = [run.versions["torch"] for run in runs] or [file.versions["torch"]]
        for site in _sites(file, runs):
            too_old = all(torch.below(FIRST_TORCH_WITH_PARAMETER[site.function]) is Truth.YES for torch in torches)
            if site.use_reentrant.is_(None) is Truth.YES and not too_old:
                yield from self._check(site, runs, torches)

    def _check(self, site: CheckpointSite, runs: Sequence[Run], torches: Sequence[Version]) -> Iterator[Finding]:
        uses = [(run, use) for run in runs for use in run.checkpointing.uses if use.span == site.span]
        if uses and all(use.kind == "model" for _, use in uses):
            return  # The library has put its own function in place of this callee.
        needs_false = bool(site.keywords) or any(_reentrant_fails(run, use) for run, use in uses)
        needs_true = any(_non_reentrant_fails(run, site) for run in runs)
        takes_mode = _takes_mode(site, [use for _, use in uses], torches)
        advice = _advice(site, needs_false, needs_true)
        if takes_mode.is_(False) >= Truth.MAYBE and not site.for_old_torch:
            bind = "where torch's function is chosen, bind the mode with `functools.partial(..., use_reentrant=...)`"
            advice = f"{takes_mode.why_unknown}, so leave this call as it is; {bind}"
        elif takes_mode.why_unknown and not site.for_old_torch:
            advice += f"; but {takes_mode.why_unknown}"
        yield self.finding(
            "note" if site.for_old_torch else "warning",
            f"`{site.function}` runs in the reentrant mode, because `use_reentrant` is not set",
            [Reason("no mode is chosen", site.callee), *site.use_reentrant.reasons, *site.via],
            symptom="UserWarning: torch.utils.checkpoint: the use_reentrant parameter should be passed explicitly.",
            remedies=_remedies(site, takes_mode, needs_false, needs_true),
            help=advice,
        )


def _takes_mode(site: CheckpointSite, uses: Sequence[CheckpointUse], torches: Sequence[Version]) -> Fact[bool]:
    """What the file says, with what the runs and the pins add."""
    first = FIRST_TORCH_WITH_PARAMETER[site.function]
    if any(use.kind != "call" or use.reentrant.holds is Truth.NO for use in uses):
        return Fact((True, False), why_unknown="in some runs the callee is another function")
    if any(torch.below(first) is Truth.YES for torch in torches):
        return Fact((True, False), why_unknown=f"some runs use a torch before {first}, which lacks the parameter")
    allows_old = any(torch.low and torch.at_least(first) is not Truth.YES for torch in torches)
    return replace(site.takes_mode, open=True) if allows_old else site.takes_mode


def _remedies(site: CheckpointSite, takes_mode: Fact[bool], needs_false: bool, needs_true: bool) -> list[Remedy]:
    """Both modes, with the one that the runs allow first."""
    if site.for_old_torch or takes_mode.is_(False) >= Truth.MAYBE:
        return []

    def passing(mode: bool, comment: str, safe: bool = False) -> Remedy:
        changes = rewrite(site.use_reentrant, mode) or (SetKey(site.span, ("use_reentrant",), mode),)
        return Remedy(f"pass `use_reentrant={mode}`{comment}", changes, safe, relies_on=site.names)

    risk = " (it may crash under ZeRO-3 with frozen weights)" if needs_true else ""
    safe = takes_mode.known and not needs_false
    true = passing(True, ", which keeps the present mode" if safe else "", safe)
    false = passing(False, risk if needs_true or needs_false else ", which torch recommends")
    if site.keywords:
        return [false]  # The reentrant mode refuses them.
    return [false, true] if needs_false else [true, false]


def _sites(file: SourceFile, runs: Sequence[Run]) -> list[CheckpointSite]:
    """The file's own sites, and the calls that turn out to be torch's only in a run."""
    sites = {site.span: site for site in file.checkpoints}
    for use in (use for run in runs for use in run.checkpointing.uses):
        left_out = use.reentrant.known and use.reentrant.span == use.span  # The call itself decides, not an argument.
        if use.kind == "call" and left_out and use.span and use.span.path == file.path:
            sites.setdefault(use.span, CheckpointSite(use.span, use.span, "checkpoint", Fact.of(None), use.keywords))
    return list(sites.values())


def _reentrant_fails(run: Run, use: CheckpointUse) -> bool:
    faults = [use.starved.holds, use.partial_backward.holds, use.hidden_inputs.holds, use.hidden_outputs.holds]
    marked_twice = max(run.ddp.find_unused.holds, use.repeated.holds)
    faults.append(min(run.sharding.is_("ddp"), marked_twice, run.ddp.static_graph.holds.negated))
    return use.active.holds is not Truth.NO and max(faults) >= Truth.MAYBE


def _non_reentrant_fails(run: Run, site: CheckpointSite) -> bool:
    in_block = [use.frozen.is_("linear", "other") for use in run.checkpointing.uses if use.span == site.span]
    frozen = max(in_block, default=run.model.frozen.holds)
    fixed = run.versions["deepspeed"].at_least(FIXED_DEEPSPEED)
    return run.sharding.is_("zero3") >= Truth.MAYBE and frozen is not Truth.NO and fixed is not Truth.YES


def _advice(site: CheckpointSite, needs_false: bool, needs_true: bool) -> str:
    zero3 = f"under ZeRO-3 with frozen weights, False crashes on DeepSpeed before {FIXED_DEEPSPEED}"
    if site.for_old_torch:
        return "remove this arm once the old releases of torch are no longer supported"
    if needs_false and needs_true:
        return f"neither mode works as the run stands: this call needs `use_reentrant=False`, but {zero3}"
    if needs_false:
        return "pass `use_reentrant=False`: the reentrant mode does not work for this call"
    if needs_true:
        return f"pass `use_reentrant=True`; {zero3}"
    return "pass `use_reentrant=True` to keep the present mode, or False, which torch recommends"
