"""A file of Trainer's arguments whose script is not known. Keys that are not Trainer's are the script's own."""

from __future__ import annotations

from trainlint.model import Node
from trainlint.script.containers import Dict
from trainlint.script.convert import from_node
from trainlint.script.stdlib.files import with_exponents
from trainlint.script.values import FALSE, UNKNOWN, Call, Unknown
from trainlint.stacks.core.job import Job
from trainlint.stacks.transformers.arguments import TrainingArguments
from trainlint.stacks.transformers.trainer import Trainer


def train(job: Job, root: Node) -> None:
    why = "the script that reads these arguments is not known"
    job.ev.paths.branch([lambda: _train(job, root), lambda: job.note("trains", FALSE)], why)
    job.note("checkpointing.asked", job.state("checkpointing.asked", Unknown(why)))


def _train(job: Job, root: Node) -> None:
    settings, arguments = with_exponents(from_node(root)), TrainingArguments(job)
    if not isinstance(settings, Dict) or not (table := arguments.table):
        return
    arguments.construct(Call([], {str(key): value for key, value in settings.entries() if key in table.names}))
    arguments.place = root.span
    trainer = Trainer(job, "transformers.Trainer").construct(Call([UNKNOWN, arguments]))
    job.ev.call_method(trainer, "train", Call())
