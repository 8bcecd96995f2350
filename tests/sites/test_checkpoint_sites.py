import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.site_projects import MAIN, ROOT, scan
from trainlint.model import Span
from trainlint.sites import may_have_sites, scan_file
from trainlint.sources.workspace import Workspace

IMPORT = "from torch.utils.checkpoint import checkpoint\n"
PARTIAL = IMPORT + "from functools import partial\n"
UNKNOWN = "unknown"


def modes(sites):
    return [site.use_reentrant.value if site.use_reentrant.known else UNKNOWN for site in sites]


NOT_TORCH = {
    "deepspeed's": "from deepspeed.checkpointing import checkpoint\ncheckpoint(f, x)",
    "deepspeed's by attribute": "import deepspeed, torch\ndeepspeed.checkpointing.checkpoint(f, x)",
    "the project's own": "def checkpoint(f, x): return f(x)\ncheckpoint(f, x)",
    "redefined": IMPORT + "def checkpoint(f, x): return f(x)\ndef g(): checkpoint(f, x)",
    "a parameter": IMPORT + "def g(checkpoint): checkpoint(f, x)",
    "a local": IMPORT + "def g():\n    checkpoint = Saver()\n    checkpoint(f, x)",
    "a loop variable": IMPORT + "def g():\n    for checkpoint in savers:\n        checkpoint(f, x)",
    "a comprehension variable": IMPORT + "[checkpoint(x) for checkpoint in savers]",
    "a method": IMPORT + "class A:\n    def checkpoint(self): ...\n    def g(self): self.checkpoint()",
    "another function's import": "def a():\n    " + IMPORT + "def b():\n    checkpoint(f, x)",
    "a string or comment": IMPORT + "'checkpoint(f, x)'  # checkpoint(f, x)",
    "a relative look-alike": "from .torch.utils.checkpoint import checkpoint\ncheckpoint(f, x)",
    "only bound": PARTIAL + "model.fn = partial(checkpoint, **options)",
    "another class's attribute": IMPORT
    + "class A:\n    def __init__(self): self.fn = checkpoint\nclass B:\n    def g(self): self.fn(f, x)",
    "a cycle of aliases": IMPORT + "def a(): return b()\ndef b(): return a() or checkpoint.x\na()(f)",
}

LEFT_OUT = {
    "full name": "import torch\ntorch.utils.checkpoint.checkpoint(f, x)",
    "module alias": "import torch.utils.checkpoint as cp\ncp.checkpoint(f, x)",
    "module from package": "from torch.utils import checkpoint\ncheckpoint.checkpoint(f, x)",
    "package from torch": "from torch import utils as u\nrun = u.checkpoint.checkpoint\nrun(f, x)",
    "function alias": "from torch.utils.checkpoint import (\n    checkpoint as run,\n)\nrun(f, x)",
    "star": "from torch.utils.checkpoint import *\ndef g(): checkpoint(f, x)",
    "sequential": "from torch.utils.checkpoint import checkpoint_sequential\ncheckpoint_sequential(f, 2, x)",
    "import in a function": "def g():\n    " + IMPORT + "    checkpoint(f, x)",
    "import in try": "try:\n    " + IMPORT + "except ImportError:\n    checkpoint = None\ncheckpoint(f, x)",
    "assignment": IMPORT + "a = checkpoint\nb = a\ndef g(): b(f, x)",
    "attribute": IMPORT + "class A:\n    def g(self): self.fn(f, x)\n    def __init__(self): self.fn = checkpoint",
    "inherited attribute": IMPORT
    + "class A:\n    fn = staticmethod(checkpoint)\nclass B(A):\n    def g(self): self.fn(f, x)",
    "property": IMPORT + "class A:\n    @property\n    def fn(self): return checkpoint\n    def g(self): self.fn(f)",
    "partial": PARTIAL + "run = partial(checkpoint, preserve_rng_state=False)\nrun(f, x)",
    "partial from a helper": PARTIAL + "def make(): return partial(checkpoint, f)\ndef g(): make()(x)",
    "conditional": IMPORT + "import deepspeed\n(deepspeed.checkpointing.checkpoint if ds else checkpoint)(f, x)",
    "table": IMPORT + "WAYS = {'torch': checkpoint, 'none': None}\nWAYS[way](f, x)",
    "default": IMPORT + "def g(run=checkpoint): run(f, x)",
    "global": "run = None\ndef load():\n    global run\n    " + IMPORT + "    run = checkpoint\ndef g(): run(f)",
    "lambda": IMPORT + "run = lambda f, x: checkpoint(f, x)",
    "explicit None": IMPORT + "checkpoint(f, x, use_reentrant=None)",
    "a dict without it": IMPORT + "def g():\n    options = {'early_stop': True}\n    checkpoint(f, x, **options)",
    "before being shadowed": IMPORT + "checkpoint(f, x)\ncheckpoint = torch.load(path)",
    "starred arguments": IMPORT + "checkpoint(f, *inputs)",
}

