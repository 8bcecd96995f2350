"""Tokenizers. Nothing is known of what they give, but their calls tell how long a sample can be."""

from __future__ import annotations

from trainlint.script.evaluator import Evaluator
from trainlint.script.values import Call, Unknown, Value, doubt_of, each, is_none
from trainlint.stacks.core import keys
from trainlint.stacks.core.logic import test
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.feeding import Tokenized


class Tokenizer(Unknown):
    """Like any unknown, it stands for its own attributes too, and so for `encode` and `model_max_length`."""

    def __init__(self, why: str, limit: Value) -> None:
        super().__init__(why)
        self.limit = limit

    def invoke(self, ev: Evaluator, call: Call) -> None:
        if call.keywords.keys() & {"max_length", "padding", "truncation"}:
            given = call.get(None, "max_length")
            length = each(given, lambda one: self.limit if one is self or is_none(one) else one)
            pads = test(call.get(None, "padding"), lambda how: how == "max_length")
            ev.trace.record(Tokenized(length, pads), call.site)


@library.function(r"^transformers\.(.*\.)?\w*Tokenizer(Fast)?\.from_pretrained$")
def _tokenizer(state: RunState, call: Call, name: str) -> Value:
    state.note(keys.CALL.of(("tokenizer", call.site)), call)
    return Tokenizer(doubt_of(state.ev.outside(call, name)), call.get(None, "model_max_length"))
