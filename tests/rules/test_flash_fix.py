"""TL201's fix, run on real tensors against a stand-in that refuses what the kernel refuses."""

import json
import subprocess

import pytest

from support import cpu_stack
from support.projects import write
from trainlint.engine import Checker

# The checks of mha_fwd in flash-attn 2's csrc/flash_attn/flash_api.cpp, but for the device.
KERNEL = """
    import torch

    seen = []

    def flash_attn_func(q, k, v, causal=False):
        if q.dtype not in (torch.float16, torch.bfloat16):
            raise RuntimeError("half precision only")
        if not q.dtype == k.dtype == v.dtype:
            raise RuntimeError("one dtype only")
        if any(t.stride(-1) != 1 for t in (q, k, v)):
            raise RuntimeError("the last dimension must be contiguous")
        seen.append(q.dtype)
        with torch.autocast("cpu", enabled=False):
            heads = (t.float().transpose(1, 2) for t in (q, k, v))
            out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal)
        return out.transpose(1, 2).to(q.dtype)

    def flash_attn_qkvpacked_func(qkv):
        return flash_attn_func(*qkv.unbind(2))
"""
VERSION_3 = """
    import flash_attn

    def flash_attn_func(q, k, v):
        return flash_attn.flash_attn_func(q, k, v), "softmax_lse"
"""
MODULE = """
from flash_attn_interface import flash_attn_func as version_3
from flash_attn import flash_attn_func, flash_attn_qkvpacked_func
from torch import nn, ones, stack
from torch.nn.functional import scaled_dot_product_attention as sdpa


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x, flash=True):
        q, k, v = self.inner(x).chunk(3, -1)
        angle = ones(8)
        {}
        return self.outer(out)
"""
BODIES = {
    "plain": "out = flash_attn_func(q, k, v, causal=True)",
    "rotary": "q, k = q * angle, k * angle\n        out = flash_attn_func(q, k, v)",
    "expressions": "out = flash_attn_func(\n            q * angle, v=v,\n            k=k * angle,\n        )[:]",
    "key_as_value": "out = flash_attn_func(q * angle, k, k)",
    "packed": "out = flash_attn_qkvpacked_func(stack([q, k, v], 2) * angle)",
    "twice": "half_q = flash_attn_func(q * angle, k, v) + flash_attn_func(k, q * angle, v)\n        out = half_q",
    "indexed": "out = version_3(q * angle, k, v)[0]",
    "unpacked": "out, _ = version_3(\n            q * angle, k, v\n        )",
    "maybe_tuple": "out = version_3(q * angle, k, v)\n        out = out[0] if isinstance(out, tuple) else out",
    "fallback": "if flash:\n            out = flash_attn_func(q * angle, k, v)\n"
    "        if not flash:\n            out = sdpa(q, k, v)",
}
DRIVER = """
    import importlib, json, sys, torch, flash_attn

    def step(module, weights, autocast, **options):
        torch.manual_seed(0)
        model = importlib.import_module(module).Attention().to(weights)
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            out = model(torch.randn(1, 4, 2, 8).to(weights), **options)
        out.float().sum().backward()
        assert model.inner.weight.grad.abs().sum() > 0
        return out

    fp32, fp16, bf16 = torch.float32, torch.float16, torch.bfloat16
    crashes = {}
    for name in sys.argv[1:]:
        crashes[name] = 0
        for weights, autocast in [(fp32, None), (fp16, None), (bf16, None), (fp32, bf16), (fp32, fp16)]:
            flash_attn.seen.clear()
            out = step(f"fixed.{name}", weights, autocast)
            assert out.dtype == (autocast or weights), name
            assert weights is fp32 or set(flash_attn.seen) == {weights}, name
            try:
                assert torch.equal(out, step(f"broken.{name}", weights, autocast)), name
            except RuntimeError:
                crashes[name] += 1
    assert torch.equal(*(step(f"{twin}.fallback", fp32, None, flash=False) for twin in ("fixed", "broken")))
    print(json.dumps(crashes))
"""


def fixed_modules(root):
    modules = {f"{name}.py": MODULE.format(body) for name, body in BODIES.items()}
    contents = Checker().fix([str(write(root / "broken", modules))], unsafe=True).contents
    return write(root / "fixed", {name: contents[str(root / "broken" / name)] for name in modules})


def test_the_fix_is_a_guard(tmp_path):
    assert Checker().check([str(fixed_modules(tmp_path))]).findings == ()


@pytest.mark.stack
def test_fixed_modules_train_in_every_precision_and_what_worked_is_unchanged(tmp_path):
    fixed_modules(write(tmp_path, {"flash_attn.py": KERNEL, "flash_attn_interface.py": VERSION_3, "driver.py": DRIVER}))
    command = [cpu_stack.python(), "driver.py", *BODIES]
    done = subprocess.run(command, cwd=tmp_path, env=cpu_stack.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == dict.fromkeys(BODIES, 5) | {"plain": 1}


def test_four_names_for_unpad_input_get_a_star(tmp_path):
    code = "from flash_attn.bert_padding import unpad_input\nx, indices, starts, longest{} = unpad_input(x, mask)\n"
    write(tmp_path, {"model.py": code.format(""), "requirements.txt": "flash-attn==2.8.3"})
    assert Checker().fix([str(tmp_path)]).contents == {str(tmp_path / "model.py"): code.format(", *_").encode()}
