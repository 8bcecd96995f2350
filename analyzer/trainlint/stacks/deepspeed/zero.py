"""DeepSpeed configs: reading one, and what it says about the stage and the precision."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from trainlint.model import DeepSpeedConfig, Fact, Loader, Quirk, Reason
from trainlint.script.containers import Dict, get_or_none
from trainlint.script.convert import from_node, to_node
from trainlint.script.process import AbsentConfig
from trainlint.script.stdlib.files import absolute, parse_json_text
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    TRUE,
    UNKNOWN,
    Const,
    Either,
    Unknown,
    Value,
    constant,
    doubt_of,
    each,
    is_none,
    options,
    reasons_of,
)
from trainlint.sources.documents import read_document
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import by_default, citing, doubted, pick, test, truthy
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch import shards
from trainlint.stacks.torch.dtypes import DType

KNOWN_TO_TRANSFORMERS = Key[object]("the DeepSpeed config that transformers consults while loading")


@dataclass(frozen=True, eq=False)
class Config(Value):
    settings: Value
    named: tuple[Reason, ...] = ()
    parser: Literal["json", "hjson"] | None = None
    quirks: tuple[Quirk, ...] = ()
    generated: bool = False
    from_accelerate: bool = False
    doubt: str = ""
    """Why it may not be the run's config at all."""
    wanted: Value = NONE
    """The precision that "auto" stands for."""
    filled: bool = False
    """Whether a loader has filled in the "auto" values before a model is loaded."""
    initialises: Value = TRUE
    """Whether models are built under `zero.Init` at stage 3."""

    def get(self, *keys: str) -> Value:
        value = self.settings
        for key in keys:
            value = get_or_none(value, key)
        return value

    @property
    def sharding(self) -> Value:
        def name(stage: Value) -> Value:
            if is_none(stage):
                return Const("zero0", (*self.named, Reason("the config sets no ZeRO stage")))
            number = str(constant(stage)).removesuffix(".0")
            if not isinstance(stage, Const) or number not in ("0", "1", "2", "3"):
                return Unknown(doubt_of(stage))
            return Const(f"zero{number}", (*stage.reasons[:2], *self.named), stage.literal)

        legacy = constant(self.get("zero_optimization")) is True
        found = Const("zero1", self.named) if legacy else each(self.get("zero_optimization", "stage"), name)
        return doubted(found, self.doubt) if self.doubt else found

    @property
    def precision(self) -> Value:
        result: Value = by_default(DType.fp32, "the DeepSpeed config enables neither fp16 nor bf16")
        for dtype, block in ((DType.fp16, "fp16"), (DType.bf16, "bfloat16"), (DType.bf16, "bf16")):
            enabled = each(self.get(block, "enabled"), partial(self._enabled, dtype))
            result = pick(enabled, Const(dtype, reasons_of(enabled)), result)
        return result

    def _enabled(self, dtype: DType, value: Value) -> Value:
        if constant(value) != "auto":
            return truthy(value)
        return citing(test(self.wanted, lambda wanted: wanted is dtype), *reasons_of(value))


def read(state: RunState, source: Value, parser: Literal["json", "hjson"]) -> Value:
    """The `Config` that a path, dict or JSON string gives; None stays None, unless the user attached a config."""
    if state.plan.deepspeed:
        return _from_file(state, Const(state.plan.deepspeed), parser)
    if isinstance(source, Either | Unknown) and not state.plan.launch and (nearby := _nearby(state)):
        return nearby

    def one(option: Value) -> Value:
        if option.truth() is False:
            return NONE
        if not isinstance(option, Const):
            span = option.span if isinstance(option, Dict) else None
            return Config(option, (Reason("the DeepSpeed config", span),) if span else ())
        if str(option.value).lstrip().startswith("{"):
            return Config(parse_json_text(option), option.reasons)
        return _from_file(state, option, parser)

    if isinstance(source, Unknown) and not source.exists:
        return source
    return state.ev.for_each(
        source, lambda option: option if isinstance(option, Unknown) and not option.exists else one(option)
    )


