"""Make any transformers config narrow and shallow, by the names of its keys. The vocabulary stays."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .patching import around
from .progress import job, shrunk

HEADS, HEAD_SIZE, LAYERS = 2, 48, 3 if job.fuller else 2
AFFORDABLE_PARAMETERS = 170e6

_HIDDEN = re.compile(r"(vision_)?(embed_dim|hidden_size|n_embd|n_embed|d_model|dim|model_dim|width)")
_WIDTH = re.compile(
    rf"{_HIDDEN.pattern}|.*(intermediate|ffn|hidden|embed|embedding|projection|proj|inner)_(size|dim)|d_ff|n_inner|d_inner"
)
_HEADS = re.compile(r"(num|n|encoder|decoder)_(attention_)?heads?")
_KEY_HEADS = re.compile(r"(num|n)_(key_value|kv)_heads|multi_query_group_num|n_head_kv|kv_n_heads|num_query_groups")
_HEAD_SIZE = re.compile(r"head_dim|head_size|kv_channels|d_kv|attention_head_dim")
_DEPTH = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(encoder|decoder)_layers|depth")
_EXPERTS = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_CHOSEN_EXPERTS = re.compile(r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts")
_EXPERT_GROUPS = re.compile(r"n_group|topk_group")
# Settings that only fit the real head size, or that name layers by their number.
_TIED_TO_HEAD_SIZE = re.compile(
    r"rope_section|long_factor|rotary_(dim|pct|emb_fraction)|rope_head_dim|partial_rotary_factor': 0"
)
_TIED_TO_DEPTH = re.compile(r"(layer|block|visual)\w*(index|indices|ids|idx)|_layers$|feature_layer|shared_layers")


@dataclass
class Narrowed:
    widths: dict[int, int] = field(default_factory=dict)
    """Widths that were equal stay equal, also between the configs of a model's parts."""
    hidden: tuple[int, int] | None = None
    """The widest model's real and narrow width."""
    vocabulary: int = 0


narrowed = Narrowed()


def _is_config(value: Any) -> bool:
    return any(base.__name__.lower() == "pretrainedconfig" for base in type(value).__mro__)


def _parts(config: Any) -> Iterator[dict[str, Any]]:
    """Custom configs keep a part's settings in a plain dict."""
    settings = config if isinstance(config, dict) else vars(config)
    yield settings
    for value in settings.values():
        if _is_config(value) or (isinstance(value, dict) and _sizes(value, _HIDDEN) and _sizes(value, _DEPTH)):
            yield from _parts(value)


def _sizes(settings: dict[str, Any], pattern: re.Pattern[str]) -> dict[str, int]:
    return {
        key: size for key, size in settings.items() if type(size) is int and size > 0 and pattern.fullmatch(str(key))
    }


def _hidden(settings: dict[str, Any]) -> int:
    """Where a config has two, as a vision tower's does, the smaller is its own and the other its output's."""
    sizes = _sizes(settings, _HIDDEN).values()
    heads = max(_sizes(settings, _HEADS).values(), default=1)
    return min([size for size in sizes if size % heads == 0] or sizes, default=0)


def _is_affordable(parts: list[dict[str, Any]]) -> bool:
    def parameters(settings: dict[str, Any]) -> int:
        width, experts = _hidden(settings), max(_sizes(settings, _EXPERTS).values(), default=1)
        layers = sum(_sizes(settings, _DEPTH).values())
        return int(width * ((4 + 8 * experts) * width * layers + (settings.get("vocab_size") or 0)))

    return sum(map(parameters, parts)) <= AFFORDABLE_PARAMETERS


