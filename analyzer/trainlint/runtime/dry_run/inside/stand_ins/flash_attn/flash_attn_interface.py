"""The checks are those of csrc/flash_attn/flash_api.cpp. Windows, dropout and biases are accepted and not applied."""

from __future__ import annotations

from typing import Any

import torch


def refuse_unless(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _check(q: Any, k: Any, v: Any, dimensions: int) -> None:
    refuse_unless(q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    refuse_unless(k.dtype == q.dtype, "query and key must have the same dtype")
    refuse_unless(v.dtype == q.dtype, "query and value must have the same dtype")
    refuse_unless(q.dim() == k.dim() == dimensions, f"q and k must have {dimensions} dimensions")
    refuse_unless(q.shape[-1] <= 256, "FlashAttention forward only supports head dimension at most 256")
    refuse_unless(q.shape[-2] % k.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    refuse_unless(k.shape == v.shape and k.shape[-1] == q.shape[-1], "k and v must have q's head dimension")


def _attend(q: Any, k: Any, v: Any, scale: float | None, causal: bool) -> Any:
    k, v = (tensor.repeat_interleave(q.shape[-2] // k.shape[-2], -2) for tensor in (k, v))
    heads_first = (tensor.transpose(-3, -2).float() for tensor in (q, k, v))
    with torch.autocast("cpu", enabled=False):
        causal = causal and q.shape[-3] == k.shape[-3]
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal, scale=scale)
    return mixed.transpose(-3, -2).to(q.dtype).contiguous()


def _returned(output: Any, return_attn_probs: bool) -> Any:
    if return_attn_probs:
        raise NotImplementedError("the stand-in for flash-attn gives no attention probabilities")
    return output


def flash_attn_func(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False,
    window_size: Any = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    _check(q, k, v, 4)
    return _returned(_attend(q, k, v, softmax_scale, causal), return_attn_probs)


def flash_attn_varlen_func(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any,
    dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False, window_size: Any = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False, return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:  # fmt: skip
    _check(q, k, v, 3)
    refuse_unless(cu_seqlens_q.dtype == torch.int32, "cu_seqlens_q must have dtype int32")
    refuse_unless(cu_seqlens_k.dtype == torch.int32, "cu_seqlens_k must have dtype int32")
    output, queries, keys = torch.zeros_like(q), cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    for index in range(len(queries) - 1):
        own, seen = slice(*queries[index : index + 2]), slice(*keys[index : index + 2])
        output[own] = _attend(q[None, own], k[None, seen], v[None, seen], softmax_scale, causal)[0]
    return _returned(output, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *args, **kwargs)


def flash_attn_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(qkv: Any, cu_seqlens: Any, max_seqlen: Any, *args: Any, **kwargs: Any) -> Any:
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(qkv[:, 0], qkv[:, 1], qkv[:, 2], *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *args, **kwargs)


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Any:
    """transformers 5 imports it."""
    raise NotImplementedError("the stand-in for flash-attn has no paged cache")
