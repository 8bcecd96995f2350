import json
import os

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from support.config_values import VALUES
from trainlint.sources import config_limits, yaml_reader
from trainlint.sources.documents import parse_document, read_document
from trainlint.sources.text import Text
from trainlint.sources.workspace import Workspace

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def written(source, span):
    start, end = Text("", source).offsets(span)
    return source[start:end]


@pytest.mark.parametrize(
    ("source", "value", "quirks"),
    [
        ('{"a": 5e+8, "b": [1, -0.5, null]}', {"a": 5e8, "b": [1, -0.5, None]}, []),
        ('{"a": "\\ud83d\\ude00", "b": -Infinity}', {"a": "😀", "b": float("-inf")}, []),
        ('{"a": 1, // x\n# y\n/* z */ "b": "//"}', {"a": 1, "b": "//"}, ["comment"] * 3),
        ('{"a": [1,],}', {"a": [1]}, ["trailing-comma"] * 2),
        ('{"a": 1, "a": 2}', {"a": 2}, ["duplicate-key"]),
        ('\ufeff{"a": 1}', {"a": 1}, ["bom"]),
        ('{"a": True, "b": None}', {"a": True, "b": None}, ["python-literal"] * 2),
        ('{"a": 1\n "b": 2}', {"a": 1, "b": 2}, ["hjson"]),
        ("{a: 'it\\'s \"x\"'}", {"a": 'it\'s "x"'}, ["hjson"] * 2),
        ('{"a": auto\n}', {"a": "auto"}, ["hjson"]),
        ('{"a": 3 GB,\n}', {"a": "3 GB,"}, ["hjson"]),
        ('"a": 1', {"a": 1}, ["hjson"]),
        ("{\"a\":\n  '''\n  x\n  y\n  '''\n}", {"a": "x\ny"}, ["hjson"]),
    ],
)
def test_json_forms(source, value, quirks):
    document = parse_document("/ds.json", source, "json")
    assert document.root.plain() == value
    assert [quirk.kind for quirk in document.quirks] == quirks


