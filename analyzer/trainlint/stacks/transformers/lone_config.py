"""A file of Trainer's arguments whose script is not known. Keys that are not Trainer's are the script's own."""

from __future__ import annotations

from trainlint.model import Node
from trainlint.script.containers import Dict
from trainlint.script.convert import from_node
from trainlint.script.stdlib.files import with_exponents
from trainlint.script.values import FALSE, UNKNOWN, Call, Unknown
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.trainer import Trainer


def train(state: RunState, root: Node) -> None:
    why = "the script that reads these arguments is not known"
    state.ev.paths.branch([lambda: _train(state, root), lambda: state.note(keys.TRAINS, FALSE)], why)
    state.note(keys.CHECKPOINTING_ASKED, state.get(keys.CHECKPOINTING_ASKED, Unknown(why)))


def _train(state: RunState, root: Node) -> None:
    settings, arguments = with_exponents(from_node(root)), TrainingArguments(state)
    if not isinstance(settings, Dict) or not (table := arguments.table):
        return
    arguments.construct(Call([], {str(key): value for key, value in settings.entries() if key in table.names}))
    arguments.place = root.span
    trainer = Trainer(state, "transformers.Trainer").construct(Call([UNKNOWN, arguments]))
    state.ev.call_method(trainer, "train", Call())