def narrow(config: Any, even_if_affordable: bool) -> None:
    parts = sorted(_parts(config), key=_hidden, reverse=True)
    vocabularies = (size for part in parts for size in _sizes(part, re.compile(r".*vocab_size")).values())
    narrowed.vocabulary = max(narrowed.vocabulary, *vocabularies, 0)
    if _is_affordable(parts) and not even_if_affordable:
        return
    for settings in parts:
        changes = {**_widths(settings), **_experts(settings), **({} if job.deep else _depths(settings))}
        changes = {key: value for key, value in changes.items() if value != settings[key]}
        if changes:
            shrunk("model", [settings[key] for key in changes if type(settings[key]) is int], changes)
            settings.update(changes)


def _widths(settings: dict[str, Any]) -> dict[str, Any]:
    hidden, heads = _hidden(settings), _sizes(settings, _HEADS)
    count = max(heads.values(), default=0)
    if not hidden or hidden in narrowed.widths.values():
        return {}
    head_size = hidden // count if count else HEAD_SIZE
    keeps_heads = job.fuller or head_size > 256 or bool(_TIED_TO_HEAD_SIZE.search(repr(settings)))
    new_count = min(count, HEADS) or HEADS
    new_hidden = narrowed.widths.get(hidden) or new_count * (head_size if keeps_heads else min(head_size, HEAD_SIZE))
    if new_hidden >= hidden:
        return {}
    narrowed.widths[hidden] = new_hidden
    narrowed.hidden = max(narrowed.hidden or (0, 0), (hidden, new_hidden))
    changes = dict.fromkeys(heads, new_count)
    for key, size in _sizes(settings, _WIDTH).items():
        if size > new_hidden:
            changes[key] = narrowed.widths.setdefault(size, max(round(size * new_hidden / hidden / 32), 1) * 32)
    for key, size in _sizes(settings, _KEY_HEADS).items():
        changes[key] = new_count if size == count else 1
    for key, size in _sizes(settings, _HEAD_SIZE).items():
        changes[key] = new_hidden // new_count if size == head_size else size if keeps_heads else min(size, HEAD_SIZE)
    return changes


def _experts(settings: dict[str, Any]) -> dict[str, Any]:
    """Every token goes to every expert, so that a random router leaves none unused."""
    chosen = max(_sizes(settings, _CHOSEN_EXPERTS).values(), default=0)
    fewer = {key: min(count, max(chosen, 2)) for key, count in _sizes(settings, _EXPERTS).items() if chosen}
    return {**fewer, **dict.fromkeys(_sizes(settings, _EXPERT_GROUPS) if fewer else (), 1)}


def _depths(settings: dict[str, Any]) -> dict[str, Any]:
    """Enough layers to have one of each kind."""
    depths = _sizes(settings, _DEPTH)
    lists = {key: value for key, value in settings.items() if isinstance(value, (list, tuple)) and value}
    per_layer = {key: value for key, value in lists.items() if len(value) in depths.values() and len(value) > LAYERS}
    if any(_TIED_TO_DEPTH.search(key) for key in lists.keys() - per_layer.keys()):
        return {}
    firsts = [value.index(kind) + 1 for value in per_layer.values() for kind in value if isinstance(kind, str)]
    depth = max(LAYERS, *firsts, (settings.get("first_k_dense_replace") or 0) + 1)
    return {
        **{key: min(real, depth) for key, real in depths.items()},
        **{key: value[:depth] for key, value in per_layer.items()},
    }


_loading = 0


@around("transformers.configuration_utils", "PretrainedConfig.from_dict")
def _loaded(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Narrowed as it is read, so that a head which the script sizes by the config fits."""
    global _loading
    _loading += 1
    try:
        result = original(*args, **kwargs)
    finally:
        _loading -= 1
    if not _loading:
        narrow(result[0] if isinstance(result, tuple) else result, even_if_affordable=not job.deep)
    return result


@around("transformers.modeling_utils", "PreTrainedModel.__init__")
def _built(original: Any, model: Any, config: Any = None, *args: Any, **kwargs: Any) -> None:
    """For a config that the script has made itself."""
    if _is_config(config):
        narrow(config, even_if_affordable=False)
    original(model, config, *args, **kwargs)
