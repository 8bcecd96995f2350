import pytest
from lsprotocol import types

from support.command_line import EXAMPLE, MODEL
from support.editor import editing
from support.projects import write

pytestmark = pytest.mark.asyncio

FAULTY_PLUGIN = {
    "faulty.py": """
        from trainlint.model import Rule

        class Faulty(Rule):
            "Prints, then fails."
            code, name = "XY001", "faulty"

            def check_file(self, file, runs):
                print("Content-Length: 1", flush=True)
                raise RuntimeError("broken")
    """,
    "faulty-1.dist-info/METADATA": "Name: faulty\nVersion: 1\n",
    "faulty-1.dist-info/entry_points.txt": "[trainlint.rules]\nfaulty = faulty\n",
}


async def test_the_settings_file_applies_as_it_is_typed(tmp_path):
    async with editing(tmp_path, {"model.py": MODEL, "trainlint.toml": "ignore = []\n"}) as editor:
        assert editor.codes() == {"model.py": ["TL101"]}
        await editor.type("trainlint.toml", "[]", '["TL101"]')
        assert editor.codes() == {}
        await editor.type("trainlint.toml", "TL101", "nonsense")
        (fault,) = editor.diagnostics("trainlint.toml")
        assert (fault.message, editor.within("trainlint.toml", fault.range)) == (
            "unknown rule `nonsense`",
            '"nonsense"',
        )
        await editor.type("trainlint.toml", "]", "")
        assert editor.codes() == {"trainlint.toml": [None]}, "the last settings that worked stay in force"
        await editor.close("trainlint.toml")
        assert (editor.codes(), editor.client.messages) == ({"model.py": ["TL101"]}, [])


async def test_settings_that_never_worked_are_announced(tmp_path):
    async with editing(tmp_path, {"model.py": MODEL, "trainlint.toml": "ignore = ["}) as editor:
        (message,) = editor.client.messages
        assert message.message.startswith("trainlint: trainlint.toml:1:11: not valid TOML")
        await editor.type("trainlint.toml", "[", '["')
        await editor.on_disk("trainlint.toml", None)
        assert (editor.codes(), editor.client.messages) == ({"model.py": ["TL101"]}, [message])


async def test_the_editors_settings(tmp_path):
    async with editing(tmp_path, EXAMPLE, options={"target": ["deepspeed==0.19.3"]}) as editor:
        assert editor.codes() == {}
        for not_ours in (None, {}, {"yaml": {"validate": True}}):
            await editor.configure(not_ours)
            assert editor.codes() == {}
        await editor.configure({"trainlint": {"target": [], "path": ""}})
        assert editor.codes()["train.py"] == ["TL102"]
        await editor.configure({"trainlint": {"ignore": "TL102"}})
        await editor.configure({"trainlint": {"gpu": "abacus"}})
        assert editor.codes()["train.py"] == ["TL102"]
        first, second = (message.message for message in editor.client.messages)
        assert "`ignore` setting must be a list" in first and "unknown GPU `abacus`" in second


async def test_folders_come_and_go(tmp_path):
    async with editing(tmp_path, {"a/model.py": MODEL}, folder=False) as editor:
        folders = [types.WorkspaceFolder(folder.as_uri(), folder.name) for folder in (tmp_path, tmp_path / "a")]
        for added, removed, expected in ((folders, [], {"a/model.py": ["TL101"]}), ([], folders, {})):
            event = types.WorkspaceFoldersChangeEvent(added, removed)
            editor.client.workspace_did_change_workspace_folders(types.DidChangeWorkspaceFoldersParams(event))
            await editor.settle()
            assert editor.codes() == expected


async def test_the_home_folder_is_not_searched(tmp_path):
    async with editing(tmp_path, {"model.py": MODEL, "other.py": MODEL}, HOME=tmp_path) as editor:
        await editor.open("model.py")
        assert editor.codes() == {"model.py": ["TL101"]}


@pytest.mark.internal_error
async def test_a_rule_that_prints_and_raises_is_reported_once_and_hides_nothing(tmp_path):
    plugin = write(tmp_path / "plugin", FAULTY_PLUGIN)
    async with editing(tmp_path / "project", {"model.py": MODEL}, PYTHONPATH=plugin) as editor:
        await editor.type("model.py", "def ", "\ndef ")
        assert editor.codes() == {"model.py": ["TL101"]}
        (message,) = editor.client.messages
        assert "XY001" in message.message and "broken" in message.message


async def test_a_cache_folder_that_cannot_be_written_only_costs_the_link(tmp_path):
    async with editing(tmp_path, {"model.py": MODEL}, TRAINLINT_CACHE_DIR=tmp_path / "model.py") as editor:
        assert [(found.code, found.code_description) for found in editor.diagnostics("model.py")] == [("TL101", None)]
