"""The library features that a run uses, as `Run.features` names them."""

from __future__ import annotations

from dataclasses import replace

from trainlint.model import Fact, Reason
from trainlint.script.convert import to_fact
from trainlint.script.process import UnsetVariable
from trainlint.script.values import FALSE, Const, or_else
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState
from trainlint.stacks.peft.checks import unapplied_adapter


def features_of(state: RunState) -> dict[str, Fact[bool]]:
    imported = state.ev.process.imported
    features = {f"import:{package}": to_fact(or_else(line, FALSE), bool) for package, line in imported.items()}
    features["patched-model"] = Fact.of(any(".modeling_" in name for name in state.ev.patches.slots))
    features["spread-model"] = to_fact(state.get(keys.MODEL_IS_SPREAD), bool)
    features["unapplied-adapter"] = to_fact(unapplied_adapter(state), bool)
    features["too-few-devices"] = _hides_devices(state)
    for unset in state.trace.events(UnsetVariable)[:1]:
        reason = Reason(f"{unset.what.name} is read from the environment", unset.what.span)
        features["rank-variable"] = replace(unset.reached, reasons=(reason,))
    return features | {name: to_fact(state.get(keys.feature(name)), bool) for name in state.subjects(keys.FEATURE)}


def _hides_devices(state: RunState) -> Fact[bool]:
    """A list that the script spells out itself. One made from the rank is meant to be short."""
    chosen, launch = state.ev.environment["CUDA_VISIBLE_DEVICES"], state.plan.launch
    if type(chosen) is not Const or not chosen.literal or not chosen.value or not launch:
        return Fact.of(False)
    too_few = len(str(chosen.value).split(",")) < (launch.local_processes.value or 0)
    return Fact.of(too_few, Reason("the script leaves fewer GPUs visible", chosen.literal))
