import subprocess
import sys

import pytest

from support.command_line import EXAMPLE, MODEL
from support.editor import environment
from support.projects import write

FLASH = "from flash_attn import flash_attn_func\n\n\ndef attend(q, k, v):\n    return flash_attn_func(q, k, v)\n"


def flake8(root, *arguments, given=None):
    command = [sys.executable, "-m", "flake8", "--max-line-length=120", "--format=%(path)s:%(row)d:%(col)d %(code)s"]
    result = subprocess.run(
        [*command, *arguments], cwd=root, env=environment(root), input=given, capture_output=True, text=True
    )
    assert result.stderr == ""
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.py": MODEL, "b.py": FLASH, "c.py": "x = 1\n"}, ["./a.py:5:12 TL101", "./b.py:5:12 TL201"]),
        ({"a.py": MODEL[:-1] + "  # noqa: TL101\n", "b.py": FLASH[:-1] + "  # trainlint: ignore[TL201]\n"}, []),
        ({"a.py": MODEL, "trainlint.toml": 'ignore = ["TL101"]'}, []),
        ({"a.py": MODEL, "trainlint.toml": "ignore = ["}, ["./a.py:1:1 TL999"]),
        (EXAMPLE, []),
    ],
    ids=["findings", "comments", "settings", "bad settings", "rules that need a run"],
)
def test_files(tmp_path, files, expected):
    assert flake8(write(tmp_path, files)) == expected


def test_standard_input(tmp_path):
    assert flake8(tmp_path, "--stdin-display-name=model.py", "-", given=MODEL) == ["model.py:5:12 TL101"]
