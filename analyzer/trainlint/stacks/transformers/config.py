"""A model's config: from its config.json, through its own config class, or unknown."""

from __future__ import annotations

import os
from functools import partial
from pathlib import PurePath

from trainlint.model import Cause, Crash, Doubt
from trainlint.script.containers import Dict, get_or_none
from trainlint.script.convert import from_node
from trainlint.script.expressions import spread_keywords
from trainlint.script.imports import exported
from trainlint.script.objects import Class, Instance
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    Native,
    Unknown,
    Value,
    constant,
    each,
    is_none,
    join,
    or_else,
)
from trainlint.sources.documents import read_document
from trainlint.sources.refusals import refusal
from trainlint.stacks.core.copies import code_has, is_rewritten
from trainlint.stacks.core.logic import by_default, labelled_if
from trainlint.stacks.core.state import Modelled, RunState, library
from trainlint.stacks.torch.dtypes import as_dtype
from trainlint.stacks.transformers import hub

NOT_ON_DISK = Doubt("the model's config.json is not on disk", Cause.MODEL)
_ALIASES = {"dtype": "torch_dtype", "attn_implementation": "_attn_implementation"}
_LOADING_OPTIONS = frozenset({"cache_dir", "trust_remote_code", "revision", "token", "subfolder", "local_files_only"})
_DEFAULTS: dict[str, Value] = {
    "return_dict": TRUE,
    "use_return_dict": TRUE,
    "output_hidden_states": FALSE,
    "output_attentions": FALSE,
}
_NEST_ROPE_THETA = (
    *("gemma", "gemma2", "llama", "mistral", "mixtral", "olmo", "phi", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)
"""From transformers 5.0 their configs keep it in `rope_parameters`. Each was run on 5.27.1."""


class ModelConfig(Modelled):
    folder: str | None = None
    name: Value = UNKNOWN
    """The path or hub id that it was loaded from."""

    def call___init__(self, call: Call) -> None:
        for key, value in call.keywords.items():
            self.assign(self.ev, key, value)
        if call.more_keywords:
            self.store({OPEN: Unknown(NOT_ON_DISK)})
        if self._nests_rope_theta():
            self.store({"rope_theta": MISSING})

    def _nests_rope_theta(self) -> bool:
        is_stock = not self.cls and OPEN not in self.slots and "auto_map" not in self.slots
        is_listed = is_stock and constant(self["model_type"]) in _NEST_ROPE_THETA
        return is_listed and bool(self.state.since("transformers", "5.0").truth())

    def lacks(self, name: str) -> None:
        ev = self.ev
        if name == "rope_theta" and not (is_rewritten(ev, "transformers") or code_has(ev, r"\.rope_theta *=[^=]", ())):
            pin = ev.process.versions["transformers"].cited("has moved it")
            advice = 'read `rope_parameters["rope_theta"]`'
            ev.crash(Crash("model", "AttributeError", f"the config has no attribute '{name}'", (pin,), advice=advice))

    def assign(self, ev: object, name: str, value: Value) -> None:
        if name in ("dtype", "torch_dtype"):
            value = as_dtype(value)
            self.ev.write(self, "dtype", value)
        self.ev.write(self, name, value)
        if name in _ALIASES:
            self.ev.write(self, _ALIASES[name], value)

    def setting(self, name: str, default: Value = NONE) -> Value:
        """An entry that a config.json seldom holds, so that an unread one is taken to lack it."""
        return or_else(self[name], default)

    def fallback(self, name: str) -> Value:
        if name == "rope_theta" and self._nests_rope_theta():
            return MISSING
        if name in _DEFAULTS:
            return _DEFAULTS[name]
        if name == "_attn_implementation":
            return join((Const("sdpa"), Const("eager")), "transformers chooses the attention")
        if name in ("torch_dtype", "dtype") and self.folder:
            return NONE
        why = f"the model's config may set {name}" if self.folder else NOT_ON_DISK
        return join((Unknown(why), MISSING), why)

    def call_update(self, call: Call) -> None:
        self.as_dict().update(self.ev, call.get(0))

    def call_update_from_string(self, call: Call) -> None:
        text = constant(call.get(0, "update_str"))
        if not isinstance(text, str):
            self.ev.write(self, OPEN, UNKNOWN)
            return
        for name, _, value in (pair.partition("=") for pair in text.split(",")):
            self.assign(self.ev, name, Const(int(value)) if value.isdecimal() and len(value) < 20 else UNKNOWN)

    def class_attribute(self, name: str) -> Value | None:
        return Native(partial(load_config, self.state, cls=self.cls)) if name == "from_pretrained" else None


def remote_class(state: RunState, config: ModelConfig, auto_class: str) -> Value:
    """The class that the config's `auto_map` names: MISSING where it names none, Unknown where it is not on disk."""
    auto_map = config["auto_map"]
    reference = constant(get_or_none(auto_map, auto_class))
    if reference is None and auto_class.startswith("AutoModelFor"):
        reference = constant(get_or_none(auto_map, "AutoModel")) if state.framework else None
    if not isinstance(reference, str) or not config.folder:
        return MISSING
    repository, _, dotted = reference.rpartition("--")
    folder = (hub.code_folder(state, repository) if repository else None) or config.folder
    module_name, _, class_name = dotted.rpartition(".")
    module = state.ev.importer.load(os.path.join(folder, os.path.basename(module_name)))
    found = exported(module, class_name) if module else MISSING
    return (
        found
        if isinstance(found, Class)
        else Unknown(Doubt(f"{module_name}.py is not on disk, or does not parse", Cause.MODEL))
    )


def load_config(state: RunState, call: Call, cls: Class | None = None) -> ModelConfig:
    name = call.get(0, "pretrained_model_name_or_path")
    text = constant(name)
    subfolder = str(constant(call.get(None, "subfolder")) or "")
    path = os.path.join(text, subfolder).rstrip("/") if isinstance(text, str | PurePath) and str(text) else ""
    folder = hub.model_folder(state, path, call)
    config = _construct(state, cls, folder)
    config.name = name
    for key, value in call.keywords.items():
        if key not in _LOADING_OPTIONS and not (key.endswith("dtype") and constant(value) in ("auto", None)):
            config.assign(state.ev, key, value)
    return config


def _construct(state: RunState, cls: Class | None, folder: str | None) -> ModelConfig:
    document = read_document(state.ev.process.workspace, os.path.join(folder, "config.json")) if folder else None
    if document and (problem := refusal(document, "json")):
        state.ev.unreadable(problem)
    entries = from_node(document.root) if document and document.root else UNKNOWN
    init = Call()
    spread_keywords(state.ev, init, entries)
    plain = ModelConfig(state, "transformers.PretrainedConfig")
    plain.folder = folder if isinstance(entries, Dict) else None
    plain.construct(init)
    own = cls or remote_class(state, plain, "AutoConfig")
    custom = state.ev.call(own, init) if isinstance(own, Class) else plain
    if not isinstance(custom, ModelConfig):
        return plain
    custom.folder = plain.folder
    # A config class may keep its keywords from the base class, which from_pretrained then sets itself.
    custom.slots = {**plain.slots, **custom.slots}
    return custom


def use_cache(config: Value) -> Value:
    def read(option: Value) -> Value:
        if not isinstance(option, ModelConfig):
            return UNKNOWN
        default = by_default(True, "use_cache defaults to true")
        unread = join((default, UNKNOWN), NOT_ON_DISK)
        return option.setting("use_cache", unread if OPEN in option.slots else default)

    return each(config, read)


@library.class_(r"^transformers\.(.*\.)?(?!Auto|Generation|BitsAndBytes|GPTQ|Awq|Hqq|Eetq|Hf)[A-Z]\w*Config$")
def _config_class(state: RunState, name: str) -> Instance:
    return ModelConfig(state, name)


@library.function(r"^(transformers|modelscope)\.(.*\.)?(?!Generation)[A-Z]\w*Config\.from_pretrained$")
def _from_pretrained(state: RunState, call: Call, name: str) -> Value:
    return load_config(state, call)


class Quantization(Modelled):
    method: Value = UNKNOWN

    def call___init__(self, call: Call) -> None:
        self.store(call.keywords)
        method = self.class_name.removesuffix("Config").lower()
        self.method = self.state.here(method, "the model is quantized", call.span)
        if method == "bitsandbytes":
            self.method = bitsandbytes_method(call, call.get(0, "load_in_8bit", FALSE))

    def fallback(self, name: str) -> Value:
        return SOMETHING


def bitsandbytes_method(call: Call, eight: Value) -> Value:
    return labelled_if("4bit", call.get(None, "load_in_4bit", FALSE), labelled_if("8bit", eight, NONE))


@library.class_(*(f"transformers:{name}Config" for name in ("BitsAndBytes", "GPTQ", "Awq", "Hqq", "Eetq")))
def _quantization(state: RunState, name: str) -> Instance:
    return Quantization(state, name)


def quantization_of(given: Value, saved: Value) -> Value:
    """The method of a `quantization_config` argument, or else of the one in the model's config."""

    def method(option: Value) -> Value:
        if isinstance(option, Quantization):
            return option.method
        if not isinstance(option, Dict):
            return NONE if is_none(option) else UNKNOWN
        named = get_or_none(option, "quant_method")
        flags = Call([], {str(key): value for key, value in option.entries()})
        bnb = constant(named) in (None, "bitsandbytes")
        return bitsandbytes_method(flags, flags.get(None, "load_in_8bit", FALSE)) if bnb else named

    return each(each(given, method), lambda found: each(saved, method) if is_none(found) else found)
