"""A two-block transformer in plain torch, so that probes work on any release of transformers, or on none."""

from __future__ import annotations

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .machine import DTYPES
from .recipe import Recipe

VOCABULARY = 64
WIDTH = 32
ADAPTER_RANK = 4


class Norm(nn.Module):  # type: ignore[misc]
    """An RMS norm whose weight is saved for the backward pass by a plain product, as in Llama."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        wide = hidden.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(hidden.dtype)


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm = Norm()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.dropout = nn.Dropout(0.0)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.norm(hidden)
        scores = self.query(normed) @ self.key(normed).transpose(-1, -2) / WIDTH**0.5
        values = self.value(normed)
        return hidden + self.dropout(self.out(scores.float().softmax(-1).to(values.dtype) @ values))


class TinyModel(nn.Module):  # type: ignore[misc]
    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens)
        if not hidden.requires_grad:
            hidden.requires_grad_()  # What transformers' `enable_input_require_grads` does.
        for block in self.blocks:
            if self.mode == "off":
                hidden = block(hidden)
            else:
                hidden = checkpoint(block, hidden, use_reentrant=self.mode == "reentrant")
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, 1), tokens.flatten())


def batch(device: torch.device) -> torch.Tensor:
    return torch.arange(16, device=device).reshape(2, 8)


def tune(model: TinyModel, recipe: Recipe) -> nn.Module:
    """Freeze weights or add adapters."""
    if recipe.adapter != "none":
        return _with_adapters(model, recipe)
    for block in model.blocks:
        block.key.requires_grad_(recipe.frozen == "none")
        block.norm.requires_grad_(recipe.frozen != "other")
    return model


def _with_adapters(model: TinyModel, recipe: Recipe) -> nn.Module:
    import peft

    dora = {"use_dora": True} if recipe.adapter == "dora" else {}  # Older releases lack the argument.
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=ADAPTER_RANK, target_modules=["query", "value"], **dora))
    for parameter in trainable(adapted):
        parameter.data = parameter.data.to(DTYPES[recipe.adapter_dtype])
    return adapted


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    # The default epsilon is zero in fp16.
    return torch.optim.AdamW(trainable(model), lr=1e-2, eps=1e-3)
