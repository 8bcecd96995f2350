"""Bytes become text as the real reader has it, and come back unchanged."""

import codecs
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.command_line import EXAMPLE, MODEL, check
from support.projects import write
from trainlint.sources.python.encoding import encoding_problem
from trainlint.sources.text import decode
from trainlint.sources.workspace import Workspace

STARTS = [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, b"# coding: gbk\n", b"# coding: hex\n", b"# coding: cp932\n"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(STARTS), st.binary(max_size=12), st.sampled_from(["a.py", "a.sh"]))
@example(b"# coding: cp932\n", b"\x87\x90", "a.py")
def test_no_byte_is_lost(start, body, name):
    text = decode(name, start + body)
    assert text.encode(text.content) == start + body
    assert len(text.readable.encode().decode()) == len(text.content)


def test_an_encoding_is_never_guessed():
    latin = "# coding: latin-1\n# Größe".encode("latin-1")
    assert decode("a.py", latin).readable.endswith("Größe")
    assert decode("a.sh", latin).readable.endswith("Gr\ufffd\ufffde")
    assert decode("a.sh", "Größe".encode()).readable == "Größe"


@pytest.mark.parametrize("started", [True, False])
@pytest.mark.parametrize(
    "source",
    [
        "x = 1\n".encode("utf-16"),
        b"x = 1\r\ny = 2\r\n# Gr\xf6\xdfe\r\n",
        b"x = 'Gr\xf6\xdfe'\n",
        b"# coding: utf-8\nx = 'Gr\xf6\xdfe'\n",
        b"# coding: utf-8\n# Gr\xf6\xdfe\n",
        b"# coding: latin-1 Gr\xf6\xdfe\nx = 'Gr\xf6\xdfe'\n",
        b"# coding: ascii\n# Gr\xc3\xb6\n",
        b"# coding: uft-8\n",
        codecs.BOM_UTF8 + b"# coding: gbk\n",
        codecs.BOM_UTF8 + "x = 'Größe'\n".encode(),
    ],
)
def test_refusals_are_those_of_python(tmp_path, source, started):
    write(tmp_path, {"a.py": source})
    python = subprocess.run(
        [sys.executable, "-SB", *(["a.py"] if started else ["-ma"])], cwd=tmp_path, capture_output=True
    )
    assert bool(encoding_problem(Workspace(), str(tmp_path / "a.py"), started)) == bool(python.returncode)


def test_a_script_saved_as_utf16_is_an_error(tmp_path):
    result = check(write(tmp_path, {**EXAMPLE, "train.py": EXAMPLE["train.py"].encode("utf-16")}))
    assert "TL001" in result.codes
    assert "UTF-16" in result.out


@pytest.mark.parametrize(("line", "status"), [(b'exclude = ["Gr\xf6\xdfe"]', 2), (b"exclude = [] # Gr\xf6\xdfe", 0)])
def test_a_setting_with_odd_bytes_is_refused_and_a_comment_is_not(tmp_path, line, status):
    result = check(write(tmp_path, {"trainlint.toml": line, "a.py": ""}))
    assert (result.status, "not UTF-8" in result.err) == (status, bool(status))


def test_a_fix_keeps_odd_bytes(tmp_path):
    source = MODEL.encode().replace(b"\n", b"  # Gr\xf6\xdfe\n")
    check(write(tmp_path, {"model.py": source}), "--fix", "--unsafe-fixes")
    fixed = (tmp_path / "model.py").read_bytes()
    assert b"use_reentrant" in fixed
    assert fixed.count(b"# Gr\xf6\xdfe\n") == source.count(b"\n")