def _from_file(state: RunState, path: Const, parser: Literal["json", "hjson"]) -> Value:
    written = state.ev.process.written(absolute(state.ev, path))
    return state.ev.for_each(written, partial(_as_written, state, path, parser))


def _as_written(state: RunState, path: Const, parser: Literal["json", "hjson"], written: Value) -> Config:
    """`written` is MISSING where the run leaves the file as it is saved."""
    ev, file = state.ev, absolute(state.ev, path)
    named = tuple(Reason("this DeepSpeed config is chosen", reason.span) for reason in path.reasons[:2] if reason.span)
    if written is not MISSING:
        return Config(written, named)
    if file is None or not ev.process.workspace.exists(file):
        if file:
            state.attempt(AbsentConfig(file, "DeepSpeed config", path), file)
        return Config(Unknown(f"the DeepSpeed config {path.value} is not on disk"), named)
    document = read_document(ev.process.workspace, file, "json")
    if document.problem:
        ev.unreadable(document.problem)
    settings = from_node(document.root) if document.root else Unknown(f"{os.path.basename(file)} does not parse")
    return Config(settings, named, parser, document.quirks)


def _nearby(state: RunState) -> Config | None:
    """The closest stage 3 config in the project, for a script that takes its config from a flag."""
    entry = state.plan.entry.path
    for path in sorted(state.plan.nearby_deepspeed, key=lambda path: -len(os.path.commonpath([path, entry]))):
        root = read_document(state.ev.process.workspace, path, "json").root
        if root and root.fact("zero_optimization", "stage").value == 3:
            return Config(from_node(root), doubt="nothing says which DeepSpeed config the script is given")
    return None


def amended(config: Value, **changes: Any) -> Value:
    return each(config, lambda option: replace(option, **changes) if isinstance(option, Config) else option)


def hand_to(state: RunState, config: Config, loader: Loader) -> None:
    """Note that a loader gets this config as it now stands."""
    if config.doubt:
        return
    if isinstance(config.settings, Unknown):
        state.uncheck(
            f"the DeepSpeed config was not checked: {config.settings.why}", next((r.span for r in config.named), None)
        )
    used = Fact.of(True, *config.named)
    root = to_node(config.settings)
    state.attempt(
        DeepSpeedConfig(root, loader, used, config.parser, config.quirks, config.generated, config.from_accelerate),
        loader,
    )


def known_to_transformers(state: RunState) -> Value:
    """`is_deepspeed_zero3_enabled()`."""

    def at_stage_3(config: Value) -> Value:
        if not isinstance(config, Config):
            return FALSE if config.truth() is False else Unknown(doubt_of(config))
        return pick(config.initialises, test(config.sharding, lambda sharding: sharding == "zero3"), FALSE)

    return each(state[KNOWN_TO_TRANSFORMERS], at_stage_3)


def partition_on_load(state: RunState, partitions: Value) -> Value:
    """The dtype of the shards that `from_pretrained` makes."""
    configs = [option for option in options(state[KNOWN_TO_TRANSFORMERS]) if isinstance(option, Config)]
    if not configs or partitions.truth() is False:
        return MISSING

    def load(config: Value) -> None:
        if isinstance(config, Config) and not config.filled and partitions.truth():
            hand_to(state, config, "zero.Init")

    state.ev.for_each(state[KNOWN_TO_TRANSFORMERS], load)
    dtype = configs[0].precision if len(configs) == 1 else UNKNOWN
    state.note(keys.SHARD_DTYPE, dtype)
    stages = (reason.span for reason in reasons_of(*(config.sharding for config in configs))[:2])
    reasons = tuple(
        Reason("under this ZeRO-3 config, transformers partitions each model as it loads", at) for at in stages
    )
    kept = (
        TRUE if configs[0].filled else doubted(TRUE, "transformers forgets an `HfDeepSpeedConfig` that nothing holds")
    )
    state.note(shards.INIT, shards.Unit(state, "zero.Init", reasons, kept))
    return dtype
