"""What is done twice, or not at all, on the way from a model's output to its backward pass."""

from __future__ import annotations

from typing import NamedTuple

from trainlint.model import Reason
from trainlint.model.loop import LapseKind
from trainlint.script.values import TRUE, Call, Const, Hidden, Site, Value, constant, is_none, reasons_of
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.acts import SPENT, Need, certainty, expect, last_backwards
from trainlint.stacks.torch.tensors import Origin, Tensor, history_of, origin_of

OUTPUT = Hidden("of all that the layer of this weight has given, what depends on the least")
FUNCTIONS = {
    "Linear": "linear",
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "CrossEntropyLoss": "cross_entropy",
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "MSELoss": "mse_loss",
    "NLLLoss": "nll_loss",
    "KLDivLoss": "kl_div",
    "L1Loss": "l1_loss",
}
"""The function that each of these layers calls."""

_MEAN_LOSSES = frozenset(function for layer, function in FUNCTIONS.items() if layer.endswith("Loss"))
_MISMATCHES: dict[tuple[str, str], tuple[LapseKind, str, str]] = {
    ("cross_entropy", "softmax"): ("softmax-twice", "this gives probabilities", "this expects logits"),
    ("binary_cross_entropy_with_logits", "sigmoid"): (
        "sigmoid-twice",
        "this gives probabilities",
        "this expects logits",
    ),
    ("nll_loss", "linear"): ("no-log", "a linear layer gives logits here", "this expects log-probabilities"),
    ("nll_loss", "softmax"): ("no-log", "this gives probabilities", "this expects log-probabilities"),
    ("kl_div", "softmax"): ("no-log", "this gives probabilities", "this expects log-probabilities"),
    ("binary_cross_entropy", "linear"): (
        "no-sigmoid",
        "a linear layer gives logits here",
        "this expects probabilities",
    ),
}
_UNDIVIDED = Key("the latest backward pass was of a mean loss that nothing divided", bool)


class _Term(NamedTuple):
    """A loss function's call. It stays in the tensor's history, so that a flaw counts once a gradient flows there."""

    site: Site | None
    flaw: Need | None


def judged(state: RunState, function: str, call: Call, result: Value) -> Value:
    """The result of one of torch's functions, marked with its origin."""
    if not isinstance(result, Tensor):
        return result
    state.ev.site = call.site or state.ev.site
    if function not in _MEAN_LOSSES:
        return result.made_by(function) if function in ("softmax", "sigmoid", "linear") else result
    given = origin_of(call.get(0, "input"))
    flaw = None
    if mismatch := _MISMATCHES.get((function, given.kind)):
        kind, gives, expects = mismatch
        flaw = Need(kind, certainty(state.ev), (Reason(expects, call.span), _cited(gives, given)))
        if kind == "no-sigmoid":  # It raises at once.
            expect(state, flaw, call)
    result.depend_on(frozenset({_Term(call.site, flaw)}))
    reduction = call.get(None, "reduction")
    return result.made_by("mean" if is_none(reduction) or constant(reduction) == "mean" else "sum")


def causal_loss(loss: Tensor, call: Call, shifts: Value) -> None:
    """That of a language model, which `shifts` its labels by itself."""
    inputs, labels = origin_of(call.get(0, "input_ids")), origin_of(call.get(None, "labels"))
    if (inputs.kind, labels.kind) == ("[:-1]", "[1:]") and "shift_labels" not in call.keywords:
        reasons = (_cited("the labels are shifted here, and again in the model", labels),)
        flaw = Need("shifted-twice", all_of(shifts, certainty(loss.state.ev)), reasons)
        loss.depend_on(frozenset({_Term(call.site, flaw)}))
    loss.made_by("mean")


def backward(state: RunState, loss: Value, call: Call, divisor: Value) -> None:
    origin, steps = origin_of(loss), constant(divisor)
    terms = [source for source in history_of(loss) if isinstance(source, _Term)]
    is_alone = len(terms) == 1 and origin.kind in ("mean", "sum", "divided")
    for flaw in sorted((term.flaw for term in terms if term.flaw), key=lambda flaw: str(flaw.reasons)):
        expect(state, flaw._replace(is_fatal=is_alone), call)
    state.note(_UNDIVIDED, Const(origin.kind == "mean" and steps == 1))
    if isinstance(loss, Tensor) and loss.grad.truth():
        state.ev.write(loss, SPENT, TRUE)
    if origin.kind == "divided" and steps != 1 and steps == constant(origin.operand):
        again = Reason(f"this divides it by {steps} again", call.span)
        reasons = (_cited("the loss is divided here", origin), again, *reasons_of(divisor)[:1])
        expect(state, Need("divided-twice", TRUE, reasons, is_fatal=False), call)


def expect_divided(state: RunState, stepping: Reason, call: Call) -> None:
    """The optimizer steps in only some turns, or after an inner loop of backward passes."""
    ev = state.ev
    for act in last_backwards(state)[:1] if state[_UNDIVIDED].truth() else ():
        inner = act.loops[len(ev.loops) :]
        count = inner[0].turns if inner and inner[0].repeats else None
        if ev.periodic and not act.is_periodic:
            count = constant(ev.loops[-1].modulus)
        if (isinstance(count, int) and count > 1) or ev.cautious:
            reasons = (Reason(f"{count} mean losses are summed for each step", act.span), stepping)
            expect(state, Need("undivided", TRUE, reasons, ("divide",), is_fatal=False), call)


def _cited(text: str, origin: Origin) -> Reason:
    return Reason(text, origin.site and origin.site.span)
