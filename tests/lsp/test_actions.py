import asyncio

import pytest

from support.command_line import EXAMPLE, MODEL
from support.editor import editing
from support.projects import case, edited

pytestmark = pytest.mark.asyncio

COMMENT = "  # trainlint: ignore[TL102]"
HERE_DOCUMENT = edited(
    EXAMPLE, "train.sh", "torchrun", f"cat > ds_config.json <<EOF\n{EXAMPLE['ds_config.json']}EOF\ntorchrun"
)


@pytest.mark.parametrize("versioned", [True, False])
async def test_a_fix_that_is_offered_in_the_json_edits_the_script(tmp_path, versioned):
    async with editing(tmp_path, EXAMPLE, versioned=versioned) as editor:
        await editor.open("train.py")
        actions = await editor.actions("ds_config.json", '"stage"')
        fix = actions["TL102: set `use_reentrant` to true (in train.py; changes the run)"]
        assert not any(action.is_preferred for action in actions.values())
        assert list(fix.diagnostics) == editor.diagnostics("ds_config.json")
        assert [change.text_document.version for change in fix.edit.document_changes or ()] == [1] * versioned
        await editor.apply("ds_config.json", '"stage"', "use_reentrant")
        assert editor.text("train.py") == EXAMPLE["train.py"].replace("False})", "True})")
        assert editor.codes() == {}


async def test_only_a_safe_fix_is_preferred(tmp_path):
    async with editing(tmp_path, {"model.py": MODEL}) as editor:
        assert await editor.actions("model.py", "def forward") == {}
        actions = await editor.actions("model.py", "return")
        (preferred,) = [title for title, action in actions.items() if action.is_preferred]
        await editor.apply("model.py", "return", preferred)
        assert editor.text("model.py") == MODEL.replace(
            "checkpoint(layer, x)", "checkpoint(layer, x, use_reentrant=True)"
        )


async def test_quick_fixes_are_answered_though_typing_goes_on(tmp_path):
    async with editing(tmp_path, EXAMPLE) as editor:
        await editor.open("train.py")
        asked = asyncio.ensure_future(editor.actions("train.py", "False})"))
        for _ in range(20):
            await asyncio.sleep(0.005)
            editor.send("train.py", editor.text("train.py") + "#")
        assert "TL102: set `use_reentrant` to true (changes the run)" in await asked


async def test_a_half_typed_file_is_not_edited(tmp_path):
    async with editing(tmp_path, EXAMPLE) as editor:
        await editor.type("train.py", "def main():", "def helper(\ndef main():")
        actions = await editor.actions("train.py", "False})")
        targets = {change.text_document.uri for action in actions.values() for change in action.edit.document_changes}
        assert targets == {editor.uri("ds_config.json"), editor.uri("train.sh")}


@pytest.mark.parametrize(
    ("files", "name", "at", "target", "old", "new"),
    [
        (EXAMPLE, "train.py", "False})", "train.py", "False})", "False})" + COMMENT),
        (EXAMPLE, "train.sh", "--deepspeed", "train.sh", "--bf16 True", "--bf16 True" + COMMENT),
        (EXAMPLE, "requirements.txt", "deepspeed", "requirements.txt", "0.18.2", "0.18.2" + COMMENT),
        (EXAMPLE, "ds_config.json", '"stage"', "train.py", "False})", "False})" + COMMENT),
        (HERE_DOCUMENT, "train.sh", '"stage"', "train.sh", "--bf16 True", "--bf16 True" + COMMENT),
        (
            edited(EXAMPLE, "train.py", "False})", "False})  # trainlint: ignore[TL201] why"),
            *("train.py", "False})", "train.py", "[TL201]", "[TL201, TL102]"),
        ),
        (
            edited(EXAMPLE, "train.py", "False})", 'False}); note = """\n"""'),
            *("train.py", "False})", "train.py", '"CAUSAL_LM"))', '"CAUSAL_LM"))' + COMMENT),
        ),
    ],
    ids=["python", "continued command", "pin", "json", "here-document", "existing comment", "open string"],
)
async def test_suppressing(tmp_path, files, name, at, target, old, new):
    async with editing(tmp_path, files) as editor:
        await editor.apply(name, at, "TL102: suppress")
        assert editor.texts == {target: files[target].replace(old, new)}
        assert editor.codes() == {}


async def test_suppressing_in_yaml(tmp_path):
    files = case("axolotl-lora-zero3")
    async with editing(tmp_path, files) as editor:
        await editor.apply("config.yaml", "use_reentrant", "TL102: suppress")
        assert editor.text("config.yaml").replace(COMMENT, "") == files["config.yaml"] != editor.text("config.yaml")
        assert editor.underlined("config.yaml", "TL102") == []
