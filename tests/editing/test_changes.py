"""In each source, «» marks the span that the change is given."""

import json
import subprocess

import pytest

from trainlint.editing import edited_contents, text_edits
from trainlint.model import Erase, InsertLine, RemoveKey, Replace, SetKey, SetValue, SetVersion, Span, UseLfLineEnds
from trainlint.sources.text import Text
from trainlint.sources.workspace import Workspace

KWARGS = ("kw", "r")


def unmarked(path, marked, cell=0):
    """The source, and its marked spans in the order in which they start."""
    source, opened, ranges = "", [], []
    for character in marked:
        if character == "«":
            opened.append(len(source))
        elif character == "»":
            ranges.append((opened.pop(), len(source)))
        else:
            source += character
    text = Text(path, source)
    return source, [Span(path, *text.position(start), *text.position(end), cell) for start, end in sorted(ranges)]


def apply(path, content, changes):
    workspace = Workspace({path: content})
    edits = text_edits(changes, workspace)
    return None if edits is None else edited_contents(edits, workspace).get(path, content)


def edit(name, marked, change, *arguments):
    path = f"/project/{name}"
    source, spans = unmarked(path, marked)
    result = apply(path, source.encode(), [change(span, *arguments) for span in spans])
    return None if result is None else result.decode()


@pytest.mark.parametrize(
    ("name", "before", "value", "after"),
    [
        ("a.py", "f(r=«False»)  # 名", True, "f(r=True)  # 名"),
        ("a.py", "f(«'eager'», «torch.float32»)", "bfloat16", "f('bfloat16', torch.bfloat16)"),
        ("a.json", '{"a": «"auto"», "b": 1e9}', 2, '{"a": 2, "b": 1e9}'),
        ("a.yaml", "a: «yes» # c\nb: «True»\nc: &c «true»", False, "a: no # c\nb: False\nc: &c false"),
        ("a.yaml", "a:«» # c\nb: «'x'»", "sdpa", "a: sdpa # c\nb: 'sdpa'"),
        ("a.yaml", "a: «x»", "no", 'a: "no"'),
        ("a.yaml", "a: «1e-4»", 1e-5, "a: 1.0e-05"),
        ("a.yaml", "a:\n«- x\n- y»\nb: 1", ["z"], "a: [z]\nb: 1"),
        ("a.sh", "t --a «True» --b=«true» --c «'1'»", False, "t --a False --b=false --c '0'"),
        ("a.sh", 'X=«"a b"»; t «x» ${Y:-«y»}', "z", 'X="z"; t z ${Y:-z}'),
        ("a.sh", "t --a «x»", "a $b", "t --a 'a $b'"),
        ("a.sh", 'O="--a «x»"', "a b", None),
        ("a.sh", "t «--fp16» «--a=1» --b", False, "t --a=0 --b"),
        ("a.sh", 't --kw \'{"r": «false»}\' "{\\"s\\": «1»}"', "x", 't --kw \'{"r": "x"}\' "{\\"s\\": \\"x\\"}"'),
        ("a.sh", "t --kw «'{\"r\": false}'»", True, None),
        ("a.sh", 'cat >a <<E\n{"a": «"auto"»}\nb: «1»\nE', True, 'cat >a <<E\n{"a": true}\nb: true\nE'),
    ],
)
def test_set_value(name, before, value, after):
    assert edit(name, before, SetValue, value) == after


