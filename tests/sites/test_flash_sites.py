import re
from textwrap import dedent, indent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.site_projects import scan

HEAD = "import torch\nfrom flash_attn import flash_attn_func\n"
CALL = "flash_attn_func(q, k, v)"
CAST = "q, k, v = q.half(), k.half(), v.half()"
HALF = "(torch.float16, torch.bfloat16)"


def function(body, helpers=""):
    """A module whose `attend` has this body, followed by the kernel call unless it has its own."""
    body = body if "flash_attn_func" in body else f"{body}\nreturn {CALL}"
    return f"{HEAD}{dedent(helpers)}\ndef attend(self, q, k, v, mask):\n{indent(body, '    ')}\n"


def guarded(code, **modules):
    file = scan(code, **modules)
    assert file.problems == ()
    return [site.guard is not None for site in file.flash_calls]


UNGUARDED = {
    "nothing": function("pass"),
    "to a device": function("q, k, v = q.to(device), k.to('cuda'), v.to(q.device)"),
    "to float32": function("q, k, v = q.float(), k.to(torch.float32), v.float()"),
    "cast and then upcast": function(f"{CAST}\nq = q.float()"),
    "checked and then upcast": function(f"assert q.dtype in {HALF}\nq, k, v = q.float(), k.float(), v.float()"),
    "the output": function(f"out = {CALL}\nreturn out.to(torch.float16)"),
    "afterwards": function(f"out = {CALL}\n{CAST}"),
    "another tensor": function("mask = mask.to(torch.int32)\nbias = mask.half()\nassert bias.dtype == torch.half"),
    "only the key": function("k = k.to(torch.float16)"),
    "key and value to the query's": function("k, v = k.to(q.dtype), v.to(q.dtype)"),
    "query and key to the value's": function("q, k = q.to(v.dtype), k.type_as(v)"),
    "availability and head size": function("assert is_available() and q.shape[-1] <= 256 and q.is_cuda"),
    "equal dtypes": function("assert q.dtype == k.dtype == v.dtype"),
    "in the other arm": function(f"if mask:\n    {CAST}\nelse:\n    {CALL}"),
    "in an arm that returns": function(f"if mask:\n    {CAST}\n    return q"),
    "where it is float32": function(f"if q.dtype == torch.float32:\n    {CALL}"),
    "the rotary tables": function("q, k = rotate(q, k, cos.to(torch.half), sin.to(torch.half))\nv = v.half()"),
    "back to its own dtype": function(
        "q, k = rotate(q), rotate(k)",
        "def rotate(x):\n    before = x.dtype\n    y = x.float() * cos\n    return y.to(before)",
    ),
    "a validator that allows float32": function(
        "validate(q, k, v)",
        """
        def validate(*tensors, valid=None):
            if valid is None:
                valid = [torch.float32, torch.float16, torch.bfloat16]
            for tensor in tensors:
                if tensor.dtype not in valid:
                    raise TypeError
        """,
    ),
    "one of two callers": function(
        "pass", f"def a(q, k, v):\n    {CAST}\n    attend(0, q, k, v)\ndef b(x): attend(0, x, x, x)"
    ),
    "installed as a method": function("pass")
    + f"Layer.forward = attend\ndef test():\n    {CAST}\n    attend(0, q, k, v)",
    "a caller of another class": f"""{HEAD}
class A:
    def forward(self, q, k, v):
        {CAST}
        self.kernel(q, k, v)
    def kernel(self, q, k, v): ...
class B:
    def kernel(self, q, k, v): {CALL}
""",
}

