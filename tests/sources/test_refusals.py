"""A config is an error exactly where its real reader raises."""

import json
import random
from functools import partial

import pytest
import yaml

from support.command_line import check
from support.projects import write
from trainlint.sources.documents import read_document
from trainlint.sources.refusals import refusal
from trainlint.sources.workspace import Workspace

LOADERS = {"json": json.loads, "yaml": yaml.safe_load, "full-yaml": yaml.full_load}
if yaml.__with_libyaml__:
    LOADERS["libyaml"] = partial(yaml.load, Loader=yaml.CSafeLoader)
KEYS = [*"aabbcc1=", "<<", "'a'", "[a]", "{{ a }}", "? a\n", "2024-13-45", "&k k", "!t a"]
VALUES = [
    *[
        "1",
        "x",
        "x y",
        "",
        "~",
        "=",
        "<<",
        "0x_",
        "0b_",
        "1_",
        "1:30",
        "2024-01-31",
        "2024-13-45",
        "2024-01-31 25:00:00",
    ],
    *["!include a.txt", "!t [1]", "!!int x", "!!str 1", "!!bool 2", "! 1", "!!set {a}", "!!timestamp x", "%x", "@x"],
    *["{{ name }}", "{a: 1}", "{a:1}", "{a:}", "{a:[1]}", "[a?b]", "[a:b]", "[?]", "[1,\t2]", "[{a: 1}, 2]", "[!t, 1]"],
    *["&x {a: 1}", "*x", "'a\tb'", "a\tb", '"\\ud83d"', '"\\q"', "|\n  a\n  \tb", "|\n \ta", "|#\n  a", "\n  - a"],
]
GAPS = [" "] * 12 + ["\t", " \t", ""]
ENDS = ["\n"] * 12 + ["\r\n", " # c\n", "\t# c\n", "\t\n", "\n\t\n", "\n---\n", "\n...\n", "\n\ufeff", " #\t?\n"]


def agrees(content, reader):
    document = read_document(Workspace({"/a": content}), "/a", "json" if reader == "json" else "yaml")
    try:
        LOADERS[reader](content.decode())
    except Exception:
        return refusal(document, reader) is not None
    return refusal(document, reader) is None


@pytest.mark.parametrize("reader", sorted(LOADERS.keys() - {"json"}))
def test_yaml_is_refused_exactly_where_pyyaml_raises(reader):
    pick = random.Random(0).choice
    lines = (f"{pick(KEYS)}:{pick(GAPS)}{pick(VALUES)}{pick(ENDS)}" for _ in iter(int, 1))
    sources = ["".join(next(lines) for _ in range(pick([1, 1, 2]))) for _ in range(1500)]
    assert [source for source in sources if not agrees(source.encode(), reader)] == []


@pytest.mark.parametrize("reader", LOADERS)
@pytest.mark.parametrize(
    "content",
    [b'{"a": 1, "a": 2}', b'{"a": 1,}', b'\xef\xbb\xbf{"a": 1}', b'{"a": "\xe9"}', b"a: !!python/tuple [1]", b"a: ["],
)
def test_forms_that_readers_differ_on(content, reader):
    assert agrees(content, reader)


def refused(root, files):
    findings = check(write(root, files)).json["findings"]
    return [finding["path"] for finding in findings if finding["code"] == "TL001"]


@pytest.mark.parametrize(
    ("code", "text", "stops"),
    [
        ("yaml.safe_load(open('a'))", "a: 1\t# c", True),
        ("yaml.load(open('a'), Loader=yaml.CSafeLoader)", "a: 1\t# c", False),
        ("OmegaConf.load('a')", "a: 2024-13-45\t# c", False),
        ("OmegaConf.load('a')", "a: 1\na: 2", True),
        ("yaml.safe_load(open('a'))", "a: !!python/tuple [1]", True),
        ("yaml.load(open('a'), yaml.FullLoader)", "a: !!python/tuple [1]", False),
        ("yaml.load(open('a'), yaml.FullLoader)  # add_constructor", "a: !include b", True),
        ("yaml.SafeLoader.add_constructor('!include', print)\nyaml.safe_load(open('a'))", "a: !include b", False),
        ("class Mine(yaml.SafeLoader): ...\nyaml.load(open('a'), Mine)", "a: !include b", False),
        ("yaml.safe_load(open('a').read().replace('{{ b }}', '1'))", "a: {{ b }}", False),
        ("json.load(open('a'))", "\ufeff{}", True),
        ("json.load(open('a', encoding='utf-8-sig'))", "\ufeff{}", False),
        ("json.load(open('a', 'rb'))", "\ufeff{}", False),
        ("json.loads(Path('a').read_text('utf-8-sig'))", "\ufeff{}", False),
    ],
)
def test_the_script_chooses_the_reader(tmp_path, code, text, stops):
    imports = "import json, yaml\nfrom pathlib import Path\nfrom omegaconf import OmegaConf\nimport transformers"
    script = f"{imports}\n{code}\ntransformers.Trainer().train()\n"
    assert refused(tmp_path, {"train.py": script, "a": text, "run.sh": "python train.py\n"}) == ["a"] * stops


FACTORY = "model_name_or_path: base\nstage: sft\ndo_train: true\n"


@pytest.mark.parametrize(
    ("pin", "name", "text", "places"),
    [
        ("==0.9.3", "a.yaml", FACTORY + "stage: sft\n", []),
        ("==0.9.4", "a.yaml", FACTORY + "stage: sft\n", ["a.yaml"]),
        ("", "a.yaml", FACTORY + "stage: sft\n", []),
        ("==0.9.3", "a.yaml", FACTORY + "run_name: 2024-13-45\n", ["a.yaml"]),
        ("==0.9.4", "a.yaml", FACTORY + "run_name: 2024-13-45\n", []),
        ("==0.9.4", "a.json", json.dumps(yaml.safe_load(FACTORY)), []),
        ("==0.9.5", "a.json", json.dumps(yaml.safe_load(FACTORY)), ["run.sh"]),
    ],
)
def test_the_release_of_llamafactory_chooses_the_reader(tmp_path, pin, name, text, places):
    files = {"requirements.txt": f"llamafactory{pin}\n", "run.sh": f"llamafactory-cli train {name}\n", name: text}
    assert refused(tmp_path, files) == places
