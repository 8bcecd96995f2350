"""What evaluating a model inside its training needs: no graph, and `train()` afterwards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainlint.model import Reason
from trainlint.script.values import MISSING, TRUE, Call, Const
from trainlint.stacks.core.keys import Key
from trainlint.stacks.torch.acts import Need, did, expect, last_backwards, training_loops
from trainlint.stacks.torch.batches import through_loader
from trainlint.stacks.torch.dtypes import NO_GRAD
from trainlint.stacks.torch.gradients import is_stepped

if TYPE_CHECKING:
    from trainlint.stacks.torch.modules import Module

GRADIENTS_SWITCHED = Key("autograd may have been turned off in a way that is not followed", bool)


def switch(model: Module, call: Call, trains: bool | None) -> None:
    """`train()` or `eval()`, before it takes effect."""
    if trains is not False:
        did(model.ev, "train", model, call)
    elif (loops := training_loops(model.state)) and is_stepped(model) and _mode_matters(model):
        again = Reason("it trains again here", last_backwards(model.state)[0].span)
        reasons = (Reason("nothing in the loop undoes this", call.span), again)
        expect(model.state, Need("no-train", TRUE, reasons, ("train",), model, [model], loops, is_fatal=False), call)


def _mode_matters(model: Module) -> bool:
    """A pretrained model starts in evaluation mode, so there it is the script's `train()` that counts."""
    mode = model["training"]
    if mode is not MISSING:
        return mode.truth() is not False
    return any("Dropout" in part.base or "BatchNorm" in part.base for part in model.each_module())


def forward(model: Module, call: Call) -> None:
    """The script itself calls the model."""
    state, mode = model.state, model["training"]
    if not isinstance(mode, Const) or mode.value or state.ev.contexts[NO_GRAD] is not MISSING:
        return
    if (loops := through_loader(state.ev.loops)) and state[GRADIENTS_SWITCHED] is MISSING and is_stepped(model):
        reasons = (Reason("this pass in evaluation mode builds a graph", call.span),)
        expect(state, Need("no-no-grad", TRUE, reasons, ("backward",), None, (), loops, is_fatal=False), call)