STATED = {
    "keyword": (IMPORT + "checkpoint(f, x, use_reentrant=False)", False),
    "partial": (PARTIAL + "run = partial(checkpoint, use_reentrant=True)\nrun(f, x)", True),
    "overridden partial": (PARTIAL + "partial(checkpoint, use_reentrant=True)(f, use_reentrant=False)", False),
    "rebound name": (PARTIAL + "checkpoint = partial(checkpoint, use_reentrant=False)\ndef g(): checkpoint(f)", False),
    "patched torch": (
        "import torch\nfrom functools import partial\n"
        "torch.utils.checkpoint.checkpoint = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)\n"
        "def g(): torch.utils.checkpoint.checkpoint(f, x)",
        False,
    ),
    "inline dict": (IMPORT + "checkpoint(f, x, **{'use_reentrant': False})", False),
    "named dict": (IMPORT + "OPTIONS = dict(use_reentrant=False)\ndef g(): checkpoint(f, x, **OPTIONS)", False),
    "by position": ("import torch\ntorch.utils.checkpoint.checkpoint_sequential(f, 2, x, False)", False),
    "computed": (IMPORT + "checkpoint(f, x, use_reentrant=args.reentrant)", UNKNOWN),
    "unknown kwargs": (IMPORT + "def g(**kwargs): checkpoint(f, x, **kwargs)", UNKNOWN),
    "kwargs with a default": (IMPORT + "def g(kwargs={}): checkpoint(f, x, **kwargs)", UNKNOWN),
    "changed dict": (IMPORT + "o = {}\no['use_reentrant'] = False\ncheckpoint(f, x, **o)", UNKNOWN),
    "dict by version": (IMPORT + "o = {'use_reentrant': False} if new else {}\ncheckpoint(f, x, **o)", UNKNOWN),
    "attribute dict": (IMPORT + "class A:\n    o = {}\n    def g(self): checkpoint(f, **self.o)", UNKNOWN),
    "dict that holds itself": (IMPORT + "def g(): checkpoint(f, **o)\no = {**o}", UNKNOWN),
}


@pytest.mark.parametrize("code", NOT_TORCH.values(), ids=NOT_TORCH)
def test_look_alikes_are_not_sites(code):
    file = scan(code)
    assert (file.checkpoints, file.problems) == ((), ())


@pytest.mark.parametrize("code", LEFT_OUT.values(), ids=LEFT_OUT)
def test_the_mode_is_left_out(code):
    assert modes(scan(code).checkpoints) == [None]


@pytest.mark.parametrize(("code", "mode"), STATED.values(), ids=STATED)
def test_the_mode_is_stated_or_unknown(code, mode):
    assert modes(scan(code).checkpoints) == [mode]


@pytest.mark.parametrize(
    "code",
    [
        "from memory import checkpoint\ncheckpoint(f, x)",
        "from .memory import recompute\nrecompute()(f, x)",
        "import memory\nmemory.checkpoint(f, x)",
        "from memory import *\ncheckpoint(f, x)",
    ],
)
def test_a_project_module_passes_it_on(code):
    memory = PARTIAL + "from model import *\ndef recompute(): return partial(checkpoint)"
    assert modes(scan(code, memory=memory).checkpoints) == [None]
    assert scan(code, memory="def checkpoint(f, x): ...\ndef recompute(): return checkpoint").checkpoints == ()


def test_a_site_cites_its_callee_keywords_and_aliases():
    (site,) = scan(IMPORT + "run = checkpoint\ny = run(f, x, mask=m, early_stop=True, debug=False)").checkpoints
    assert (site.callee, site.span.end_column) == (Span(MAIN, 3, 5, 3, 8), 52)
    assert [(reason.text, reason.span.column) for reason in site.keywords] == [("mask", 15)]
    assert [reason.span.line for reason in site.via] == [2]