GUARDED = {
    "casts": function(CAST),
    "in the call": function("flash_attn_func(q.to(torch.bfloat16), k=k.type(torch.half), v=v.to(dtype=self.dtype))"),
    "by a generator": function("q, k, v = (t.to(torch.bfloat16) for t in (q, k, v))"),
    "by map": function("q, k, v = map(lambda t: t.half(), (q, k, v))"),
    "only if float32": function(
        "before = q.dtype\n"
        "if before == torch.float32:\n"
        "    target = torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else self.q_proj.weight.dtype\n"
        "    q = q.to(target)\n    k = k.to(target)\n    v = v.to(target)"
    ),
    "and then reshaped": function(f"{CAST}\nq, k, v = [rearrange(t, 'a b -> b a').contiguous()[0] for t in (q, k, v)]"),
    "by transformers": function(
        "q, k, v = fa_peft_integration_check(q, k, v, self.config.torch_dtype)",
        "from transformers.modeling_flash_attention_utils import fa_peft_integration_check",
    ),
    "an assertion": function(f"assert q.dtype in {HALF}\nq = q.view(-1)"),
    "an assertion of all": function(f"assert all(t.dtype in {HALF} for t in (q, k, v))"),
    "a raise": function("if q.dtype not in SUPPORTED:\n    raise TypeError", f"SUPPORTED = {HALF}"),
    "a fallback": function("if not available or q.dtype == torch.float32:\n    return sdpa(q, k, v)"),
    "a gate": function(f"if available and q.dtype in {HALF}:\n    {CALL}"),
    "a predicate": function(f"return {CALL} if fits(q) else None", f"def fits(x): return x.dtype in {HALF}"),
    "a flag for two calls": function(
        f"convert = q.dtype not in {HALF}\nif convert:\n    {CAST}\n    out = {CALL}.float()\nelse:\n    out = {CALL}"
    ),
    "a local function": function(
        f"def half(x):\n    return x if x.dtype in {HALF} else x.to(dtype)\n"
        "q, k, v = half(q.flatten(0, 1)), half(k), half(torch.cat([v, v]))"
    ),
    "a helper": function("q, k, v = down(q, k, v)", f"def down(q, k, v):\n    {CAST}\n    return q, k, v"),
    "a validator": function(
        "validate(q, k, v)",
        f"def validate(*tensors, valid={HALF}):\n    for t in tensors:\n        assert t.dtype in valid",
    ),
    "the calling method": f"""{HEAD}
class A:
    def forward(self, a, b, c):
        if a.dtype == torch.float32:
            a, b, c = a.to(self.config.torch_dtype), b.half(), c.half()
        return self.kernel(a, b, v=c)
    def kernel(self, q, k, v):
        q, k, v, indices = self.unpad(q, k, v)
        return {CALL}
""",
    "a base class": f"""{HEAD}
class A:
    def forward(self, q, k, v):
        {CAST}
        self.kernel(q, k, v)
class B(A):
    def kernel(self, q, k, v): {CALL}
""",
    "the owning module": f"""{HEAD}
class Inner(torch.nn.Module):
    def forward(self, q, k, v): {CALL}
class Outer(torch.nn.Module):
    def __init__(self): self.inner = Inner()
    def forward(self, q, k, v):
        {CAST}
        self.inner(q, k, v)
""",
    "transformers' base class": f"""{HEAD}
from transformers.models.llama.modeling_llama import LlamaFlashAttention2
class Packed(LlamaFlashAttention2):
    def _flash_attention_forward(self, q, k, v): {CALL}
""",
    "at module level": f"{HEAD}q = k = v = torch.randn(4, dtype=torch.float16)\n{CALL}",
}


@pytest.mark.parametrize("code", UNGUARDED.values(), ids=UNGUARDED)
def test_unguarded(code):
    assert guarded(code) == [False]


@pytest.mark.parametrize("code", GUARDED.values(), ids=GUARDED)
def test_guarded(code):
    assert guarded(code) == [True] * code.count("flash_attn_func(")


def test_a_script_is_read_in_order():
    assert guarded(f"{HEAD}q = k = v = torch.ones(4)\n{CALL}\n{CAST}\n{CALL}\nq = q.float()") == [False, True]


def test_a_call_outside_any_function_body_gets_a_verdict():
    code = f"{HEAD}class A:\n    out = {CALL}\n@decorate({CALL})\ndef f(out={CALL}): pass"
    assert guarded(code) == [False] * 3


def test_a_syntax_error_elsewhere_changes_no_verdict():
    file = scan(function(f"{CALL}\n{CAST}\n{CALL}") + "x = = 1\n")
    assert [site.guard is not None for site in file.flash_calls] == [False, True]
    assert len(file.problems) == 1


def test_a_call_past_the_limit_is_listed_as_not_checked(monkeypatch):
    monkeypatch.setattr("trainlint.stacks.run.flash_guards.MAX_STEPS", 5)
    file = scan(function(CAST))
    assert file.flash_calls == ()
    assert [problem.span.line for problem in file.problems] == [6]