@pytest.mark.parametrize(
    ("before", "keys", "after"),
    [
        ("«f()»", ("r",), "f(r=True)"),
        ("«g(1).f((x), *a)»", ("r",), "g(1).f((x), *a, r=True)"),
        ("«f(lambda a, r=1: a, ')')»", ("r",), "f(lambda a, r=1: a, ')', r=True)"),
        ("«f(r=(None), s=1)»", ("r",), "f(r=True, s=1)"),
        ("«f(\r\n\ta,  # c\r\n)»", ("r",), "f(\r\n\ta,  # c\r\n\tr=True,\r\n)"),
        ("«f(\n  a,\n  b  # c\n)»", ("r",), "f(\n  a,\n  b,  # c\n  r=True\n)"),
        ("«f(a,\n  b)»", ("r",), "f(a,\n  b,\n  r=True)"),
        ("«f(\n    a, b\n)»", ("r",), "f(\n    a, b, r=True\n)"),
        ("«f(a='x')»", KWARGS, "f(a='x', kw={'r': True})"),
        ("«f(kw=None)»", KWARGS, 'f(kw={"r": True})'),
        ('«f(kw={"s": 1})»', KWARGS, 'f(kw={"s": 1, "r": True})'),
        ("«f(kw=dict(r=False))»", KWARGS, "f(kw=dict(r=True))"),
        ('«f(**{"r": False})»', ("r",), 'f(**{"r": True})'),
        ('«{"r": 0, **base}»', ("r",), '{"r": 0, **base, "r": True}'),
        ("«f(r=False, **more)»", ("r",), "f(r=True, **more)"),
        ("«f(a, **more)»", ("r",), None),
        ("«f(x for x in y)»", ("r",), None),
        ("«f(kw=options)»", KWARGS, None),
        ("«options»", ("r",), None),
    ],
)
def test_set_key_in_python(before, keys, after):
    assert edit("a.py", before, SetKey, keys, True) == after


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.json", '«{\n  "a": 1e9 // c\n}»', '{\n  "a": 1e9, // c\n  "kw": {"r": true}\n}'),
        ("a.json", '«{"kw": {"r": 0, "r": 1}}»', '{"kw": {"r": 0, "r": true}}'),
        ("a.json", '«{"a": 1\n"b": 2}»', None),
        ("a.json", '«{"kw": 3}»', None),
        ("a.yaml", "«a:\n    b: 1» # c\n\n# end\n", "a:\n    b: 1 # c\nkw:\n    r: true\n\n# end\n"),
        ("a.yaml", "«kw: null # c\r\nb: 1»", "kw: # c\r\n  r: true\r\nb: 1"),
        ("a.yaml", "«kw:\n  s: 1\nb: 1»", "kw:\n  s: 1\n  r: true\nb: 1"),
        ("a.yaml", "«kw: {s: a b}»", "kw: {s: a b, r: true}"),
        ("a.yaml", "- «a: 1»\n- b", "- a: 1\n  kw:\n    r: true\n- b"),
        ("a.yaml", "«kw: '{\"r\": false}'»", "kw: '{\"r\": true}'"),
        ("a.yaml", "«a: &a {s: 1}\nkw: *a»", "a: &a {s: 1}\nkw: {s: 1, r: true}"),
        ("a.yaml", "«a: &a {kw: {s: 1}}\n<<: *a»", "a: &a {kw: {s: 1}}\n<<: *a\nkw:\n  s: 1\n  r: true"),
        ("a.sh", "«t a.py» | tee", "t a.py --kw '{\"r\": true}' | tee"),
        ("a.sh", "«t --kw '{\"s\":1}' -x»", 't --kw \'{"s":1, "r": true}\' -x'),
        ("a.sh", '«t --kw="{\\"r\\": false}"»', 't --kw="{\\"r\\": true}"'),
        ("a.sh", '«t --kw "$KW"»', None),
        ("a.sh", 'cat <<E\n«{"a": ${A}}»\nE', 'cat <<E\n{"a": ${A}, "kw": {"r": true}}\nE'),
        ("a.sh", "cat <<E\n«a: 1»\nE\nt", "cat <<E\na: 1\nkw:\n  r: true\nE\nt"),
    ],
)
def test_set_nested_key(name, before, after):
    assert edit(name, before, SetKey, KWARGS, True) == after


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.sh", "«t \\\n    --a true» > log", "t \\\n    --a true \\\n    --b_c false > log"),
        ("Makefile", "x:\n\t«$(T) \\\n\t\t--a $(A)»\n", "x:\n\t$(T) \\\n\t\t--a $(A) \\\n\t\t--b_c False\n"),
        ("a.sh", "«t --b_c True --b-c=true»", "t --b_c True --b-c=false"),
        ("a.sh", '«t --b_c "$@"»', 't --b_c False "$@"'),
        ("a.sh", "«t --b_c $X --b_c_d 1»", "t --b_c False --b_c_d 1"),
        ("a.sh", '«t --a "x --b_c 1"»', 't --a "x --b_c 1" --b_c False'),
    ],
)
def test_set_flag(name, before, after):
    assert edit(name, before, SetKey, ("b_c",), False) == after


