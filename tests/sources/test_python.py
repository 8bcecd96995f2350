import ast
import dataclasses
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.python_trees import expected_rows, module_of, rows
from trainlint.sources.python import Definition
from trainlint.sources.workspace import Unreadable

EXPRESSIONS = [
    *("{} + {}", "{} ** -{}", "({}) * {}", "{} and {} or z", "{} not in {} < z", "({} if {} else z)", "{}.a[{}]"),
    *("f({}, *{}, k=1, **z)", "({}, {},)", "[\n{},  # )\n*{}]", "{{{}: {}, **z}}", "{{{}, {}}}", "z[{}:{}, ::2, ...]"),
    *("f({} for a, b in {} if z)", "[{} async for a in {}]", "(lambda a, /, b={}, *c, d, **e: {})", "(a := {} @ {})"),
    *("{{a: {} for a in {}}}", "(yield {}, {})", "({} \\\n | {})"),
]
ATOMS = [
    *(
        "x",
        "名",
        "(1)",
        "(0x_f)",
        "1.e-3j",
        "None",
        "()",
        "'é#' \"\\N{EN DASH}\\x41\"",
        "rb'\\''",
        "'''a\ndef b(): ('''",
    ),
    *("f'{x!r:>{w}} {{' 'b'", "f'{ x = }'", "b'\\377'"),
]
STATEMENTS = [
    *("a = b.c, [d, *e] = {}", "a: int = {}; b += 1;", "del a, (b, c)", "assert {}, 'm'", "raise a from {}", "{}"),
    *("import a.b as c, d", "from ...a import (b as c,\nd,)", "from . import *", "global a, b", "return {},"),
    *("if a: pass", "(a): int", "class A: b = {}"),
]
BLOCKS = [
    *(["if {}:", "elif b:", "else:"], ["for a in {}, b:", "else:"], ["while {}:"], ["with {} as a, b:"]),
    *(["with (a as b, c,):"], ["try:", "except {} as e:", "except:", "else:", "finally:"]),
    *(["@a.b({})\0async def f(a: int = 1, *, b) -> c:"], ["class A({}, *b, c=d):"], ["class A:"], ["def f():"]),
]

expressions = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(str.format, st.sampled_from(EXPRESSIONS), inner, inner),
    max_leaves=6,
)


@st.composite
def programs(draw, margin="", depth=0):
    code = ""
    for _ in range(draw(st.integers(1, 3))):
        code += draw(st.sampled_from(["", "\n", "# comment (\n"]))
        if depth == 3 or draw(st.booleans()):
            code += f"{margin}{draw(st.sampled_from(STATEMENTS)).format(draw(expressions))}\n"
            continue
        for header in draw(st.sampled_from(BLOCKS)):
            code += margin + header.format(draw(expressions)).replace("\0", f"\n{margin}") + "\n"
            code += draw(programs(margin + draw(st.sampled_from([" ", "    "])), depth + 1 if not code else 3))
    return code


def assert_like_ast(code):
    module = module_of(code)
    assert list(rows(module.statements())) == expected_rows(code)
    assert module.syntax_problem() is None


@settings(derandomize=True, deadline=None, max_examples=100)
@given(programs())
def test_generated_programs_parse_as_they_do_whole(code):
    assert_like_ast(code)


@pytest.mark.parametrize("library", [dataclasses, textwrap], ids=lambda library: library.__name__)
def test_standard_library_files_parse_as_they_do_whole(library):
    assert_like_ast(Path(library.__file__).read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "code",
    [
        "",
        "x = 1",
        "\fdef f():\n\treturn 1if x else 2\n\f\nx = \\\n1\n",
        "match a, b:\n case (1 | -2) as c, [d, *_], {'k': None, **e}, F(g, h=i.j), () if k: pass\n case _: pass\n",
        "match é:\n  case {'é': [a,  # :\n b]} | 'é': pass\n  case *a, b if c: x = 'é\\u00e9\\101\\\n'\n",
        "class A:\n    x = [\n1]\n    class B:\n        def f(self): ...\n    y = 2\n",
        "(é): int = 'é'; y = 1\n",
    ],
)
def test_odd_forms_parse_as_they_do_whole(code):
    assert_like_ast(code)


@pytest.mark.parametrize(
    ("newer", "older"),
    [
        ("type A[T] = list[T]\nx = 1", "x = 1"),
        ("class A[T: (int, str)](B):\n    def f[*U](self): ...", "class A(B):\n    def f(self): ..."),
        ('x = f"{a["}"]} {f"{b  # "\n}"}"\ndef f(): ...', "x = f'''{a[\"}\"]} {f\"{b}\"}'''\ndef f(): ..."),
        ("x = t'{a} b'", "x = f'{a} b'"),
        ("try: a\nexcept* B: c", "try: a\nexcept B: c"),
        ("try: a\nexcept B, C: d", "try: a\nexcept (B, C): d"),
    ],
)
def test_syntax_newer_than_the_host(newer, older):
    module = module_of(newer)
    assert list(rows(module.statements(), placed=False)) == list(rows(ast.parse(older).body, placed=False))
    assert module.syntax_problem() is None


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("word", "encoding"), [("模型", "utf-8-sig"), ("模型", "gbk"), ("ét", "latin-1"), ("模型", "utf-16")]
)
def test_files_as_people_save_them(word, encoding, newline):
    module = module_of(f"# coding: {encoding}\nx = '{word}', f(\n1)\n".replace("\n", newline).encode(encoding))
    text, call = module.statements()[0].value.elts
    assert (text.value, module.source(call)) == (word, "f(\n1)")
    assert dataclasses.astuple(module.span(call))[1:5] == (2, 11, 3, 3)


