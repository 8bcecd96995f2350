"""The library features that a run uses, as `Run.features` names them."""

from __future__ import annotations

from dataclasses import replace

from trainlint.model import Fact, Reason
from trainlint.script.convert import to_fact
from trainlint.script.process import UnsetVariable
from trainlint.script.values import Const
from trainlint.stacks.core.state import RunState


def features_of(state: RunState) -> dict[str, Fact[bool]]:
    features = {f"import:{package}": Fact.of(True, reason) for package, reason in state.ev.process.imported.items()}
    features["patched-model"] = Fact.of(any(".modeling_" in name for name in state.ev.patches.slots))
    features["spread-model"] = to_fact(state.fact("model.is_spread"), bool)
    features["too-few-devices"] = _hides_devices(state)
    for unset, reached in list(state.records(UnsetVariable))[:1]:
        reason = Reason(f"{unset.name} is read from the environment", unset.span)
        features["rank-variable"] = replace(reached, reasons=(reason,))
    for key in state.facts.slots:
        if isinstance(key, tuple) and key[0] == "feature":
            features[key[1]] = to_fact(state.fact(key), bool)
    return features


def _hides_devices(state: RunState) -> Fact[bool]:
    """A list that the script spells out itself. One made from the rank is meant to be short."""
    chosen, launch = state.ev.environment["CUDA_VISIBLE_DEVICES"], state.plan.launch
    if type(chosen) is not Const or not chosen.literal or not chosen.value or not launch:
        return Fact.of(False)
    too_few = len(str(chosen.value).split(",")) < (launch.local_processes.value or 0)
    return Fact.of(too_few, Reason("the script leaves fewer GPUs visible", chosen.literal))
