"""Editors differ in what they take, and in how they name files."""

import pytest

from support.command_line import EXAMPLE
from support.editor import editing
from support.projects import edited, write
from trainlint.lsp.server import Server

pytestmark = pytest.mark.asyncio


@pytest.mark.parametrize("linked", ["folder", "file"])
async def test_a_folder_or_a_file_opened_through_a_link(tmp_path, linked):
    real, link = write(tmp_path / "real", EXAMPLE), tmp_path / "link"
    link.symlink_to(real)
    files, folder = (real, link) if linked == "folder" else (link, real)
    async with editing(files, {}, folder=folder) as editor:
        await editor.open("train.py")
        assert editor.underlined("train.py", "TL102") == ["False"]
        assert not editor.client.diagnostics[(folder / "train.py").as_uri()]
        await editor.apply("train.py", "False})", "use_reentrant")
        assert editor.diagnostics("train.py") == []


async def test_an_editor_gets_only_what_it_declares(tmp_path):
    async with editing(tmp_path, EXAMPLE, plain=True) as editor:
        (found,) = editor.diagnostics("train.py")
        assert (found.related_information, found.code_description) == (None, None)
        assert "\nds_config.json:3: " in found.message
        assert await editor.actions("train.py", "False})") == {}
        hover = await editor.hover("ds_config.json", "3,")
        assert "`sharding` is `zero3` in the run at `train.sh:2`" in hover


async def test_every_kind_of_file_is_watched_but_a_log_starts_no_check(tmp_path, monkeypatch):
    async with editing(tmp_path, {"a.txt": ""}) as editor:
        assert editor.registered[0].register_options["watchers"] == [{"globPattern": "**/*"}]
    monkeypatch.setattr(Server, "folders", ())
    names = ["Makefile", "Dockerfile", "hostfile", "setup.cfg", "a.in", "submit", "a.py", "slurm-1.out", ".git/index"]
    assert [name for name in names if not Server().could_matter((tmp_path / name).as_uri())] == names[-2:]


async def test_a_hover_shows_no_secret(tmp_path):
    files = edited(EXAMPLE, "ds_config.json", "{\n", '{\n  "comet": {"api_key": "plainword"},\n')
    async with editing(tmp_path, files) as editor:
        assert "`comet.api_key` is **`*********`**" in await editor.hover("ds_config.json", "plainword")
