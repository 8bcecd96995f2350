"""Which model types each release knows, and which Auto classes take them. scripts/model_types.py writes the table."""

from __future__ import annotations

from trainlint.knowledge.tables import coverage, load
from trainlint.model.versions import release
from trainlint.script.values import UNKNOWN, Const, External, Value, constant
from trainlint.stacks.core import keys, refusals
from trainlint.stacks.core.state import RunState
from trainlint.stacks.transformers.identity import Identity

_JUDGED_TASKS = ("CausalLM", "Seq2SeqLM", "MaskedLM", "SequenceClassification", "TokenClassification")
_REGISTER_TYPES = ("fla", "unsloth")


def stock_type(identity: Identity) -> Value:
    """The model's type, where it is certain that transformers' own code runs it."""
    config, state = identity.config, identity.state
    if not (isinstance(identity.cls, External) and identity.cls.name.startswith("transformers.")):
        return UNKNOWN
    model_type = identity.facts()[keys.MODEL_TYPE]
    if not isinstance(name := constant(model_type), str) or not refusals.is_stock(state, "transformers"):
        return UNKNOWN
    trusts = identity.call.get(None, "trust_remote_code").truth() is not False
    may_be_remote = config.cls or "auto_map" in config.slots or (trusts and not config.folder)
    # A package that registers an architecture is named after it, as `llava` and `mamba_ssm` are.
    registers = any(call.startswith("transformers.") and call.endswith(".register") for call in state.ev.outside_calls)
    registers |= any(one in _REGISTER_TYPES or one.startswith(name[:4]) for one in state.ev.process.imported)
    return UNKNOWN if identity.is_auto and (may_be_remote or registers) else model_type


def check_auto_class(state: RunState, identity: Identity, model_type: Value) -> None:
    timeline = load("model_types")["types"].get(constant(model_type))
    if not timeline or not identity.is_auto or state.framework in ("axolotl", "swift"):
        return
    assert isinstance(model_type, Const)
    version, name, site = state.ev.process.versions["transformers"], model_type.value, identity.call.site
    covered = coverage("model_types", version)
    tasks = covered.values(timeline)
    task = identity.class_name.removeprefix("AutoModelFor")
    # A framework, or a trainer that is given a name, picks the class by the model.
    callee = getattr(site.node, "func", None) if site and not state.framework else None
    is_chosen, reasons = getattr(callee, "attr", "").startswith("from_"), model_type.reasons
    if covered.newer:
        return
    if all(one is None for one in tasks):
        first = next(iter(timeline))
        is_new = release(first) > release(covered.releases[-1])
        message = f"The checkpoint has model type `{name}` but Transformers does not recognize this architecture."
        advice = f"install transformers {first} or later" if is_new else "install a release that still has it"
        state.ev.crash(refusals.crash("ValueError", message, (*reasons, version.cited("lacks it")), advice), site)
    elif is_chosen and task in _JUDGED_TASKS and not any(task in (one or "").split() for one in tasks):
        message = f"Unrecognized configuration class: {identity.class_name} takes no model of type `{name}`"
        fitting = [f"`AutoModelFor{one}`" for one in (tasks[-1] or "").split()]
        advice = f"load it with {' or '.join(fitting[:2]) or 'the class that its config.json names'}"
        state.ev.crash(refusals.crash("ValueError", message, reasons, advice), site)