def test_a_helper_or_base_class_in_another_module_guards():
    base = f"def down(t): return t.half()\nclass A:\n    def forward(self, q, k, v): {CAST}; self.f(q, k, v)"
    assert guarded(function("q, k, v = down(q), down(k), down(v)", "from base import down"), base=base) == [True]
    assert guarded(f"{HEAD}from .base import A\nclass B(A):\n    def f(self, q, k, v): {CALL}", base=base) == [True]


@pytest.mark.parametrize(
    ("imports", "callee", "tensors"),
    [
        ("import flash_attn as fa", "fa.flash_attn_varlen_func", "abc"),
        ("from flash_attn import flash_attn_interface as i", "i.flash_attn_unpadded_qkvpacked_func", "a"),
        ("from flash_attn.flash_attn_interface import flash_attn_varlen_kvpacked_func as f", "f", "ab"),
        ("import flash_attn_interface", "flash_attn_interface.flash_attn_with_kvcache", "abc"),
        ("from flash_attn_3.flash_attn_interface import flash_attn_func as f", "f", "abc"),
        ("try:\n    from flash_attn.cute import flash_attn_func as f\nexcept ImportError:\n    f = None", "f", "abc"),
        ("f = None\ndef load():\n    global f\n    from flash_attn import flash_attn_func as g\n    f = g", "f", "abc"),
        ("f = None\ndef load():\n    global f\n    from flash_attn import flash_attn_func as f", "f", "abc"),
        ("import flash_attn", "getattr(flash_attn, 'flash_attn_func')", "abc"),
        ("import flash_attn as fa\nf = getattr(fa, 'flash_attn_varlen_func', None)", "f", "abc"),
        ("import other\nf = getattr(other, 'flash_attn_func')", "f", ""),
        ("from flash_attn.bert_padding import unpad_input", "unpad_input", ""),
        ("from .flash_attn_triton import flash_attn_func", "flash_attn_func", ""),
        ("def flash_attn_func(*args): ...", "flash_attn_func", ""),
    ],
)
def test_kernels_and_their_tensors(imports, callee, tensors):
    sites = scan(f"{imports}\ndef attend(a, b, c, d):\n    {callee}(a, b, c, d)").flash_calls
    assert "".join(tensor.text for site in sites for tensor in site.tensors) == tensors


@pytest.mark.parametrize(
    "code",
    [
        "def run(f, q, k, v):\n    CAST\n    f(q, k, v)\ndef attend(q, k, v): run(flash_attn_func, q, k, v)",
        "def run(q, k, v, *, f):\n    CAST\n    f(q, k, v)\n"
        "def a(q, g): run(q, q, q, f=g)\ndef b(q): a(q, flash_attn_func)",
        "class A:\n  def __init__(self, f): self.core = f\n"
        "  def run(self, q, k, v):\n    CAST\n    self.core(q, k, v)\n"
        "a = A(flash_attn_func)",
    ],
)
def test_a_kernel_that_is_passed_is_judged_where_it_is_called(code):
    assert guarded(HEAD + code.replace("CAST", "pass")) == [False]
    assert guarded(HEAD + code.replace("CAST", CAST)) == [True]


def test_a_kernel_that_is_handed_to_other_code_is_listed_as_not_checked():
    file = scan(f"{HEAD}import inspect, ring\ninspect.signature(flash_attn_func)\nring.run(flash_attn_func, q, k, v)")
    assert [problem.span.line for problem in file.problems] == [5]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    code=st.sampled_from([*GUARDED.values(), *UNGUARDED.values()]),
    suffix=st.text("_019", min_size=1, max_size=3),
    spread=st.booleans(),
)
def test_renaming_and_reformatting_change_nothing(code, suffix, spread):
    changed = re.sub(r"\b(q|k|v|t|mask|attend|kernel)\b(?!=)", rf"\g<1>{suffix}", code).replace(" v=c", f" v{suffix}=c")
    changed = changed.replace("import torch", "import torch as th").replace("torch.", "th.")
    if spread:
        changed = changed.replace("(", "(  # (\n").replace("    ", "\t")
    assert guarded(changed) == guarded(code)
