import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from support.command_line import EXAMPLE, MODEL, check, spawn, start
from support.projects import write
from trainlint.engine import Checker
from trainlint.engine.caching import codec, stamps, workers
from trainlint.engine.caching.workers import Workers
from trainlint.model import Fact, Node, Reason, Rule, Span, Truth
from trainlint.sources.workspace import Workspace

PROJECT = {**EXAMPLE, "m.py": MODEL}
# Several keep the file's size, which a stamp by time and size alone could miss.
EDITS = [
    *((name, None) for name in (*PROJECT, "trainlint.toml", ".gitignore", "uv.lock", "helper.py")),
    *PROJECT.items(),
    ("ds_config.json", EXAMPLE["ds_config.json"].replace('"stage": 3', '"stage": 2')),
    ("ds_config.json", "{"),
    ("requirements.txt", EXAMPLE["requirements.txt"].replace("0.18.2", "0.19.3")),
    ("uv.lock", '[[package]]\nname = "deepspeed"\nversion = "0.19.3"\n'),
    ("train.py", EXAMPLE["train.py"].replace('"use_reentrant": False', '"use_reentrant":  True')),
    ("train.py", EXAMPLE["train.py"].replace("import torch", "import torch, helper")),
    ("train.sh", EXAMPLE["train.sh"].replace("torchrun", "# trainlint: ignore[TL102]\ntorchrun")),
    ("again.sh", EXAMPLE["train.sh"]),
    ("helper.py", MODEL),
    ("m.py", "\n" + MODEL),
    ("trainlint.toml", 'ignore = ["TL101"]\n'),
    (".gitignore", "m.py\n"),
]


class Counting(Rule):
    code, name = "XX001", "counting"

    def __init__(self):
        self.seen = []

    def check_run(self, run):
        self.seen.append(os.path.basename(run.entry.path))
        return ()

    def check_file(self, file, runs):
        self.seen.append(os.path.basename(file.path))
        return ()


@seed(1)
@settings(max_examples=10, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(EDITS), min_size=1, max_size=4))
def test_cached_equals_uncached_after_any_edit(edits):
    with tempfile.TemporaryDirectory() as scratch:
        root = write(Path(scratch, "project"), PROJECT)
        long_lived = Checker()
        for name, content in [("m.py", MODEL), *edits]:
            if content is None:
                (root / name).unlink(missing_ok=True)
            else:
                (root / name).write_text(content)
            uncached = check(root, "--no-cache")
            assert (check(root), check(root), uncached.err) == (uncached, uncached, "")
            assert long_lived.check([str(root)]) == Checker().check([str(root)])


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("settled", [False, True])
def test_only_what_read_a_changed_file_is_redone(tmp_path, monkeypatch, on_disk, settled):
    if settled:
        monkeypatch.setattr(stamps, "SETTLING_NS", 0)
    other = {"z.sh": EXAMPLE["train.sh"].replace("ds_config", "z"), "z.json": EXAMPLE["ds_config.json"]}
    root = write(tmp_path / "project", {**PROJECT, **other})
    rule = Counting()
    kept = Checker(rules=[rule])

    def redone():
        rule.seen.clear()
        (Checker(rules=[rule], cache=str(tmp_path / "cache")) if on_disk else kept).check([str(root)])
        return set(rule.seen) - {"train.py"}

    assert redone() == {"train.sh", "z.sh", "m.py"}
    assert redone() == set()
    write(root, {"z.json": other["z.json"] + "\n"})
    assert redone() == {"z.sh"}


def test_unsaved_buffer(tmp_path):
    workspace = Workspace()
    checker, paths = Checker(workspace=workspace), [str(write(tmp_path, EXAMPLE))]
    assert checker.check(paths).count("error") == 1
    workspace.overlay[str(tmp_path / "ds_config.json")] = EXAMPLE["ds_config.json"].replace(": 3", ": 2").encode()
    assert checker.check(paths).count("error") == 0
    workspace.overlay.clear()
    assert checker.check(paths).count("error") == 1


def test_warm_run_imports_no_analysis(tmp_path):
    write(tmp_path, PROJECT)
    cold, warm = (spawn(tmp_path, "check", python=["-X", "importtime"]) for _ in range(2))
    imported = {line.rpartition("|")[2].strip() for line in warm.err.splitlines()}
    assert (warm.out, "trainlint.engine.checker" in imported) == (cold.out, True)
    assert not imported & {"libcst", "rich", "jsonschema", "yaml", "trainlint.stacks", "trainlint.engine.pipeline"}


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:40] + data[:39:-1]])
def test_corrupt_cache(tmp_path, damage):
    expected = check(write(tmp_path, PROJECT))
    files = list(Path(f"{tmp_path}-cache").iterdir())
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    assert (check(tmp_path), len(files)) == (expected, 2)


def test_cache_that_cannot_be_written(tmp_path):
    write(tmp_path, PROJECT)
    assert check(tmp_path, TRAINLINT_CACHE_DIR=tmp_path / "m.py" / "cache") == check(tmp_path)


def test_cache_stays_out_of_the_project(tmp_path):
    check(write(tmp_path, PROJECT), TRAINLINT_CACHE_DIR="", XDG_CACHE_HOME="cache", HOME="home")
    assert sorted(os.listdir(tmp_path)) == sorted(PROJECT)


def test_no_cache_writes_nothing(tmp_path):
    check(write(tmp_path, PROJECT), "--no-cache")
    assert not os.path.exists(f"{tmp_path}-cache")
    assert sorted(os.listdir(tmp_path)) == sorted(PROJECT)


def test_concurrent_commands(tmp_path):
    expected = spawn(write(tmp_path, PROJECT), "check").out
    shutil.rmtree(f"{tmp_path}-cache")
    processes = [start(tmp_path, "check") for _ in range(3)]
    assert [process.communicate(timeout=120) for process in processes] == [(expected, "")] * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="workers are forked")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_change_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(workers, "WORTH_FORKING_SECONDS", 0)
    assert len(set(Workers(2).map(lambda _: os.getpid(), range(20), ""))) > 1
    copies = {f"{n}.py": MODEL for n in range(9)} | {f"{n}.sh": EXAMPLE["train.sh"] for n in range(9)}
    paths = [str(write(tmp_path, {**EXAMPLE, **copies}))]
    assert Checker(workers=Workers(2)).check(paths) == Checker().check(paths)


def test_codec_keeps_values_and_sharing_and_refuses_other_objects():
    shared = Node({"a": Node(1.5, Span("/x"))})
    value = (shared, shared, Fact.of(frozenset("ab"), Reason("why")), [Truth.MAYBE, None, b"x", {(1, 2): True}])
    decoded = codec.decode(codec.encode(value))
    assert (decoded, decoded[0] is decoded[1]) == (value, True)
    assert codec.encode([Path("/x")]) is None
    with pytest.raises(TypeError, match="not one of our"):
        codec.decode(pickle.dumps(Path("/x")))
