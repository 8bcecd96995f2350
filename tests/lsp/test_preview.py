import pytest
from pygls.workspace import PositionCodec

from support.command_line import EXAMPLE, MODEL
from support.editor import editing
from support.projects import write
from trainlint.lsp.buffers import Buffer
from trainlint.lsp.linter import Linter, Snapshot
from trainlint.sources.text import Text

SCRIPT = EXAMPLE["train.py"]
MANY_RUNS = {**EXAMPLE, **{f"seed{seed}.sh": EXAMPLE["train.sh"] for seed in range(8)}}
WITHOUT_ADAPTER = SCRIPT.replace("model = get_peft_model(", "other = dict(")


class Typing:
    def __init__(self, folder, files):
        self.root, self.linter, self.buffers = write(folder, files), Linter(PositionCodec(), True), {}
        self.linter.check(self.snapshot("train.py", SCRIPT), rescan=True)

    def snapshot(self, name, text):
        path = self.root / name
        self.buffers[str(path)] = Buffer(path.as_uri(), 1, Text(str(path), text))
        return Snapshot(dict(self.buffers), (str(self.root),))

    def preview(self, text, name="train.py"):
        return self.linter.preview(self.snapshot(name, text))

    def check(self):
        return self.linter.check(Snapshot(dict(self.buffers), (str(self.root),)), rescan=False)

    def codes(self, outcome):
        return [found.code for found in outcome.diagnostics[str(self.root / "train.py")].diagnostics]


def test_a_preview_has_the_new_calls_and_the_runs_findings_where_they_now_are(tmp_path):
    typing = Typing(tmp_path, MANY_RUNS)
    assert typing.codes(typing.preview(f"\n\n{SCRIPT}")) == ["TL102"]
    preview = typing.preview(f"{MODEL}\n\n{SCRIPT}")
    assert typing.codes(preview) == ["TL101", "TL102"]
    assert preview == typing.check()


def test_a_half_typed_line_is_reported_while_the_runs_are_still_owed(tmp_path):
    typing = Typing(tmp_path, MANY_RUNS)
    typing.preview(f"x = 1\n{SCRIPT}")
    preview = typing.preview(f"x = (1\n{SCRIPT}")
    assert typing.codes(preview) == ["TL102", None]
    assert preview == typing.check()


def test_opening_another_file_does_not_end_the_previews(tmp_path):
    typing = Typing(tmp_path, MANY_RUNS)
    typing.snapshot("train.sh", EXAMPLE["train.sh"])
    assert typing.preview(f"\n{SCRIPT}") == typing.check()


@pytest.mark.parametrize("text", [SCRIPT.replace("False})", "True})"), WITHOUT_ADAPTER], ids=["mode", "adapter"])
def test_none_where_the_edit_is_on_a_line_that_a_run_rests_on(tmp_path, text):
    typing = Typing(tmp_path, MANY_RUNS)
    assert typing.preview(text) is None
    assert "TL102" not in typing.codes(typing.check())


def test_none_for_a_config(tmp_path):
    assert Typing(tmp_path, MANY_RUNS).preview(f"\n{EXAMPLE['ds_config.json']}", "ds_config.json") is None


def test_none_where_the_whole_check_is_quick(tmp_path):
    assert Typing(tmp_path, EXAMPLE).preview(f"\n{SCRIPT}") is None


@pytest.mark.asyncio
async def test_the_server_corrects_a_preview(tmp_path):
    async with editing(tmp_path, MANY_RUNS) as editor:
        await editor.open("train.py")
        published = []
        editor.client.diagnostics = Recording(editor.client.diagnostics, editor.uri("train.py"), published)
        await editor.type("train.py", "from peft", "raise SystemExit\nfrom peft")
        assert published == [["TL102"], []]
        assert editor.codes() == {}


class Recording(dict):
    def __init__(self, diagnostics, uri, published):
        super().__init__(diagnostics)
        self.uri, self.published = uri, published

    def __setitem__(self, uri, diagnostics):
        super().__setitem__(uri, diagnostics)
        if uri == self.uri:
            self.published.append([found.code for found in diagnostics])
