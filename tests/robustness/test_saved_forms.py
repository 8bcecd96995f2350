"""Files as people really save them give the same findings as clean ones."""

import codecs
import json
import subprocess
import sys

import pytest

from support.command_line import EXAMPLE, MODEL, check, without
from support.projects import case, edited, write

FACTORY = case("glm4-lora-zero3")
YAML, JSON = "glm4_lora_sft_ds3.yaml", "ds_z3_config.json"
MODELING = "models/glm-4-9b-chat/modeling_chatglm.py"
NOTEBOOK_CODE = EXAMPLE["train.py"].replace(
    "(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()",
    "args = TrainingArguments('out', bf16=True, deepspeed='ds_config.json')",
)


def verdict(root, files):
    result = check(write(root, files))
    assert result.err == ""
    return sorted(f["code"] for f in result.json["findings"] if f["severity"] != "note"), result.json["unchecked"]


def commented(comment, encoding, cookie=""):
    return lambda text: f"{cookie}# {comment}\n{text}".encode(encoding)


FORMS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "chinese": commented("训练配置", "utf-8"),
    "gbk": commented("训练配置", "gbk", "# coding: gbk\n"),
    "latin-1": commented("réglages d'été", "latin-1", "# coding: latin-1\n"),
    "gbk, undeclared": commented("训练配置", "gbk"),
}
ACCEPTED = {
    MODELING: list(FORMS),
    YAML: ["bom", "crlf", "no final newline", "chinese"],
    JSON: ["crlf", "no final newline", "tabs"],
    "train.sh": ["no final newline", "chinese", "gbk", "latin-1"],
    "requirements.txt": ["bom", "crlf", "no final newline", "chinese", "gbk", "latin-1"],
}


@pytest.mark.parametrize(("name", "form"), [(name, form) for name, forms in ACCEPTED.items() for form in forms])
def test_encodings_and_line_ends(tmp_path, name, form):
    assert verdict(tmp_path, {**FACTORY, name: FORMS[form](FACTORY[name])}) == (["TL102"], [])


@pytest.mark.parametrize(
    ("name", "form", "refusal"), [(JSON, "bom", "TL302"), (JSON, "chinese", "TL302"), (YAML, "gbk", "TL001")]
)
def test_form_that_the_library_refuses_is_a_finding_and_hides_no_other(tmp_path, name, form, refusal):
    codes, _ = verdict(tmp_path, {**FACTORY, name: FORMS[form](FACTORY[name])})
    assert codes == sorted([refusal, "TL102"])


@pytest.mark.parametrize(("form", "codes"), [("gbk", []), ("latin-1", []), ("bom", []), ("gbk, undeclared", ["TL001"])])
def test_started_script_must_declare_its_encoding(tmp_path, form, codes):
    assert verdict(tmp_path, {**EXAMPLE, "train.py": FORMS[form](EXAMPLE["train.py"])}) == ([*codes, "TL102"], [])
    python = subprocess.run([sys.executable, "-S", tmp_path / "train.py"], capture_output=True)
    assert (b"SyntaxError" in python.stderr) == bool(codes)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("bf16: true", "bf16: True"),
        ("do_train: true", "do_train: yes"),
        ("bf16: true", "bf16: on"),
        ("bf16: true", "bf16: true\nweight_decay: 1e-4"),
        ("finetuning_type: lora", "<<: {finetuning_type: lora}"),
        ("bf16: true", "bf16: &on true\nlogging_first_step: *on"),
        ("model_name_or_path:", "---\nmodel_name_or_path:"),
    ],
)
def test_yaml_spellings(tmp_path, old, new):
    assert verdict(tmp_path, edited(FACTORY, YAML, old, new)) == (["TL102"], [])


def test_several_yaml_documents_are_refused_as_the_loader_would(tmp_path):
    codes, _ = verdict(tmp_path, {**FACTORY, YAML: f"{FACTORY[YAML]}---\nstage: dpo\n"})
    assert codes == ["TL001", "TL102"]


@pytest.mark.parametrize(
    "code",
    [
        "type Pair[T] = tuple[T, T]",
        "def first[T](items: list[T]) -> T: return items[0]",
        'label = f"{"nested"}"',
        'label = t"{torch}"',
        "try: pass\nexcept ValueError, TypeError: pass",
        "lazy import json\nlazy from os import (path,)",
        "rows = [*row for row in [[1]]], {*row for row in [[1]]}, sum(*row for row in [[1]])",
    ],
)
def test_syntax_newer_than_this_python(tmp_path, code):
    assert verdict(tmp_path, edited(EXAMPLE, "train.py", "def main", f"{code}\ndef main")) == (["TL102"], [])


@pytest.mark.parametrize(
    "kwargs",
    ['{**part for part in [{"use_reentrant": True}, {"use_reentrant": False}]}', "[*row for row in [[MODE]]][0]"],
)
def test_unpacking_in_a_comprehension_is_evaluated(tmp_path, kwargs):
    files = edited(EXAMPLE, "train.py", '{"use_reentrant": False}', kwargs.replace("MODE", '{"use_reentrant": False}'))
    assert verdict(tmp_path, files) == (["TL102"], [])


def test_lazy_import_of_checkpoint(tmp_path):
    assert verdict(tmp_path, {"m.py": f"lazy {MODEL}"}) == (["TL101"], [])


def notebook_project(*sources):
    cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    return {**without(EXAMPLE, "train.py", "train.sh"), "train.ipynb": json.dumps({"cells": cells, "nbformat": 4})}


def test_notebook_with_magics(tmp_path):
    magics = "%pip install peft\n!nvidia-smi\n%env WANDB_MODE=off\nfiles = !ls\ntorch?"
    assert verdict(tmp_path, notebook_project(magics, f"%%time\n{NOTEBOOK_CODE}")) == (["TL102"], [])


@pytest.mark.parametrize("folder", ["my project", "微调 实验", "[draft] $HOME's"])
def test_paths(tmp_path, folder):
    files = edited(without(EXAMPLE, "ds_config.json"), "train.sh", "ds_config.json", '"配置 文件/zero 3.json"')
    files["配置 文件/zero 3.json"] = EXAMPLE["ds_config.json"]
    assert verdict(tmp_path / folder, files) == (["TL102"], [])


@pytest.mark.parametrize("path", [".", "train.ipynb"])
def test_cell_that_does_not_parse_hides_no_other(tmp_path, path):
    result = check(write(tmp_path, notebook_project("nvidia-smi -L 0", NOTEBOOK_CODE)), path)
    assert (result.status, result.codes, len(result.json["unchecked"])) == (1, ["TL102"], 1)
