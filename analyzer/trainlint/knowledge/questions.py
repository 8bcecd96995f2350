"""What can be wrong with a use of a library. Each function is a question for `Surface.ask`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from trainlint.knowledge.binding import Misfit, Shape, misfits
from trainlint.knowledge.declarations import CALLS
from trainlint.knowledge.namespace import Namespace, Symbol

_CALLED_THROUGH_A_VARIABLE = {"_get_train_sampler": ["1"]}
"""Read in `Trainer._get_dataloader` of transformers 4.52.0 and 5.27.1."""


class Use(NamedTuple):
    """An outside name; or a member of the classes `bases`, with `name` empty for their constructor."""

    name: str
    bases: tuple[str, ...] = ()
    on_instance: bool = False
    bound: bool = False
    """It is reached through an instance or `super()`, which supplies `self`."""

    def find(self, names: Namespace) -> Symbol:
        if not self.bases:
            owner, _, name = self.name.rpartition(".")
            return names.member(names.find(owner, as_owner=True), name)
        lineage = names.lineage([names.find(base) for base in self.bases])
        return names.inherited(lineage, self.name, self.on_instance) if self.name else names.constructor(lineage)


class BadCall(NamedTuple):
    function: str
    misfits: tuple[Misfit, ...]
    expected: str = ""
    """The parameters of the library's own method, where it is an override that does not fit."""


def missing_module(names: Namespace, dotted: str) -> str | None:
    return names.missing_module(dotted)


def missing_name(names: Namespace, use: Use) -> Symbol | None:
    return found if (found := use.find(names)).is_missing else None


def bad_call(names: Namespace, use: Use, shape: Shape) -> BadCall | None:
    found, is_bound = use.find(names), use.bound
    if found.kind == "class":
        found, is_bound = names.constructor(names.lineage([found])), True
    if found.kind != "function":
        return None
    kind, parameters, *_ = found.declared.split(" ")
    implicit = kind == "classmethod" or (kind == "def" and is_bound)
    faults = misfits(parameters, shape._replace(positional=shape.positional + implicit))
    return BadCall(found.path.partition(":")[2], tuple(faults)) if faults else None


def other_length(names: Namespace, use: Use, expected: int) -> int | None:
    """The length of the tuple that a function returns, where it is not the expected one."""
    returned = use.find(names).declared.split(" ")[2:]
    return int(returned[0]) if returned and int(returned[0]) != expected else None


def bad_override(
    names: Namespace, bases: tuple[str, ...], method: str, caller: str, own: str, replaced: frozenset[str]
) -> BadCall | None:
    """Whether the method refuses every call that `train` leads to, or every one in `caller` if that is given.

    `own` has the parameters of the project's override, if there is one. `replaced` names all that it overrides.
    """
    lineage = names.lineage([names.find(base) for base in bases])
    found = names.inherited(lineage, method)
    if found.kind != "function" or not found.declared.startswith("def "):
        return None
    expected = found.declared.split(" ")[1]
    uses = [use.split(" ") for name, use in _uses_from_train(names, lineage, replaced) if caller in ("", name)]
    calls = [details or _CALLED_THROUGH_A_VARIABLE.get(name, []) for name, *details in uses if name == method]
    if not calls or [] in calls or ["*"] in calls:
        return None
    faults = [misfits(own or expected, Shape(int(count) + 1, tuple(keywords))) for count, *keywords in calls]
    return BadCall(found.path.partition(":")[2], tuple(faults[0]), expected) if all(faults) else None


def _uses_from_train(names: Namespace, lineage: list[str], replaced: frozenset[str]) -> Iterator[tuple[str, str]]:
    reached = ["train"]
    for method in reached:
        for path in lineage if method not in replaced else ():
            uses = names.entry(path, method + CALLS)
            for use in uses or ():
                yield method, use
                reached += {use.partition(" ")[0]}.difference(reached)
            if not path or (uses is not None and "super" not in uses):
                break
