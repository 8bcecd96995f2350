"""What transformers 5 asks of a project's own model class. Read in modeling_utils.py of 5.0.0 to 5.27.1."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from trainlint.model import Crash, Span
from trainlint.script.containers import List
from trainlint.script.evaluator import Evaluator
from trainlint.script.functions import Function
from trainlint.script.objects import Class
from trainlint.script.values import FALSE, MISSING, TRUE, Site, Value, reasons_of
from trainlint.sources.python import Definition
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.core.copies import code_has, is_rewritten
from trainlint.stacks.core.logic import all_of, negation, test, truthy
from trainlint.stacks.torch.modules import Module
from trainlint.stacks.transformers.config import ModelConfig
from trainlint.stacks.transformers.pretrained import Pretrained

_CHECKED = (
    "all_tied_weights_keys",
    "from_pretrained",
    "post_init",
    "tie_weights",
    "_init_weights",
    "__init__",
    "PreTrainedModel",
)
_BLANK = ("None", "empty", "zeros")


def check_own_model(model: Value, config: ModelConfig, with_weights: bool, partitioned: Value) -> None:
    if not isinstance(model, Pretrained) or not model.cls or not model.state.since("transformers", "5.0").truth():
        return
    ev, cls = model.ev, model.cls
    if (model.has_other_bases and not _is_plain(cls)) or is_rewritten(ev, "transformers", *_CHECKED):
        return
    pin = ev.process.versions["transformers"].cited("needs it")

    def fail(when: Value, span: Span, error: str, message: str, advice: str) -> None:
        crash = Crash("model", error, message, (*reasons_of(when), pin), advice=advice, span=span)
        # Without evidence for a condition there is nothing to say.
        if when.truth():
            ev.crash(crash)

    finishes = not _is_plain(cls) or code_has(ev, r"\bpost_init\b|all_tied_weights_keys", cls.mro)
    if with_weights and not finishes:
        said = f"'{cls.name}' object has no attribute 'all_tied_weights_keys'"
        fail(TRUE, _header(cls), "AttributeError", said, "end its `__init__` with `self.post_init()`")
    tied = cls.member("_tied_weights_keys")
    if finishes and isinstance(tied, List) and not code_has(ev, r"\._tied_weights_keys *=|get_expanded_tied"):
        advice = 'make `_tied_weights_keys` a dict, such as {"lm_head.weight": "model.embed_tokens.weight"}'
        ties = truthy(config.setting("tie_word_embeddings", FALSE))
        fail(
            ties, _line_of(cls, "_tied_weights_keys"), "AttributeError", "'list' object has no attribute 'keys'", advice
        )
    tie = cls.member("tie_weights")
    if with_weights and isinstance(tie, Function) and len(tie.parameters()) == 1 and not tie.node.args.kwarg:
        said = f"{cls.name}.tie_weights() got an unexpected keyword argument"
        fail(TRUE, tie.span, "TypeError", said, "take `**kwargs`, and pass them on")
    has_old_flag = cls.member("_supports_flash_attn_2").truth() and cls.member("_supports_flash_attn") is MISSING
    if has_old_flag and _is_plain(cls) and not code_has(ev, r"\._supports_flash_attn *=|_can_dispatch|_adjust_attn"):
        asked = test(config.setting("_attn_implementation"), lambda name: name == "flash_attention_2")
        fail(
            all_of(asked, model.state.since("transformers", "5.4")),
            _line_of(cls, "_supports_flash_attn_2"),
            "ValueError",
            f"{cls.name} does not support Flash Attention 2 yet",
            "set `_supports_flash_attn = True`",
        )
    for name, span in _unfilled_buffers(model) if with_weights and negation(partitioned).truth() else ():
        advice = f"compute `{name}` again in the model's `_init_weights`"
        ev.trace.record(Crash("buffer", "", "", (pin,), name, advice=advice, span=span), span)


def _unfilled_buffers(model: Module) -> Iterator[tuple[str, Span]]:
    """A model is built on the meta device, and its buffers that are in no checkpoint are then left empty."""
    for cls in dict.fromkeys(module.cls for module in model.modules() if module.cls):
        constructor = cls.member("__init__")
        if isinstance(constructor, Function) and constructor.parameters() and _is_plain(cls):
            for statement in getattr(constructor.node, "body", ()):
                if (name := _computed_buffer(statement)) and _is_only_read(model.ev, cls, name):
                    yield name, constructor.closure.code.span(statement)


def _computed_buffer(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="register_buffer"), [ast.Constant(str(name)), value], [keyword])):
            is_blank = any(word in ast.unparse(value) for word in _BLANK)
            return name if ast.unparse(keyword) == "persistent=False" and name.isidentifier() and not is_blank else None
    return None


def _is_only_read(ev: Evaluator, cls: Class, name: str) -> bool:
    """Any mention outside its class may fill it, and transformers itself does beside `original_inv_freq`."""
    fills = rf"(?<!self)\.{name}\b|\.{name}( *=[^=]|\.data|\.\w+_\(|\[.*\] *=)|_\(self\.{name}\b"
    fills += r"|original_inv_freq|\b(named_)?buffers\(|_buffers\[|module\.(__init__|register_buffer)\("
    methods = (one for site in _sites(cls) for one in getattr(site.node, "body", ()) if isinstance(one, Definition))
    try:
        nodes = [node for method in methods for node in ast.walk(method.parse())]
    except Unreadable:
        return False
    registrations = sum(isinstance(node, ast.Constant) and node.value == name for node in nodes)
    return registrations == 1 and code_has(ev, rf"self\.{name}\b", cls.mro) and not code_has(ev, fills, cls.mro)


def _is_plain(cls: Class) -> bool:
    """Whether it inherits from no architecture, and from no class that is not known."""
    bases = (".Module", ".PreTrainedModel", ".GenerationMixin")
    return sum(not isinstance(one, Class) for one in cls.mro) == sum(one.endswith(bases) for one in cls.outside_bases)


def _sites(cls: Class) -> list[Site]:
    return [one.site for one in cls.mro if isinstance(one, Class)]


def _header(cls: Class) -> Span:
    start = cls.site.span
    return Span(start.path, start.line, start.column, start.line, start.column + len(f"class {cls.name}"), start.cell)


def _line_of(cls: Class, name: str) -> Span:
    for site in _sites(cls):
        for statement in getattr(site.node, "body", ()):
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
                return site.module.span(statement)
    return _header(cls)