@pytest.mark.parametrize(("test", "fallback"), [("is_torch_version('>=', '1.11')", True), ("self.fast", False)])
def test_both_arms_are_sites(test, fallback):
    code = IMPORT + f"if {test}:\n    checkpoint(f, use_reentrant=False)\nelse:\n    checkpoint(f)"
    sites = scan(code).checkpoints
    assert (modes(sites), [site.for_old_torch for site in sites]) == ([False, None], [False, fallback])


@pytest.mark.parametrize(
    ("call", "mode"),
    [
        ("model.gradient_checkpointing_enable()", None),
        ("model.gradient_checkpointing_enable({})", None),
        ("model.gradient_checkpointing_enable(None)", None),
        ("model.gradient_checkpointing_enable({'use_reentrant': True})", True),
        ("a.b.activation_checkpointing_enable(activation_checkpointing_kwargs=dict(use_reentrant=False))", False),
        ("o = {'use_reentrant': False}\nmodel.gradient_checkpointing_enable(gradient_checkpointing_kwargs=o)", False),
        ("model.gradient_checkpointing_enable(args.options)", UNKNOWN),
        ("model.gradient_checkpointing_enable(**options)", UNKNOWN),
    ],
)
def test_enable_calls(call, mode):
    assert modes(scan(call).enable_calls) == [mode]


@pytest.mark.parametrize("broken", ["x = foo(1,", "x = 'abc", '"""half a docstring', "if x", "x = f'{a", "x = )"])
def test_a_half_typed_method_hides_nothing_else(broken):
    file = scan(
        f"{IMPORT}class A:\n    def typing(self):\n        {broken}\n\n"
        '    def forward(self):\n        """Runs."""\n        checkpoint(f, x)\n\ncheckpoint(g, y)\n'
    )
    assert [site.span.line for site in file.checkpoints] == [8, 10]
    assert [problem.span.line for problem in file.problems] == [4]


def test_a_notebook_site_names_its_cell():
    cells = [{"cell_type": "code", "source": source} for source in ("!ls\n" + IMPORT, "def (", "\ncheckpoint(f, x)")]
    content = json.dumps({"cells": cells}).encode()
    path = f"{ROOT}/a.ipynb"
    file = scan_file(path, Workspace({path: content}), ROOT)
    assert may_have_sites(content)
    assert [site.span for site in file.checkpoints] == [Span(path, 2, 1, 2, 17, cell=3)]


def test_an_absent_file_is_a_problem():
    assert scan_file(MAIN, Workspace(), ROOT).problems[0].reason == "no such file or directory"


def test_an_endless_chain_of_aliases_is_a_problem():
    code = IMPORT + "def g():\n    a = checkpoint\n" + "    a = a or a\n" * 400 + "    a(f)"
    assert "too tangled" in scan(code).problems[0].reason


@pytest.mark.parametrize(
    "code", ["import torch.utils.checkpoint\n", "from utils import load_checkpoint\nload_checkpoint(x)\n", "x = 1"]
)
def test_most_files_are_ruled_out_by_their_bytes(code):
    assert not may_have_sites(code.encode())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    alias=st.text("abc_模", min_size=1, max_size=6),
    spelling=st.sampled_from(
        [
            ("import torch as {}", "{}.utils.checkpoint.checkpoint"),
            ("import torch.utils.checkpoint as {}", "{}.checkpoint"),
            ("from torch.utils import checkpoint as {}", "{} . checkpoint"),
            ("from torch.utils.checkpoint import \\\n  checkpoint as {}", "{}"),
            ("import torch; {} = torch.utils.checkpoint.checkpoint", "({})"),
        ]
    ),
    gap=st.sampled_from(["", " ", "\n", "  # é )\n"]),
    indent=st.sampled_from(["\t", " ", "    "]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    mode=st.sampled_from([None, True, False]),
)
def test_renaming_and_reformatting_change_nothing(alias, spelling, gap, indent, newline, mode):
    keyword = "" if mode is None else f"use_reentrant{gap}={gap}{mode}"
    call = f"{spelling[1]}({gap}f,{gap}{keyword})"
    code = f"{spelling[0]}\nclass A:\n{indent}def g(self):\n{indent * 2}return {call}\n".replace("{}", alias)
    assert modes(scan(code.replace("\n", newline)).checkpoints) == [mode]
