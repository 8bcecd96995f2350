"""Fire's and jsonargparse's reading of a command, against the real packages."""

import shlex

import pytest

from support.oracles import FAILS, both

PROGRAM = """
import fire
def keep(*values):
    global result
    result = list(values)
def train(path, /, stage=2, use_flash=False, *, notes=None): keep(path, stage, use_flash, notes)
def anything(first=0, *rest, **more): keep(first, rest, more)
class Job:
    def __init__(self, size=1): self.size = size
    def run_it(self, steps=2): keep(self.size, steps)
%s
"""


def run(folder, start, command):
    return both(folder, {"main.py": PROGRAM % start}, shlex.split(command))


@pytest.mark.parametrize(
    ("component", "command"),
    [
        ("train", "base 3 --use-flash"),
        ("train", "--use_flash false --path=a/b-1 -s 1e-4 --notes"),
        ("train", "--nouse_flash --path 007 --notes '[q, {k: None}]' --stage -1"),
        ("train", "--use_flash base --path \"'1'\" --notes q,v -- --verbose"),
        ("anything", "1 2 x --a.b-c=3 --nod --e"),
        ("Job", "--size 4 run-it 5"),
        ("Job", "run_it --steps 3 --size=6"),
        ("Job(7)", "run_it"),
        ("{'go': train}", "go base"),
        ("", "train base --stage 1"),
    ],
)
def test_fire_binds_the_words(tmp_path, component, command):
    ours, real = run(tmp_path, f"fire.Fire({component})", command)
    assert repr(ours) == repr(real) != repr(FAILS)


@pytest.mark.parametrize("command", ["--stage 3", "base --stages 3", "base 1 True more"])
def test_what_fire_refuses(tmp_path, command):
    assert run(tmp_path, "fire.Fire(train)", command) == (FAILS, FAILS)


def test_jsonargparse_binds_the_flags(tmp_path):
    start = "from jsonargparse import CLI\ndef main(stage: int = 2, flash: bool = True): keep(stage, flash)\nCLI(main)"
    assert run(tmp_path, start, "--stage=3 --flash false") == ([3, False], [3, False])