def test_definitions_are_parsed_only_when_asked_for():
    broken, whole = module_of("@a.b(1)\n@c\ndef f():\n    x = = 1\nclass A:\n    def g(self): ...\n").statements()
    assert (broken.name, broken.decorators, broken.lineno, whole.is_class) == ("f", ("a.b", "c"), 3, True)
    assert isinstance(whole.parse().body[0], Definition)
    with pytest.raises(Unreadable) as raised:
        broken.parse()
    assert (raised.value.problem.span.line, raised.value.problem.span.column) == (4, 9)


def test_an_edit_parses_only_the_function_that_it_touches(monkeypatch):
    import libcst

    parsed = []
    parse = libcst.parse_module
    code = "def edited():\n    {}\ndef untouched():\n    return 'remembered'\n"
    assert_like_ast(code.format("before"))
    monkeypatch.setattr(libcst, "parse_module", lambda text: parsed.append(text) or parse(text))
    assert_like_ast(code.format("after\n    more"))
    assert parsed == ["def edited():\n    after\n    more\n"]


@pytest.mark.parametrize(
    ("code", "line", "reason"),
    [
        ("x = 1\ny = foo(1,\ndef f(): ...\n", 2, "'(' was never closed"),
        ("\x0b in # ", 1, "invalid"),
        ("\xa0x = 1\n", 1, "invalid non-printable character"),
        ('\\"""\n' * 500, 1, "unterminated string"),
        ("  x = 1\n", 1, "unexpected indent"),
        ("class A:\n    x = 1\n  y = 2\n", 3, "unindent does not match"),
        ("def f():\n    print 'a'\n", 2, "Missing parentheses"),
        ("x = 1\ny = 'a\n", 2, "unterminated string"),
        ("x = 1\n@decorator\n", 2, "invalid syntax"),
        ("def f[T]():\n    a = 1\n    b = 2\n    c = = 3\n", 4, "invalid syntax"),
        ("x = '\\N{nothing}'\n", 1, "unknown Unicode character name"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_syntax_problem_names_its_line(code, line, reason):
    problem = module_of(code).syntax_problem()
    assert problem.span.line == line
    assert reason in problem.reason


BEYOND_LIMITS = {
    "or": ("x = " + " or ".join(["a"] * 10_000), "chained operators"),
    "sums in brackets": ("x = " + "(" * 50 + "a" + ("+a" * 400 + ")") * 50, "chained operators"),
    "calls": ("x = a" + "()" * 5_000, "chained operators"),
    "lambdas": ("x = " + "lambda a, b: " * 5_000 + "1", "chained operators"),
    "conditionals": ("x = " + "a if b else " * 5_000 + "1", "chained operators"),
    "brackets": ("x = " + "[" * 2_000 + "]" * 2_000, "brackets nested too deeply"),
    "elifs": ("if a: pass\n" + "elif a: pass\n" * 10_000, "`elif` clauses"),
    "elifs with wrapped lines": ("if a: pass\n" + "elif (\nif_a): pass\n" * 10_000, "`elif` clauses"),
    "blocks": ("".join(" " * level + "if a:\n" for level in range(500)) + " " * 500 + "pass", "blocks nested"),
    "strings": ("x = " + "'a' " * 5_000, "adjacent strings"),
    "f-string": ("x = f'{" + "(" * 2_000 + ")" * 2_000 + "}'", "f-string field"),
    "tokens": ("x = [" + "1," * 101_000 + "]", "tokens"),
    "characters": ("x = '" + "a" * 2_000_000 + "'", "characters"),
}


@pytest.mark.parametrize(("code", "reason"), BEYOND_LIMITS.values(), ids=BEYOND_LIMITS)
def test_code_beyond_a_limit_is_refused(code, reason):
    with pytest.raises(Unreadable) as raised:
        module_of(code).statements()
    assert reason in raised.value.problem.reason


@pytest.mark.parametrize(
    ("code", "kind", "count"),
    [
        ("x = [" + "-a.b, " * 2_000 + "]", ast.Attribute, 2_000),
        ("x = " + "+".join(["a"] * 450), ast.BinOp, 449),
        ("x = a" + ".f()" * 200, ast.Call, 200),
        ("x = " + "[" * 99 + "]" * 99, ast.List, 99),
        ("if a: pass\n" + "elif a: pass\n" * 450, ast.If, 451),
    ],
    ids=["flat list", "sum", "calls", "brackets", "elifs"],
)
def test_code_within_the_limits_is_parsed(code, kind, count):
    assert sum(isinstance(node, kind) for node in ast.walk(module_of(code).statements()[0])) == count
