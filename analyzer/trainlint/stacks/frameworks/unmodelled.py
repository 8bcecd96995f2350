"""verl, OpenRLHF and torchtune: what their launch says, and that no more is known."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence

from trainlint.knowledge.trainers import TRAINERS
from trainlint.model import Cause, Fact, Launch, Node, Problem, Reason, Word
from trainlint.script.convert import from_fact
from trainlint.script.values import MISSING, Unknown
from trainlint.shell.flags import number_of
from trainlint.sources.documents import read_document
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState


def describe(state: RunState, launch: Launch) -> None:
    """A copy of the trainer in the project has been evaluated by now, and what that showed stands."""
    name = launch.trainer or ""
    trainer, settings = TRAINERS[name], dict(_settings(launch.arguments))
    config = settings.get("config") or settings.get("config-name")
    if config and config.text:
        path = os.path.normpath(os.path.join(launch.cwd, settings.get("config-path", Word("")).text or "", config.text))
        found = (file for file in (path, f"{path}.yaml") if state.ev.process.workspace.is_file(file))
        root = read_document(state.ev.process.workspace, file).root if (file := next(found, None)) else None
        settings = dict(_leaves(root or Node({}))) | settings
    state.revise(framework=name)
    if state[keys.TRAINS] is not MISSING:
        return
    why = f"trainlint has no model of {name}"
    state.note(keys.TRAINS, state.here(True, f"this starts {name}", launch.span))
    if (model := _first(settings, trainer.model)) and model.text:
        state.note(keys.MODEL_NAME, state.here(model.text, "the model is named here", model.span))
    if trainer.workers and launch.distributed.value is False:
        factors = [_count(settings, names) for names in trainer.workers]
        reasons = (reason for factor in factors for reason in factor.reasons)
        product = Fact.of(math.prod(factor.value or 0 for factor in factors), *reasons)
        state.note(keys.PROCESSES, from_fact(next((factor for factor in factors if not factor.known), product)))
    state.note(keys.SHARDING, Unknown(why))
    given = f", with the config {config.text}" if config and config.text else ""
    reason = f"{why}: it knows the launch{given}, but not the sharding, precision or checkpointing"
    state.ev.unchecked.insert(0, Problem(launch.span, reason, Cause.LIBRARY))


def _settings(words: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    """From `--name value`, `--name=value` and Hydra's `name=value`."""
    for word, after in zip(words, [*words[1:], Word(None)], strict=False):
        name, equals, value = (word.text or word.prefix).partition("=")
        if equals:
            yield name.lstrip("+-"), word.assigned or Word(word.text and value, word.span)
        elif name.startswith("--"):
            yield name.lstrip("-"), after


def _leaves(node: Node, prefix: str = "") -> Iterator[tuple[str, Word]]:
    for key, entry in node.entries.items():
        yield from _leaves(entry, f"{prefix}{key}.") if prefix.count(".") < 2 else ()
        if isinstance(entry.value, str | int) and "${" not in str(entry.value):
            yield prefix + key, Word(str(entry.value), entry.span)


def _first(settings: dict[str, Word], names: Sequence[str]) -> Word | None:
    return next((settings[name] for name in names if name in settings), None)


def _count(settings: dict[str, Word], names: Sequence[str]) -> Fact[int]:
    if word := _first(settings, names):
        return number_of(word, names[-1])
    return Fact.unknown(f"the launch does not set {names[-1]}", Reason("Ray starts the workers"))
