from collections.abc import Iterator, Sequence

from trainlint.model import (
    CheckpointUse,
    Conditions,
    Finding,
    Reason,
    Remedy,
    Rule,
    Run,
    SetKey,
    Signature,
    SourceFile,
    Span,
    Truth,
)
from trainlint_rules._step import checkpointed, non_reentrant_remedy, rewrite

PARTIAL_BACKWARD = (
    "RuntimeError: When use_reentrant=True, torch.utils.checkpoint is incompatible with .grad() or passing an "
    "`inputs` parameter to .backward()."
)
OWN_KEYWORDS = frozenset({"context_fn", "debug"})
OWN_KEYWORD_ERROR = "Passing `context_fn` or `debug` is only supported when use_reentrant=False."


class ReentrantUnsupportedCall(Rule):
    """A checkpoint call needs something that the reentrant mode cannot do.

    With `use_reentrant=True`, or with it left out:

    | The call | What happens |
    |---|---|
    | has keywords for the function, or `debug` or `context_fn` | `ValueError` |
    | lies in the path of `autograd.grad` or `backward(inputs=)` | `RuntimeError` |
    | gets the inputs that need a gradient inside a list, tuple or dict | no gradient, with a warning |
    | returns its tensors inside a dict or a nested container | no gradient, and no warning |

    A call with keywords that no run is known to reach gets a warning.

    ## Example

    ```python
    hidden = checkpoint(layer, hidden, mask=mask, use_reentrant=True)
    ```

    ## Remedy

    Set `use_reentrant` to false. Where that is not possible (TL102), bind keywords with `functools.partial`, and pass
    and return tensors directly.

    ## Fix safety

    Unsafe: it changes the checkpoint mode.

    ## Source

    Run on a CPU with torch 2.13.0.
    """

    code = "TL107"
    name = "reentrant-unsupported-call"
    evidence = "cpu"
    signatures = (
        Signature(r"ValueError: Unexpected keyword arguments: "),
        Signature(r"is only supported when use_reentrant=False"),
        Signature(r"torch\.utils\.checkpoint is incompatible with \.grad\(\)"),
        Signature(r"Checkpointing is not compatible with \.grad\(\)"),
    )
    supersedes = ("TL105",)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for use in run.checkpointing.uses:
            conditions = checkpointed(run, use, reentrant=True)
            if use.keywords and not conditions.ruled_out:
                yield from self._keywords(use.span, use.keywords, conditions, non_reentrant_remedy(use))
            else:
                yield from self._lost_gradients(run, use)

    def check_file(self, file: SourceFile, runs: Sequence[Run]) -> Iterator[Finding]:
        judged = {use.span for run in runs for use in run.checkpointing.uses if _judged_in_run(run, use)}
        for site in file.checkpoints:
            if not site.keywords or site.span in judged or site.use_reentrant.is_(True, None) is not Truth.YES:
                continue
            reasons = [*site.use_reentrant.labelled("checkpointing is reentrant"), *site.via]
            conditions = Conditions(Truth.MAYBE, reasons, ["whether a run reaches this call"])
            changes = rewrite(site.use_reentrant, False) or (SetKey(site.span, ("use_reentrant",), False),)
            yield from self._keywords(
                site.span, site.keywords, conditions, Remedy("set `use_reentrant` to false", changes)
            )

    def _keywords(
        self, call: Span | None, keywords: Sequence[Reason], conditions: Conditions, fix: Remedy
    ) -> Iterator[Finding]:
        names = [keyword.text for keyword in keywords]
        symptom = OWN_KEYWORD_ERROR if OWN_KEYWORDS & set(names) else f"Unexpected keyword arguments: {','.join(names)}"
        listed = ", ".join(f"`{name}`" for name in names)
        needs = (Reason(f"`{keyword.text}` needs the non-reentrant mode", keyword.span) for keyword in keywords)
        conditions.reasons[:0] = Reason("the checkpoint call", call), *needs
        return self.report(
            conditions,
            "this call",
            f"raise ValueError: reentrant checkpointing does not take {listed}",
            symptom=f"ValueError: {symptom}",
            remedies=[fix],
            help="pass the arguments by position, or bind them with `functools.partial`",
        )

    def _lost_gradients(self, run: Run, use: CheckpointUse) -> Iterator[Finding]:
        silent = "no gradient", "pass through the checkpointed block"
        fact, part, words, symptom = max(
            (
                use.partial_backward,
                "gradients are taken for chosen inputs only",
                ("taking gradients through the checkpointed block", "raise RuntimeError"),
                PARTIAL_BACKWARD,
            ),
            (use.hidden_inputs, "the inputs that need a gradient are inside a container", silent, ""),
            (use.hidden_outputs, "the block returns its tensors inside a container", silent, ""),
            key=lambda fault: fault[0].holds,
        )
        conditions = checkpointed(run, use, reentrant=True)
        conditions.require(fact, part)
        yield from self.report(
            conditions,
            *words,
            also=[Reason("the checkpoint call", use.span)] if use.span else (),
            symptom=symptom,
            remedies=[non_reentrant_remedy(use)],
            help="set `use_reentrant` to false",
        )


def _judged_in_run(run: Run, use: CheckpointUse) -> bool:
    return bool(use.keywords) and not checkpointed(run, use, reentrant=True).ruled_out
