"""Builds a sketch of one of transformers' architectures: input layers, a stack of blocks and output layers."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from trainlint.model import Reason
from trainlint.script.values import UNKNOWN, Value, constant
from trainlint.sources.python import PythonModule, read_module
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.core.state import RunState
from trainlint.stacks.torch.functions import default_dtype
from trainlint.stacks.torch.layers import Embedding, Layer, LayerNorm, Linear, RmsNorm

USUAL_DEPTH = 32
MAX_DEPTH = 128

_PICKS_LAYERS = re.compile(r"layers?[\[.]|\.(layers?|h)\b|split\(.\..\)|\\d")
_NORM = re.compile(r"norm$|^ln_", re.IGNORECASE)

_UNNAMED_LAYOUT: dict[str, Any] = {
    "body": " body",
    "inputs": [" embedding", " positions"],
    "layers": " layers",
    "weights": [" attention. projection", " mlp. projection", " norm"],
    "outputs": [" norm"],
    "lm_head": "lm_head",
    "classifier": "score",
    "rms": True,
}
"""For architectures whose module names are not tabled. The spaces keep a script's attributes from matching."""


@dataclass(frozen=True)
class Architecture:
    layout: dict[str, Any] | None = None
    class_prefix: str = ""
    """Such as "Llama"; empty where it is not known."""
    config: Value = UNKNOWN
    scripted_rotary: tuple[Reason, ...] = ()
    """Set for a stand-in whose real code hands a TorchScript rotary's output to flash-attn."""

    @property
    def names(self) -> dict[str, Any]:
        return self.layout or _UNNAMED_LAYOUT

    @property
    def attention(self) -> str:
        return str(self.names["weights"][0].partition(".")[0])

    def class_named(self, suffix: str) -> str:
        return f"transformers.{self.class_prefix}{suffix}"


def new_layer(state: RunState, architecture: Architecture, name: str, is_input: bool) -> Layer:
    layer: Layer
    if not _NORM.search(name):
        layer = Embedding(state, "torch.nn.Embedding") if is_input else Linear(state, "torch.nn.Linear")
    elif architecture.names.get("rms"):
        layer = RmsNorm(state, architecture.class_named("RMSNorm"))
    else:
        layer = LayerNorm(state, "torch.nn.LayerNorm")
    return layer.add_weight(default_dtype(state))


def depth_of(state: RunState, architecture: Architecture) -> int:
    """How many blocks to sketch: all of them only where a script may pick some by number."""
    if (
        state.framework
        or not architecture.layout
        or not any(_picks_layers(state, path) for path in state.ev.importer.files)
    ):
        return 2
    stated = (constant(state.ev.attribute(architecture.config, key)) for key in ("num_hidden_layers", "n_layer"))
    return next((count for count in stated if isinstance(count, int) and 0 < count <= MAX_DEPTH), USUAL_DEPTH)


def _picks_layers(state: RunState, path: str) -> bool:
    try:
        return read_module(state.ev.process.workspace, path).ask(_names_a_layer)
    except Unreadable:
        return False


def _names_a_layer(module: PythonModule, _: str) -> bool:
    # Strings count, as in `"layers.3" in name`. Comments are blank in the mask.
    return any(module.masked[found.start()] != " " for found in _PICKS_LAYERS.finditer(module.text.content))