def test_bash_reads_back_a_quoted_value():
    value = 'it\'s "$HOME" `x` \\'
    script = edit(
        "a.sh", "«printf '%s\\n' --a \"x\"»\n«printf '%s\\n' --a 'x'»\n«printf '%s\\n'»", SetKey, ("a",), value
    )
    assert subprocess.check_output(["bash", "-c", script], text=True) == f"--a\n{value}\n" * 3


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.py", "f(a, «r»=1, s=2)", "f(a, s=2)"),
        ("a.py", "f(a, r=«g(1)»)", "f(a)"),
        ("a.py", "f(«r=1», s=«2»)", "f()"),
        ("a.py", "f(\n    a,\n    r=«1»,  # why\n)", "f(\n    a,\n)"),
        ("a.py", "x = {'a': 1,  # c\n     «'r'»: 2}", "x = {'a': 1  # c\n     }"),
        ("a.py", "f(a, r=(\n    «1»\n))", "f(a)"),
        ("a.py", "f(«1»)", None),
        ("a.py", "r = «1»", None),
        ("a.json", '{\n "a": 1,\n «"b"»: {\n  "c": 1\n },\n "d": «2»\n}', '{\n "a": 1\n}'),
        ("a.yaml", "# c\n«a»:\n- 1\n- 2\n# d\nb: «1» # e\nc: 1", "# c\n# d\nc: 1"),
        ("a.yaml", "kw:\n  r: «1»\nb: 1", "kw: {}\nb: 1"),
        ("a.yaml", "- «a»: 1\n  b: 2", "- b: 2"),
        ("a.yaml", "x: {a: «1», b: 2}", "x: {b: 2}"),
        ("a.yaml", "«a»: &a 1\nb: *a", None),
        ("a.sh", "t «--a» 1 2 --b=«2» --c 3", "t --c 3"),
        ("a.sh", 't \\\n  «--a» "x y" \\\n  --b \\\n  --c «3»\nnext', "t \\\n  --b\nnext"),
        ("a.sh", "t \\\r\n  «--a» --b \\\r\n  «--c» 2>&1", "t \\\r\n  --b 2>&1"),
        ("a.sh", 'deepspeed «--num_gpus» 2 train.py «--x» "$@"', 'deepspeed train.py "$@"'),
        ("a.sh", 'A=(\n  «--a» 1\n  --b\n)\nO="«--c» 1 --d --e «2»"', 'A=(\n  --b\n)\nO="--d"'),
        ("a.sh", "t «--plugins» a.py b.py --c", "t --c"),
        ("a.sh", "X=«1»", None),
        ("a.sh", 'cat <<E\n{"a": $A, «"b"»: 1}\nE', 'cat <<E\n{"a": $A}\nE'),
        ("a.sh", "cat <<'E'\na: 1\n«b»: 1\nE", "cat <<'E'\na: 1\nE"),
    ],
)
def test_remove_key(name, before, after):
    assert edit(name, before, RemoveKey) == after


@pytest.mark.parametrize(
    ("before", "where", "after"),
    [
        ("if a:\n\tm = f(\n\t\t«x»\n\t)  # c\nb", "after", "if a:\n\tm = f(\n\t\t«x»\n\t)  # c\n\tnew()\nb"),
        ("def f():\r\n  # c\r\n  return \\\r\n «x»", "before", "def f():\r\n  # c\r\n  new()\r\n  return \\\r\n x"),
        ('s = """\n"""\n«x»', "before", 's = """\n"""\nnew()\nx'),
        ("if «x»:\n  a", "before", "new()\nif x:\n  a"),
        ("if «x»:\n  a", "after", None),
        ("if a: «x»", "before", None),
        ("if a:\n  b\nelif «x»:\n  c", "before", None),
        ("def f():\n  return «x»", "after", None),
        ("a; «x»", "before", None),
    ],
)
def test_insert_line(before, where, after):
    assert edit("a.py", before, InsertLine, "new()", where) == (after and unmarked("", after)[0])


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.py", "«f(«old»=1)»", 'f(kw={"r": True, "s": 2})'),
        ("a.json", '«{\n  «"old"»: 1\n}»', '{\n  "kw": {"r": true, "s": 2}\n}'),
        ("a.yaml", "««old»: 1»\n", "kw:\n  r: true\n  s: 2\n"),
        ("a.sh", "«t \\\n  «--old» 1»\n", 't \\\n  --kw \'{"r": true, "s": 2}\'\n'),
    ],
)
def test_changes_to_one_place_build_on_each_other(name, before, after):
    path = f"/project/{name}"
    source, spans = unmarked(path, before)
    old, place = sorted(spans, key=lambda span: (span.end_line, span.end_column))
    changes = [RemoveKey(old), SetKey(place, KWARGS, True), SetKey(place, ("kw", "s"), 2), SetKey(place, KWARGS, True)]
    assert apply(path, source.encode(), changes).decode() == after


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.py", "f(new=1, «old»=2)"),
        ("a.py", "f(«old»=2, **{'new': 1})"),
        ("a.py", "x = {'«old»': 2, 'new': 1}"),
        ("a.json", '{"a": {"«old»": 2, "new": 1}}'),
        ("a.yaml", "new: 1\n«old»: 2"),
        ("a.sh", "cat <<E\nnew: 1\n«old»: 2\nE"),
        ("a.sh", """t --kw '{"«old»": 2, "new": 1}'"""),
    ],
)
def test_a_name_is_never_given_twice(name, source):
    assert edit(name, source, Replace, "new") is None
    assert "other" in edit(name, source, Replace, "other")