@pytest.mark.parametrize(
    ("syntax", "source", "line", "column", "reason"),
    [
        ("json", "", 1, 1, "holds no value"),
        ("json", "plain words", 1, 1, "expected a value"),
        ("json", '{\n "a": 1\n', 2, 8, "expected `,` or `}`, found the end of the file"),
        ("json", '{"a" 1}', 1, 6, "expected `:` after the key"),
        ("json", '{"a": ,}', 1, 7, "expected a value, found `,`"),
        ("json", '{"a": [1}', 1, 9, "expected `,` or `]`"),
        ("json", '{"a": auto}', 1, 7, "expected a value"),
        ("json", '{"a": "x\n}', 1, 7, "not closed"),
        ("json", '{"a": "C:\\data"}', 1, 10, "unknown escape"),
        ("json", "{} /* x", 1, 4, "never closed"),
        ("json", "{}\n{}", 2, 1, "expected the end of the file"),
        ("json", "[" * 5000, 1, 101, "nested deeper"),
        ("json", "9" * 5000, 1, 1, "number is longer"),
        ("yaml", "a:\n\tb: 1", 2, 1, "tab"),
        ("yaml", "名: 1\n b: 2", 2, 3, "mapping values are not allowed"),
        ("yaml", "名: \x00", 1, 4, "U+0000"),
        ("yaml", "a: 1\nb:\xa02\nc: 3", 2, 3, "not U+00A0"),
        ("yaml", "a\uff1a1\nb: 2", 1, 2, "not U+FF1A"),
        ("yaml", "a: *x", 1, 4, "has no anchor"),
        ("yaml", "a: &x [*x]", 1, 8, "the value that holds it"),
        ("yaml", "a: &x 1\nb: &x 2", 2, 4, "second anchor"),
        ("yaml", "[" * 500, 1, 101, "nested deeper"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_problems_name_the_place_and_cause(syntax, source, line, column, reason):
    document = parse_document("/config", source, syntax)
    assert document.root is None
    assert (document.problem.span.line, document.problem.span.column) == (line, column)
    assert reason in document.problem.reason


@pytest.mark.parametrize(
    ("syntax", "source"),
    [
        ("json", '{"a": ${STAGE},\n"b": 1}'),
        ("yaml", "a: !!python/object/apply:os.getcwd []\nb: 1"),
        ("yaml", "a: !ref <x>\nb: 1"),
        ("yaml", "a: {{ x }}\nb: 1"),
        ("yaml", "a: !!int x\nb: 1"),
    ],
)
def test_placeholders_and_tags_are_unknown(syntax, source):
    root = parse_document("/config", source, syntax).root
    assert not root.fact("a").known
    assert root.fact("b").value == 1


@pytest.mark.parametrize(
    ("source", "value", "quirks"),
    [
        (
            "a: 1e-4\nb: yes\nc: 010\nd:\ne: 2024-13-45",
            {"a": "1e-4", "b": True, "c": 8, "d": None, "e": "2024-13-45"},
            ["bad-date"],
        ),
        ("0: a\non: b", {"0": "a", "on": "b"}, []),
        ("x: &x {a: 1, b: 1}\ny: {b: 2, <<: [{a: 3}, *x]}", {"x": {"a": 1, "b": 1}, "y": {"a": 3, "b": 2}}, []),
        ("a: 1\na: 2", {"a": 2}, ["duplicate-key"]),
        ("---\n---\na: 1\n---\na: 2", {"a": 1}, ["several-documents"]),
        ("# nothing", None, []),
    ],
)
def test_yaml_forms(source, value, quirks):
    document = parse_document("/a.yaml", source, "yaml")
    assert document.root.plain() == value
    assert [quirk.kind for quirk in document.quirks] == quirks


@pytest.mark.parametrize(
    "loader", list(dict.fromkeys([yaml.SafeLoader, yaml_reader._LOADER])), ids=lambda loader: loader.__name__
)
def test_yaml_spans(monkeypatch, loader):
    monkeypatch.setattr(yaml_reader, "_LOADER", loader)
    source = "# 注释 😀\r\n名: &n 'é' # c\r\nmap: &m\r\n  a: [1, 2]\r\n  b: *n\r\n\r\n# end\r\ntext: |\r\n  x\r\n\r\n"
    root = parse_document("/a.yaml", source, "yaml").root
    assert written(source, root.get("名").span) == written(source, root.get("map", "b").span) == "'é'"
    assert written(source, root.get("map").span) == "a: [1, 2]\r\n  b: *n"
    assert written(source, root.get("map", "b").key_span) == "b"
    assert written(source, root.get("text").span) == "|\r\n  x"


def test_a_merge_of_something_unknown_leaves_the_mapping_open():
    assert parse_document("/a.yaml", "<<: !include base.yaml\na: 1", "yaml").root.open


@pytest.mark.parametrize(
    ("line", "levels", "reason"),
    [
        ("k{next}: &k{next} [*k{n}, *k{n}, *k{n}]", 40, config_limits.TOO_MANY_VALUES),
        ("k{next}: &k{next} {{<<: [*k{n}, *k{n}]}}", 40, config_limits.TOO_MANY_VALUES),
        ("k{next}: &k{next} [*k{n}]", 200, config_limits.TOO_DEEP),
    ],
)
def test_aliases_count_as_expanded(line, levels, reason):
    source = "\n".join(["k0: &k0 {a: 1}", *(line.format(n=n, next=n + 1) for n in range(levels))])
    assert parse_document("/a.yaml", source, "yaml").problem.reason == reason


@pytest.mark.parametrize(("encoding", "quirk"), [("gbk", "not-utf8"), ("utf-16", "not-utf8"), ("utf-8-sig", "bom")])
def test_encodings(tmp_path, encoding, quirk):
    (tmp_path / "a.yml").write_bytes("name: a # 模型\n".encode(encoding))
    document = read_document(Workspace(), str(tmp_path / "a.yml"))
    assert document.root.plain() == {"name": "a"}
    assert [found.kind for found in document.quirks] == [quirk]


def test_files_that_cannot_be_read(tmp_path):
    with open(tmp_path / "data.json", "wb") as file:
        file.truncate(config_limits.MAX_CONFIG_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.json")
    reasons = [
        read_document(Workspace(), str(tmp_path / f"{name}.json")).problem.reason for name in ("data", "pipe", "no")
    ]
    assert reasons == ["larger than the limit of 2,097,152 bytes", "not a regular file", "no such file or directory"]


def nodes(node):
    yield node
    for child in node.value if isinstance(node.value, tuple) else node.entries.values():
        yield from nodes(child)


@seeded
@given(VALUES, st.sampled_from([None, 0, 2, "\t"]), st.booleans())
def test_json_agrees_with_the_standard_library(value, indent, ensure_ascii):
    source = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)
    document = parse_document("/a.json", source, "json")
    assert (repr(document.root.plain()), document.quirks) == (repr(json.loads(source)), ())
    assert all(json.loads(written(source, node.span)) == node.plain() for node in nodes(document.root))


@seeded
@given(st.lists(st.sampled_from([*"{}[],:\"\\'#/ \n\f-.", '"a"', "1", "0", "e5", "true", "True", "NaN"])).map("".join))
def test_json_has_no_quirk_exactly_when_the_standard_library_accepts_it(source):
    document = parse_document("/a.json", source, "json")
    is_clean = document.root is not None and all(quirk.kind == "duplicate-key" for quirk in document.quirks)
    try:
        json.loads(source)
    except ValueError:
        assert not is_clean
    else:
        assert is_clean


@seeded
@given(VALUES, st.sampled_from([None, True, False]), st.booleans())
def test_yaml_agrees_with_safe_load(value, flow, allow_unicode):
    source = yaml.safe_dump(value, default_flow_style=flow, allow_unicode=allow_unicode)
    assert repr(parse_document("/a.yaml", source, "yaml").root.plain()) == repr(yaml.safe_load(source))


@pytest.mark.parametrize("syntax", ["json", "yaml"])
def test_code_fence_is_named(syntax):
    assert "Markdown code fence" in parse_document("", f'```{syntax}\n{{"a": 1}}\n```\n', syntax).problem.reason
