import re
from collections.abc import Iterator

from trainlint.knowledge.architectures import layer_classes, model_type_of_class
from trainlint.knowledge.tables import coverage
from trainlint.model import Conditions, Finding, Model, Remedy, Rule, Run, Signature
from trainlint_rules._names import nearest
from trainlint_rules._step import in_training, rewrite

NOT_FOUND = "Could not find the transformer layer class"
WORDS = re.compile(r"[a-z]+|\d+")
BLOCK_SUFFIXES = ("DecoderLayer", "Block", "EncoderLayer", "Layer")
"""How architectures name their repeated block, likeliest first."""


class FsdpWrapClass(Rule):
    """The layer class that FSDP is told to wrap is not in the model.

    accelerate, Trainer and peft look up each name in `transformer_layer_cls_to_wrap` among the model's modules, and
    stop if one is absent. It is usually left over from another model.

    The model's classes come from its own code, and from a table of transformers' architectures. It is a warning where
    only the model's name suggests the architecture. Models that embed any other, such as LLaVA, are not checked.

    ## Example

    ```yaml
    fsdp_config:
      fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
      fsdp_transformer_layer_cls_to_wrap: LlamaDecoderLayer  # the model is a Qwen2
    ```

    ## Remedy

    Name the model's own block. For a transformers model you can also drop the key, since the model lists its blocks.

    ## Fix safety

    Unsafe: the suggested class is chosen by its name.

    ## Source

    Read from `set_auto_wrap_policy` in accelerate 0.16 to 1.16. The table is generated from transformers' releases.
    Run on a CPU through Trainer, on accelerate 1.10.1.
    """

    code = "TL311"
    name = "fsdp-wrap-class"
    evidence = "cpu"
    signatures = (Signature(NOT_FOUND),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        named = run.fsdp.wrap_classes
        classes = _classes(run.model) if any(named.values) else None
        absent = [name for names in named.values for name in names if classes and _is_absent(name, classes)]
        if not classes or not absent or _fits_the_name(absent[0], run.model):
            return
        conditions = in_training(run)
        conditions.require(named, "this class is to be wrapped", lambda names: absent[0] in names)
        conditions.require(run.sharding, "FSDP is on", lambda sharding: sharding.startswith("fsdp"))
        _model_is_known(conditions, run)
        block = nearest(absent[0], classes, cutoff=0.9) or _block(classes)
        replaceable = block is not None and named.value == (absent[0],)
        yield from self.report(
            conditions,
            "the run",
            f"stop at start-up: the model has no `{absent[0]}` for FSDP to wrap",
            symptom=f"ValueError: {NOT_FOUND} {absent[0]} in the model.",
            remedies=[Remedy(f"wrap `{block}`", rewrite(named, block) if replaceable else ())],
            help=f"did you mean `{block}`?" if block else "name a class that the model is built from",
        )


def _classes(model: Model) -> frozenset[str] | None:
    """All that there is evidence for; None where the model may hold any class."""
    own = frozenset[str]().union(*model.own_classes.values)
    if model.stock.value is False:
        return own
    tabled = [layer_classes(model_type) for model_type in model.model_type.values]
    return own.union(*filter(None, tabled)) if tabled and all(tabled) else None


def _is_absent(name: str, classes: frozenset[str]) -> bool:
    """torch's, peft's and other libraries' modules are in no table, so a name must look like a model's own block."""
    foreign = model_type_of_class(name) is not None and name.endswith(BLOCK_SUFFIXES) and name not in BLOCK_SUFFIXES
    own_looking = name.endswith("DecoderLayer") and not name.startswith("Transformer")
    return name not in classes and (foreign or own_looking or nearest(name, classes, cutoff=0.85) is not None)


def _fits_the_name(wrapped: str, model: Model) -> bool:
    """An architecture read off a name loses to the user's word: "Mistral-Small-4" may have `Mistral4` layers."""
    family = set(WORDS.findall(model_type_of_class(wrapped) or ""))
    named = {word for name in model.name.values for word in WORDS.findall(name.lower())}
    by_name = not model.model_type.known or model.model_type.span == model.name.span
    return by_name and bool(family) and family <= named


def _model_is_known(conditions: Conditions, run: Run) -> None:
    model = run.model
    if not model.own_classes.known:
        conditions.doubt("which classes the model's own code adds")
    if model.stock.value is False:
        conditions.reasons += model.own_classes.labelled("the model is built here")
        return
    conditions.require(model.model_type, f"the model is a {' or '.join(model.model_type.values)}")
    covered = coverage("transformers", run.versions["transformers"])
    if covered.newer:
        conditions.doubt(f"whether this release has the class ({covered.gap})")


def _block(classes: frozenset[str]) -> str | None:
    by_length = sorted(classes, key=lambda name: (len(name), name))
    return next((name for suffix in BLOCK_SUFFIXES for name in by_length if name.endswith(suffix)), None)