def test_clashing_changes_are_refused():
    source, (call, value) = unmarked("/a.py", "«f(r=«1»)»")
    for changes in (
        [SetValue(value, 2), SetValue(value, 3)],
        [SetValue(value, 2), SetKey(call, ("r",), 3)],
        [SetValue(value, 2), RemoveKey(value)],
        [SetValue(value, 2), Replace(call, "g()")],
        [SetKey(call, ("s",), 2), SetKey(call, ("s", "t"), 3)],
    ):
        assert apply("/a.py", source.encode(), changes) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_the_encoding_survives(encoding):
    source, (span,) = unmarked("/a.yaml", "# 注释\r\nname: «1» # 名字\n")
    assert apply("/a.yaml", source.encode(encoding), [SetValue(span, 2)]) == source.replace("1", "2").encode(encoding)


def test_what_the_encoding_cannot_hold_is_refused():
    assert apply("/a.py", b"# coding: latin-1\na = 1\n", [SetValue(Span("/a.py", 2, 5, 2, 6), "名")]) is None


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{\r\n  «// one»\r\n  «# two»\r\n  "a": 1\r\n}', '{\r\n  "a": 1\r\n}'),
        ('{\n  "a": 1«,»  «// last»\n}', '{\n  "a": 1\n}'),
        ('{\n  «/* x */» "a": «/* y */» 1\n}', '{\n  "a": 1\n}'),
        ('{\n\t«/* x\n y */» «/* z */» \n\n\t"a": 1\n}\n«// end»', '{\n\n\t"a": 1\n}\n'),
    ],
)
def test_erasing_leaves_no_blanks_behind(before, after):
    assert edit("a.json", before, Erase) == after


def test_line_ends_and_versions():
    changes = [UseLfLineEnds("/a.sh"), Replace(Span("/a.sh", 2, 1, 2, 2), "c"), SetVersion("torch", "2.4")]
    assert apply("/a.sh", b"a \\\r\nb\r\n", changes) == b"a \\\nc\n"
    assert apply("/a.sh", b"a\r\nb", [Replace(Span("/a.sh", 1, 2, 2, 1), "\n")]) == b"a\nb"


@pytest.mark.parametrize("as_lines", [True, False])
@pytest.mark.parametrize(
    ("before", "change", "arguments", "after"),
    [
        ('%time\ns = "😀"\n«f(\n    a,\n)»', SetKey, (KWARGS, 1), '%time\ns = "😀"\nf(\n    a,\n    kw={"r": 1},\n)'),
        ("f(\n    r=«1»,\n)", RemoveKey, (), "f(\n)"),
        ("«f()»", InsertLine, ("g()",), "f()\ng()"),
        ("x = 1\n!«python a.py \\\n  --a 1»", SetKey, (("b",), 2), "x = 1\n!python a.py \\\n  --a 1 \\\n  --b 2"),
        ("!«t»\n!u {v}", SetKey, (KWARGS, 1), """!t --kw '{"r": 1}'\n!u {v}"""),
        ("%%bash\n«t $v»", SetKey, (KWARGS, 1), """%%bash\nt $v --kw '{"r": 1}'"""),
        ("%%bash\nt --a «true»", SetValue, (False,), "%%bash\nt --a false"),
    ],
)
def test_notebooks(before, change, arguments, after, as_lines):
    def saved(source):
        cell = {"cell_type": "code", "source": source.splitlines(keepends=True) if as_lines else source}
        return json.dumps({"cells": [{"cell_type": "markdown", "source": "x"}, cell]}, indent=1).encode()

    source, (span,) = unmarked("/a.ipynb", before, cell=2)
    assert apply("/a.ipynb", saved(source), [change(span, *arguments)]) == saved(after)


@pytest.mark.parametrize("command", ["!«t --lr {lr}»", "x = 1\n!«t --lr $lr \\\n  --a 1»", "!«t» \\\n  > {log}"])
def test_json_is_not_added_to_a_notebook_command_that_ipython_fills_in(command):
    source, (span,) = unmarked("/a.ipynb", command, cell=1)
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": source}]}).encode()
    assert apply("/a.ipynb", notebook, [SetKey(span, KWARGS, 1)]) is None
    assert apply("/a.ipynb", notebook, [SetKey(span, ("b",), 1)])
