"""A model's sizes, from its config and its architecture's row in knowledge/data/memory.json.

| Column | Meaning |
|---|---|
| `linears` | A layer's linear modules, and which of q, k, v, o, gate, up and down each one computes |
| `keys`, `defaults` | The config's own names for Llama's, and the values of those that it leaves out |
| `inner` | The share of `intermediate_size` that is the MLP's real width |
| `norm`, `norms`, `head_norms` | The kind of norm, how many a layer has, and whether queries and keys have their own |
| `fp32_softmax` | Whether eager attention upcasts its scores |
| `sdpa`, `fp32_logits` | The release of transformers from which SDPA is the default, and the loss upcasts the logits |
| `lora` | peft's default targets |
| `remote`, `halves_itself` | Its code comes with the checkpoint, and casts it to half precision unless `fp32` is set |
"""

from __future__ import annotations

from typing import Any, NamedTuple

from trainlint.knowledge.tables import load
from trainlint.model import Node

MLP_ROLES = ("gate", "up", "down")
MAX_SIZE = 2**24


class NoEstimate(Exception):
    """Too little is known. The message says what."""


class Linear(NamedTuple):
    name: str
    role: str
    """The first of those that it computes."""
    inputs: int
    outputs: int
    copies: int
    """One for each expert."""

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


class Shape:
    def __init__(self, model_type: str, config: Node) -> None:
        if model_type not in load("memory")["architectures"]:
            raise NoEstimate(f"the architecture {model_type} is not in trainlint's table")
        self.row, self._config = _row(model_type), config
        self.hidden, self.layers = self._size("hidden_size"), self._size("num_hidden_layers")
        self.heads, self.vocabulary = self._size("num_attention_heads"), self._size("vocab_size")
        head = self._size("head_dim", self.hidden // self.heads)
        self.queries = self.heads * head
        self.keys = head * (1 if self.setting("multi_query") else self._size("num_key_value_heads", self.heads))
        roles = " ".join(self.row["linears"].values()).split()
        self.gated = "gate" in roles
        self.inner = int(
            self._size("intermediate_size", 0 if self.gated else 4 * self.hidden) * self.row.get("inner", 1)
        )
        self.experts = self._size("num_local_experts", 1)
        self.active_experts = self._size("num_experts_per_tok") if self.experts > 1 else 1
        if self.setting("decoder_sparse_step") not in (None, 1):
            raise NoEstimate("only some of the model's layers have experts")
        self.linears = [self._linear(name, computes.split()) for name, computes in self.row["linears"].items()]
        self.layer_weights = sum(linear.size * linear.copies for linear in self.linears)
        self.embedding = self.vocabulary * self._size("embedding_size", self.hidden)
        self.positions = self._size("positions", 1) * self.hidden
        self.tied = bool(self.setting("tie_word_embeddings"))

    def setting(self, name: str) -> object:
        for key in (self.row["keys"].get(name), name):
            if key and (node := self._config.get(key)):
                if not node.known:
                    raise NoEstimate(f"the model's `{key}` is computed at run time")
                return node.value
        return self.row["defaults"].get(name)

    def _size(self, name: str, default: int = 0) -> int:
        size = self.setting(name) or default
        if type(size) is not int or not 0 < size < MAX_SIZE:
            raise NoEstimate(f"the model's config gives no usable `{self.row['keys'].get(name, name)}`")
        return size

    def _linear(self, name: str, roles: list[str]) -> Linear:
        widths = {"q": self.queries, "k": self.keys, "v": self.keys, "gate": self.inner, "up": self.inner}
        inputs = {"o": self.queries, "down": self.inner}.get(roles[0], self.hidden)
        outputs = sum(widths.get(role, self.hidden) for role in roles)
        return Linear(name, roles[0], inputs, outputs, self.experts if roles[0] in MLP_ROLES else 1)


def _row(model_type: str) -> dict[str, Any]:
    row: dict[str, Any] = load("memory")["architectures"][model_type]
    base = _row(row["like"]) if "like" in row else row
    return base | row | {column: base[column] | row.get(column, {}) for column in ("keys", "defaults")}
