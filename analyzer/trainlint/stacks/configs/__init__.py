"""The packages that give a program its settings: OmegaConf, Hydra and Fire. Each is imported when a run first calls it.

These models leave nothing out silently, so the cautious evaluator takes them at their word, as it does argparse's.
"""

from __future__ import annotations

from importlib import import_module

from trainlint.script.evaluator import Evaluator
from trainlint.script.library import Table
from trainlint.script.values import Call, Value

table: Table[Evaluator] = Table()


@table.function(r"^omegaconf\.", r"^hydra\.", r"^fire\.")
def _dispatch(ev: Evaluator, call: Call, name: str) -> Value | None:
    own: Table[Evaluator] = import_module(f"{__name__}.{name.partition('.')[0]}").table
    handler = own.function.find(name)
    return handler(ev, call, name) if handler else ev.outside(call, name)
