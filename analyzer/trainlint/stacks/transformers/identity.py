"""Which model a load refers to: its code on disk, a table entry that stands in for that code, or a stock one."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from trainlint.knowledge.architectures import model_type_of_class
from trainlint.model import Cause, Doubt, Reason
from trainlint.script.objects import Class
from trainlint.script.values import (
    MISSING,
    UNKNOWN,
    Call,
    Const,
    External,
    Unknown,
    Value,
    constant,
    or_else,
    reasons_of,
)
from trainlint.sites import scan_file
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import convert, doubted
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.checkpoint import Mode
from trainlint.stacks.transformers import catalogue
from trainlint.stacks.transformers.config import NOT_ON_DISK, ModelConfig, remote_class
from trainlint.stacks.transformers.pretrained import split_class_name
from trainlint.stacks.transformers.sketch import Architecture

MAX_TIED_WIDTH = 3072


@dataclass(frozen=True)
class StandIn:
    reason: Reason


@dataclass(frozen=True)
class Code:
    cls: Value
    sketch: Architecture
    """What to build if `cls` is an Auto class."""
    own_mode: Value = MISSING
    """The `Mode` that code which is not evaluated uses whatever it is told; unknown where it might have one."""


class Identity:
    def __init__(self, state: RunState, cls: Value, call: Call, config: ModelConfig) -> None:
        self.state, self.cls, self.call, self.config = state, cls, call, config
        given = call.get(0, "pretrained_model_name_or_path")
        self.name = convert(config.name if isinstance(given, ModelConfig) else given, _as_text)
        self.text: str = constant(self.name) or ""
        self.stock = catalogue.find("stock", self.text)
        self.class_name = cls.name.rpartition(".")[2] if isinstance(cls, External) else ""

    @property
    def is_auto(self) -> bool:
        return split_class_name(self.class_name)[0] == "Auto"

    @property
    def _hint(self) -> str:
        pair = shlex.quote(f"{self.text or '*'}=FOLDER")
        return f"give a copy with `--model-folder {pair}` or the `model-folders` setting"

    @property
    def may_tie_embeddings(self) -> bool:
        """The tabled families tie them only in their small models."""
        if isinstance(stated := self.config["tie_word_embeddings"], Const):
            return bool(stated.value)
        is_large = self.stock is not None and (self.stock.hidden_size or 0) > MAX_TIED_WIDTH
        return not is_large and constant(self.config["model_type"]) not in ("llama", "mistral", "qwen2", "qwen3")

    def code(self) -> Code:
        model_type = constant(self.config["model_type"]) or (self.stock.row["type"] if self.stock else None)
        layout = catalogue.layout(model_type)
        sketch = Architecture(layout, layout["types"][model_type] if layout else "", self.config)
        if not self.is_auto:
            return Code(self.cls, sketch)
        trusted = self.call.get(None, "trust_remote_code").truth()
        remote = remote_class(self.state, self.config, self.class_name)
        if isinstance(remote, Class) and (trusted is not False or not layout):
            return Code(remote, sketch)
        if remote is MISSING and self.config.folder:
            return Code(self.cls, sketch)
        if named := self._mode_of_named_file():
            return Code(self.cls, sketch, named)
        if custom := catalogue.find("custom", self.text):
            return self._stand_in(custom)
        if remote is MISSING and (self.stock or not trusted):
            return Code(self.cls, sketch)
        self.state.uncheck(
            Doubt(f"the code of the model {self.text or 'that it loads'} is not on disk; {self._hint}", Cause.MODEL),
            self.call.span,
        )
        return Code(self.cls, sketch, UNKNOWN)

    def _mode_of_named_file(self) -> Mode | None:
        """The user named a modeling file together with the run, and it has one hard-coded mode."""
        plan, workspace = self.state.plan, self.state.ev.process.workspace
        unread = [path for path in plan.code if path not in self.state.ev.importer.files]
        sites = [site for path in unread for site in scan_file(path, workspace, plan.root).checkpoints]
        if len({site.use_reentrant.values for site in sites}) != 1 or not sites[0].use_reentrant.known:
            return None
        stated = sites[0].use_reentrant
        reason = Reason("the model's own code chooses the mode", stated.literal or sites[0].callee)
        return Mode(Const(stated.value is not False, (reason,), stated.literal), True, sites[0].span)

    def _stand_in(self, entry: catalogue.Entry) -> Code:
        title, reentrant = entry.row["title"], entry.row["reentrant"]
        span = next((reason.span for reason in reasons_of(self.name) if reason.span), self.call.span)
        note = f"the model's code is not on disk, so a table entry for {title} stands in for it"
        self.state.trace.record(StandIn(Reason(note)), note)
        self.state.uncheck(Doubt(f"{note}; {self._hint}", Cause.MODEL), span)
        how = "leaves out use_reentrant" if reentrant else "hard-codes use_reentrant=False"
        reasons = (Reason("this model's own code chooses the mode", span), Reason(f"{title}'s code {how}"))
        mode: Value = Const(reentrant, reasons)
        rotary = Reason(f"under autocast, {title}'s TorchScript rotary hands float32 to its flash call", span)
        scripted = (rotary,) if entry.row.get("scripted_rotary") and entry.certain else ()
        mode = mode if entry.certain else doubted(mode, Doubt(f"the model is only named like {title}", Cause.INFERRED))
        return Code(self.cls, Architecture(None, "", self.config, scripted), Mode(mode))

    def facts(self) -> dict[Key[Any], Value]:
        return {
            keys.MODEL_NAME: self.name,
            keys.MODEL_TYPE: self._model_type(),
            keys.MODEL_HIDDEN_SIZE: self._hidden_size(),
            keys.MODEL_HEAD_SIZE: self._head_size(),
        }

    def _model_type(self) -> Value:
        if not self.is_auto and (by_class := model_type_of_class(self.class_name)):
            return Const(by_class, (Reason(f"the model is a {by_class}", self.call.span),))
        if self.config.folder or not self.stock or not self.stock.row["type"]:
            return or_else(self.config["model_type"], Unknown(NOT_ON_DISK))
        by_name = Const(self.stock.row["type"], reasons_of(self.name))
        return (
            by_name
            if self.stock.certain
            else doubted(by_name, Doubt("only its name says what the model is", Cause.INFERRED))
        )

    def _hidden_size(self) -> Value:
        if isinstance(stated := self.config["hidden_size"], Const):
            return stated
        tabled = self.stock.hidden_size if self.stock and not self.config.folder else None
        return Const(tabled, reasons_of(self.name)) if tabled else Unknown(NOT_ON_DISK)

    def _head_size(self) -> Value:
        config = self.config
        stated = next((config[key] for key in ("head_dim", "kv_channels") if constant(config[key])), None)
        width, heads = constant(config["hidden_size"]), constant(config["num_attention_heads"])
        divisible = isinstance(width, int) and isinstance(heads, int) and heads > 0
        return stated or (Const(width // heads) if divisible else UNKNOWN)


def _as_text(name: object) -> str | None:
    return str(name) if isinstance(name, str | PurePath) else None
