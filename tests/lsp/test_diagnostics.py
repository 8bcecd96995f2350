import asyncio
import codecs
import json
from pathlib import Path

import pytest
from lsprotocol import types
from pygls.uris import to_fs_path

from support.command_line import EXAMPLE, MODEL, without
from support.editor import editing
from support.projects import case, edited, write

pytestmark = pytest.mark.asyncio

ONCE = {"train.py": ["TL102"]}
AXOLOTL = case("axolotl-lora-zero3")
ZERO3 = "deepspeed_configs/zero3_bf16.json"
SEVERITY = types.DiagnosticSeverity


async def test_a_finding_is_one_diagnostic_however_many_launches_share_it(tmp_path):
    async with editing(tmp_path, {**EXAMPLE, "again.sh": EXAMPLE["train.sh"]}) as editor:
        assert editor.codes() == ONCE
        assert editor.underlined("train.py", "TL102") == ["False"]
        (found,) = editor.diagnostics("train.py")
        assert (found.severity, found.source) == (SEVERITY.Error, "trainlint")
        assert "CheckpointError" in found.message.splitlines()[0]
        related = {one.location.uri: one.location.range for one in found.related_information}
        assert editor.within("ds_config.json", related[editor.uri("ds_config.json")]) == "3"
        page = Path(to_fs_path(found.code_description.href)).read_text()
        assert page.startswith("# zero3-non-reentrant-checkpoint (TL102)")
        assert editor.client.messages == []


async def test_an_open_config_points_to_the_line_to_change_while_that_is_out_of_sight(tmp_path):
    async with editing(tmp_path, EXAMPLE) as editor:
        await editor.open("requirements.txt")
        await editor.open("ds_config.json")
        assert editor.codes() == {**ONCE, "ds_config.json": ["TL102"]}
        to_change = editor.diagnostics("ds_config.json")[0].related_information[0].location
        assert (to_change.uri, editor.within("train.py", to_change.range)) == (editor.uri("train.py"), "False")
        await editor.open("train.py")
        assert editor.codes() == ONCE


async def test_unknown_flags_do_not_mark_the_parser_or_the_pin(tmp_path):
    async with editing(tmp_path, edited(EXAMPLE, "train.sh", "--bf16", "--lazy 1 --eager 2 --bf16")) as editor:
        await editor.open("train.py")
        assert editor.codes() == {"train.sh": ["TL404", "TL404"], **ONCE}


async def test_an_unsaved_edit_of_the_json_updates_the_yaml_until_it_is_discarded(tmp_path):
    async with editing(tmp_path, AXOLOTL) as editor:
        before = editor.codes()
        assert "TL102" in before["config.yaml"]
        await editor.type(ZERO3, '"stage": 3', '"stage": 2')
        assert "TL102" not in editor.codes().get("config.yaml", [])
        await editor.close(ZERO3)
        assert editor.codes() == before


@pytest.mark.parametrize("is_open", [False, True])
async def test_deleting_and_creating_the_json(tmp_path, is_open):
    async with editing(tmp_path, EXAMPLE) as editor:
        assert [registration.method for registration in editor.registered] == ["workspace/didChangeWatchedFiles"]
        if is_open:
            await editor.open("ds_config.json")
        await editor.on_disk("ds_config.json", None)
        (missing,) = editor.diagnostics("train.sh")
        assert missing.code != "TL102" and "ds_config.json" in missing.message
        assert editor.diagnostics("ds_config.json") == []
        await editor.on_disk("ds_config.json", EXAMPLE["ds_config.json"])
        assert editor.codes() == ONCE | ({"ds_config.json": ["TL102"]} if is_open else {})


async def test_a_launch_script_that_was_never_saved_counts(tmp_path):
    async with editing(tmp_path, without(EXAMPLE, "train.sh")) as editor:
        assert SEVERITY.Error not in [found.severity for found in editor.diagnostics("train.py")]
        await editor.open("train.sh", EXAMPLE["train.sh"])
        assert [found.severity for found in editor.diagnostics("train.py")] == [SEVERITY.Error]


async def test_a_change_on_disk_is_noticed_without_being_reported(tmp_path):
    async with editing(tmp_path, {"notes.txt": ""}) as editor:
        published = asyncio.ensure_future(editor.client.wait_for_notification("textDocument/publishDiagnostics"))
        write(tmp_path, {"model.py": MODEL})
        await asyncio.wait_for(published, 120)
        assert editor.codes() == {"model.py": ["TL101"]}


@pytest.mark.parametrize(
    ("name", "old", "new", "marked"),
    [
        ("train.py", "def main():", "def helper(\n\ndef main():", "False"),
        ("train.py", "import torch\n", 'import torch\nx = """\n', "False"),
        ("ds_config.json", "{\n", '{\n  "optimizer": {"type": [\n', "3"),
        ("train.sh", "torchrun", 'echo "starting\ntorchrun', "ds_config.json"),
    ],
)
async def test_a_half_typed_file_keeps_the_findings_in_their_places(tmp_path, name, old, new, marked):
    async with editing(tmp_path, EXAMPLE) as editor:
        await editor.type(name, old, new)
        assert editor.codes() == {**ONCE, name: ["TL102", None]}
        assert editor.underlined(name, "TL102") == [marked]
        assert "last parsed" in editor.diagnostics(name)[1].message
        await editor.type(name, new, old)
        assert editor.codes() == {**ONCE, name: ["TL102"]}


