import errno
import json
import os
from pathlib import Path

import pytest

from support.projects import read, write
from trainlint import editing
from trainlint.model import Replace, Span
from trainlint.sources.workspace import Workspace


def test_writing_keeps_permissions_and_links(tmp_path):
    write(tmp_path, {"real/run.sh": "old"})
    (tmp_path / "real/run.sh").chmod(0o751)
    (tmp_path / "run.sh").symlink_to("real/run.sh")
    assert editing.write_files({str(tmp_path / "run.sh"): b"new"}) == []
    assert (tmp_path / "run.sh").is_symlink()
    assert (tmp_path / "real/run.sh").read_bytes() == b"new"
    assert (tmp_path / "real/run.sh").stat().st_mode & 0o777 == 0o751
    assert os.listdir(tmp_path / "real") == ["run.sh"]


def test_one_file_that_cannot_be_written_leaves_all_as_they_were(tmp_path):
    write(tmp_path, {"a.py": "old", "b.py": "old"})
    (tmp_path / "b.py").chmod(0o444)
    (problem,) = editing.write_files({str(tmp_path / name): b"new" for name in ("a.py", "b.py")})
    assert (problem.span.path, problem.reason) == (str(tmp_path / "b.py"), "cannot be written: it is read-only")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.py": "old", "b.py": "old"}


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failure_at_the_last_file_leaves_the_first_as_it_was(tmp_path, monkeypatch, step):
    def failing(target, *others):
        source = target if others else target.name
        if Path(source).read_bytes() == b"new b":
            raise OSError(errno.ENOSPC, "No space left")
        real(target, *others)

    write(tmp_path, {"a.sh": "old a", "b.sh": "old b"})
    (tmp_path / "a.sh").chmod(0o751)
    real = getattr(os, step)
    monkeypatch.setattr(os, step, failing)
    (problem,) = editing.write_files({str(tmp_path / "a.sh"): b"new a", str(tmp_path / "b.sh"): b"new b"})
    assert (problem.span.path, problem.reason) == (str(tmp_path / "b.sh"), "cannot be written: no space left")
    assert read(tmp_path) == {"a.sh": "old a", "b.sh": "old b"}
    assert (tmp_path / "a.sh").stat().st_mode & 0o777 == 0o751


def test_a_new_file_gets_the_usual_mode(tmp_path):
    write(tmp_path, {"usual": ""})
    assert editing.write_files({str(tmp_path / "new"): b"new"}) == []
    assert read(tmp_path) == {"usual": "", "new": "new"}
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize(
    "name",
    [
        "hub/models--org--name/blobs/1f",
        "hf/modules/transformers_modules/name/modeling.py",
        ".cache/modelscope/hub/org/name/modeling.py",
        "elsewhere/models/org/name/modeling.py",
    ],
)
def test_model_caches_are_never_edited(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "elsewhere"))
    write(tmp_path, {name: "old"})
    link = tmp_path / "modeling.py"
    link.symlink_to(name)
    assert editing.text_edits([Replace(Span(str(link)), "new")], Workspace()) is None
    assert editing.text_edits([Replace(Span(str(link)), "new")], Workspace(), trial=True)[0].text == "new"
    assert "model cache" in editing.write_files({str(link): b"new"})[0].reason
    assert link.read_text() == "old"
    assert not editing.in_model_cache(str(tmp_path / "models/name/modeling.py"))


def test_overlapping_edits():
    workspace, first = Workspace({"/a": b"0123"}), Replace(Span("/a", 1, 1, 1, 3), "x")
    assert editing.edited_contents([Replace(Span("/a", 1, 3, 1, 4), "y"), first, first], workspace) == {"/a": b"xy3"}
    with pytest.raises(ValueError, match="same text"):
        editing.edited_contents([first, Replace(Span("/a", 1, 2, 1, 4), "y")], workspace)


@pytest.mark.parametrize(
    ("before", "expected"), [(b"f(first)\n", b"f(\n    first,\n    second=True,\n)\n"), (b"f( first )\n", None)]
)
def test_a_formatted_file_stays_formatted(tmp_path, monkeypatch, before, expected):
    write(tmp_path, {"ruff.toml": "line-length = 20", "ruff": "#!/bin/sh\ntouch ran\n"})
    (tmp_path / "ruff").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    after = b"f(first, second=True)\n"
    assert editing.keep_formatted(str(tmp_path / "a.py"), before, after) == (expected or after)
    assert sorted(os.listdir(tmp_path)) == ["ruff", "ruff.toml"]


@pytest.mark.parametrize(("indent", "expected"), [(1, "f(\n    first,\n    second=True,\n)"), (2, None)])
def test_a_formatted_notebook_stays_formatted_unless_ruff_would_lay_it_out_anew(tmp_path, indent, expected):
    def saved(source):
        lines = source.splitlines(keepends=True)
        cell = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": [], "source": lines}
        notebook = {"cells": [cell], "metadata": {"title": "微调"}, "nbformat": 4, "nbformat_minor": 4}
        return f"{json.dumps(notebook, indent=indent, ensure_ascii=False)}\n".encode()

    write(tmp_path, {"ruff.toml": "line-length = 20"})
    after = "f(first, second=True)"
    kept = editing.keep_formatted(str(tmp_path / "a.ipynb"), saved("f(first)"), saved(after))
    assert kept == saved(expected or after)


def test_unified_diff():
    assert editing.unified_diff("a.py", b"a\nb", b"a\nc\n") == (
        "--- a.py\n+++ a.py\n@@ -1,2 +1,2 @@\n a\n-b\n\\ No newline at end of file\n+c\n"
    )


def test_a_name_with_a_space_ends_in_a_tab():
    assert editing.unified_diff("my a.py", b"a\n", b"b\n").startswith("--- my a.py\t\n+++ my a.py\t\n")