async def test_a_half_typed_yaml_keeps_its_findings_while_other_files_change(tmp_path):
    async with editing(tmp_path, AXOLOTL) as editor:
        marked = editor.underlined("config.yaml", "TL102")
        await editor.type("config.yaml", "base_model", "tags: [a,\nbase_model")
        assert marked and editor.underlined("config.yaml", "TL102") == marked
        await editor.type(ZERO3, '"stage": 3', '"stage": 2')
        assert editor.underlined("config.yaml", "TL102") == []


async def test_a_file_that_never_parsed_is_an_error_of_its_run(tmp_path):
    async with editing(tmp_path, {**EXAMPLE, "ds_config.json": '{"zero_optimization": ['}) as editor:
        await editor.open("ds_config.json")
        assert editor.codes()["ds_config.json"] == ["TL001"]


@pytest.mark.parametrize("name", ["train.py", "ds_config.json", "train.sh"])
async def test_typing_a_file_from_nothing_never_fails(tmp_path, name):
    async with editing(tmp_path, EXAMPLE) as editor:
        await editor.open(name)
        for length in range(0, len(EXAMPLE[name]), len(EXAMPLE[name]) // 25):
            editor.send(name, EXAMPLE[name][:length])
            await editor.settle()
        for length in range(len(EXAMPLE[name]) + 1):
            editor.send(name, EXAMPLE[name][:length])
        await editor.settle()
        assert (editor.codes(), editor.client.log_messages) == ({**ONCE, name: ["TL102"]}, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
async def test_positions_in_chinese_text_and_emoji(tmp_path, encoding):
    files = edited(EXAMPLE, "train.py", "    model.gradient_", '    print("检查点 🚀\u2028\f"); model.gradient_')
    files = edited(files, "ds_config.json", '"zero_optimization": {\n   ', '"说明🚀": 1, "zero_optimization": {')
    files["train.py"] = files["train.py"].replace("\n", "\r\n").encode()
    async with editing(tmp_path / "微调 🚀", files, encoding=encoding) as editor:
        await editor.open("ds_config.json")
        assert editor.underlined("ds_config.json", "TL102") == ["3"]
        await editor.open("train.py")
        assert editor.underlined("train.py", "TL102") == ["False"]
        assert "zero3" in await editor.hover("ds_config.json", "3,")
        await editor.apply("train.py", "False})", "use_reentrant")
        assert editor.text("train.py") == files["train.py"].decode().replace("False})", "True})")


async def test_an_open_file_keeps_the_byte_order_mark_that_the_editor_hides(tmp_path):
    files = {**EXAMPLE, "ds_config.json": codecs.BOM_UTF8 + EXAMPLE["ds_config.json"].encode()}
    files = edited(files, "train.sh", "torchrun --nproc_per_node 2", "deepspeed --num_gpus 2")
    async with editing(tmp_path, files) as editor:
        await editor.open("ds_config.json")
        assert "TL302" in editor.codes()["ds_config.json"]


async def test_a_notebook_is_marked_in_its_json_and_cells_are_passed_over(tmp_path):
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": MODEL.splitlines(True)}]}, indent=1)
    async with editing(tmp_path, {"model.ipynb": notebook}) as editor:
        cell = types.TextDocumentItem(f"vscode-notebook-cell:{tmp_path}/model.ipynb#W0", "python", 1, "x = (")
        editor.client.text_document_did_open(types.DidOpenTextDocumentParams(cell))
        await editor.open("model.ipynb")
        assert editor.underlined("model.ipynb", "TL101")[0].startswith("checkpoint")
        await editor.apply("model.ipynb", "return", "use_reentrant=True")
        assert "checkpoint(layer, x, use_reentrant=True)" in editor.text("model.ipynb")
        assert (editor.codes(), editor.client.log_messages) == ({}, [])


async def test_an_open_file_that_no_folder_covers_is_checked_alone(tmp_path):
    async with editing(tmp_path, {"model.py": MODEL, "other.py": MODEL}, folder=False) as editor:
        await editor.open("model.py")
        assert editor.codes() == {"model.py": ["TL101"]}
        await editor.close("model.py")
        assert editor.codes() == {}


async def test_opening_brings_in_what_git_ignores_but_not_what_is_excluded_or_installed(tmp_path):
    names = ("scratch/model.py", "vendor/model.py", "site-packages/model.py")
    files = {**dict.fromkeys(names, MODEL), ".gitignore": "scratch/", "trainlint.toml": 'exclude = ["vendor"]'}
    async with editing(tmp_path, files) as editor:
        for name in names:
            await editor.open(name)
        assert editor.codes() == {"scratch/model.py": ["TL101"]}


async def test_an_open_launch_that_was_not_followed_says_so(tmp_path):
    files = {"n.py": "import torch\nimport house\nhouse.Trainer().train()\n", "n.sh": "torchrun \\\n  n.py\n"}
    async with editing(tmp_path, files) as editor:
        assert editor.codes() == {}
        await editor.open("n.sh")
        (found,) = editor.diagnostics("n.sh")
        assert (found.severity, editor.within("n.sh", found.range)) == (SEVERITY.Information, "torchrun \\")
        assert "no model of the library house" in found.message
