import os
import subprocess
import sys

import pytest

from support.command_line import check
from support.projects import write
from trainlint.model import Cause
from trainlint.sources import discovery
from trainlint.sources.config_limits import MAX_CONFIG_BYTES
from trainlint.sources.discovery import discover, kind_of, project_root
from trainlint.sources.ignores import matches
from trainlint.sources.workspace import Workspace


def found(root, *paths, exclude=(), overlay=None):
    files, passed = discover([str(root / path) for path in paths or ["."]], Workspace(overlay), exclude, str(root))
    problems = [f"{os.path.relpath(problem.span.path, root)}: {problem.reason}" for problem in passed]
    return sorted(os.path.relpath(path, root) for path in files) + problems


def empty(*names):
    return dict.fromkeys(names, "")


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("train.py", "", "python"),
        ("训练 1.ipynb", "", "notebook"),
        ("job.sbatch", "", "shell"),
        ("run", "#!/usr/bin/env bash\n", "shell"),
        ("submit", "#SBATCH -N 2\n", "shell"),
        ("Makefile", "", "makefile"),
        ("rules.mk", "", "makefile"),
        ("ds.JSON", "", "config"),
        ("tool", "#!/usr/bin/fish\n", None),
        ("._train.py", "", None),
        ("data.jsonl", "", None),
    ],
)
def test_kinds(tmp_path, name, content, kind):
    write(tmp_path, {name: content})
    assert kind_of(str(tmp_path / name)) == kind
    assert found(tmp_path) == ([name] if kind else [])


def test_gitignore_applies_without_a_repository(tmp_path):
    ignores = {".gitignore": "out/\n*.json\n!ds.json\n/top.py\n[\n!\n\\", "sub/.gitignore": "!keep.json\nlocal.py\n"}
    files = empty("out/a.py", "a.json", "ds.json", "top.py", "local.py", "sub/top.py", "sub/local.py", "sub/keep.json")
    write(tmp_path, ignores | files | empty("sub/b.json"))
    assert found(tmp_path) == ["ds.json", "local.py", "sub/keep.json", "sub/top.py"]
    assert found(tmp_path, "sub") == ["sub/keep.json", "sub/top.py"]
    assert found(tmp_path, "out", "a.json") == ["a.json", "out/a.py"]


@pytest.mark.parametrize(
    "pattern", ["old", "old/", "src/old", "./src/old", "src/old/*.py", "**/old", "b.py", "**/o*/**"]
)
def test_exclude(tmp_path, pattern):
    write(tmp_path, empty("src/a.py", "src/old/b.py"))
    assert found(tmp_path, exclude=[pattern]) == ["src/a.py"]
    assert found(tmp_path, "src/old/b.py", exclude=[pattern]) == ["src/old/b.py"]


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("a/**/b/**/c.py", ["a/b/yc.py", "a/xb/c.py"]),
        ("a/[bx]", ["a/xb/c.py"]),
        ("{root}/a/x*", ["a/b/c.py", "a/b/yc.py"]),
    ],
)
def test_wildcards_are_those_of_the_pattern_and_never_of_the_root(tmp_path, pattern, left):
    root, names = tmp_path / "sweep[1]", ["a/b/c.py", "a/b/yc.py", "a/x/b/y/c.py", "a/xb/c.py"]
    write(root, empty(*names))
    patterns = [pattern.format(root=root)]
    assert found(root, exclude=patterns) == left
    assert [name for name in names if not matches(str(root / name), patterns, str(root))] == left


def test_an_excluded_folder_is_searched_when_named(tmp_path):
    write(tmp_path, empty("src/old/b.py", "src/old/c.py"))
    assert found(tmp_path, "src/old", exclude=["src/old", "c.py"]) == ["src/old/b.py"]


def test_environments_caches_and_outputs_are_skipped_unless_named(tmp_path):
    folders = ["env", "mamba", "node_modules", "lib/site-packages/x", ".mypy_cache", "out/checkpoint-500"]
    write(tmp_path, empty("a.py", "env/pyvenv.cfg", "mamba/conda-meta/x", *(f"{folder}/b.py" for folder in folders)))
    assert found(tmp_path) == ["a.py"]
    assert found(tmp_path, "lib/site-packages/x") == ["lib/site-packages/x/b.py"]


def test_links_and_special_files(tmp_path):
    write(tmp_path, empty("blobs/1f.bin"))
    (tmp_path / "modeling.py").symlink_to("blobs/1f.bin")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "self.py").symlink_to("self.py")
    os.mkfifo(tmp_path / "pipe.py")
    os.mkfifo(tmp_path / "pipe")
    assert found(tmp_path) == ["modeling.py", "self.py: this link leads to no file"]
    assert found(tmp_path, "pipe.py", "gone") == ["pipe.py: not a regular file", "gone: no such file or directory"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any folder")
def test_an_unreadable_folder_is_reported(tmp_path):
    write(tmp_path, empty("a.py", "private/b.py"))
    (tmp_path / "private").chmod(0)
    try:
        assert found(tmp_path) == ["a.py", "private: permission denied"]
    finally:
        (tmp_path / "private").chmod(0o700)


def test_unsaved_files(tmp_path):
    overlay = {str(tmp_path / "new.py"): b"", str(tmp_path / "run"): b"#!/bin/sh\n"}
    assert found(tmp_path, overlay=overlay) == ["new.py", "run"]


def test_a_large_json_file_is_found_only_when_named(tmp_path):
    with open(tmp_path / "data.json", "wb") as file:
        file.truncate(MAX_CONFIG_BYTES + 1)
    assert (found(tmp_path), found(tmp_path, "data.json")) == ([], ["data.json"])


def test_a_large_config_is_kept_so_that_it_is_reported(tmp_path):
    padding = "#" * (MAX_CONFIG_BYTES + 1)
    write(tmp_path, {"a.json": '{"zero_optimization": {}}' + padding, "b.yaml": padding, "c.json": "[{}]" + padding})
    assert [problem["path"] for problem in check(tmp_path).json["unchecked"]] == ["a.json", "b.yaml"]


def listed(root):
    """The files found, and the places that are listed as past a limit."""
    _, problems = discover([str(root)], Workspace(), (), str(root))
    assert all(problem.cause in (Cause.LIMIT, Cause.NOT_FOLLOWED) for problem in problems)
    return [name for name in found(root) if ": " not in name], [os.path.relpath(p.span.path, root) for p in problems]


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(discovery, "MAX_LOOKALIKES", 25)
    monkeypatch.setattr(discovery, "BARREN_LIMITS", ((3, 20),))


JOB = "#!/bin/bash\n#SBATCH -N 1\ntorchrun train.py\n"


@pytest.mark.parametrize(("series", "passed"), [("{}.json", ["exp/0.json"]), ("slurm-{}.out", []), ("{}.jpg", [])])
def test_code_and_configs_are_found_among_data(tmp_path, low_limits, series, passed):
    wanted = {"exp/job": JOB, "exp/stage3.json": "", "exp/train.py": ""}
    write(tmp_path, wanted | empty(*(f"exp/{series.format(number)}" for number in range(60))))
    assert listed(tmp_path) == (list(wanted), passed)


def test_data_sets_are_listed_unless_they_are_ignored(tmp_path, low_limits):
    write(tmp_path, empty(*(f"{split}/{row}.json" for split in ("test", "train") for row in range(30))))
    assert listed(tmp_path) == ([], ["test/0.json", "train/0.json"])
    assert listed(write(tmp_path, {".gitignore": "*.json"})) == ([], [])


@pytest.mark.parametrize("folder", ["", "data/"])
def test_a_sharded_data_set_is_left_early(tmp_path, low_limits, folder):
    rows = (f"{folder}s{shard}/{row}.png" for shard in range(9) for row in range(8))
    write(tmp_path, empty(f"{folder}tools/a.py", *rows))
    assert listed(tmp_path) == ([f"{folder}tools/a.py"], [f"{folder}s3"])


def test_many_folders_of_code_are_all_read(tmp_path, low_limits):
    write(tmp_path, empty(*(f"models/{number}/{name}.py" for number in range(50) for name in "ab")))
    assert len(found(tmp_path)) == 100


@pytest.mark.parametrize("name", ["job.batch", "job.txt", "job.a100", "finetune-7b", "llama3.1_sft"])
@pytest.mark.parametrize("text", [JOB, "\n# A job\n\n#PBS -l nodes=1\n", "#$ -cwd\r\n"])
def test_a_job_script_is_found_by_its_content(tmp_path, name, text):
    assert listed(write(tmp_path, {name: text})) == ([name], [])


@pytest.mark.parametrize(
    ("name", "text", "is_listed"),
    [
        *((name, JOB, False) for name in ("slurm-1.out", "job.o123", "README", "run.sh.bak", "run.sh~", "job.j2")),
        *((name, JOB, True) for name in ("run.sh.v1", "log.txt", "logs/job", "job_4811203.txt")),
        ("result.txt", f"{JOB}+ torchrun train.py\n", True),
        ("usage.txt", "Submit this:\n#!/bin/bash\n#SBATCH -N 1\n", False),
        ("job.csh", "#!/bin/csh\n#PBS -l nodes=1\n", False),
    ],
)
def test_a_file_that_only_holds_a_script_is_no_run_unless_named(tmp_path, name, text, is_listed):
    assert listed(write(tmp_path, {name: text})) == ([], [name] * is_listed)
    assert found(tmp_path, name) == [name] * text.startswith(JOB)


@pytest.mark.parametrize("name", ["job", "job.cmd", "justfile"])
def test_a_launch_in_a_file_of_no_known_kind_is_listed_and_is_checked_when_named(tmp_path, name):
    write(tmp_path, {name: "cd work\n  A=1 torchrun train.py\n", "requirements.txt": "deepspeed >=0.16\n"})
    assert (listed(tmp_path), found(tmp_path, name)) == (([], [name]), [name])


def test_a_job_script_saved_as_utf16_is_found(tmp_path):
    assert found(write(tmp_path, {"job.run": JOB.encode("utf-16")})) == ["job.run"]


def test_links_to_code_elsewhere_and_ignore_files_past_a_limit_are_listed(tmp_path):
    write(tmp_path, empty("p/src/a.py", "p/.git/HEAD", "shared/b.py", "data/c.json") | {"p/.gitignore": "*a" * 9})
    for name in ("p/src", "shared", "data"):
        (tmp_path / "p" / f"to-{name[-3:]}").symlink_to(tmp_path / name)
    assert listed(tmp_path / "p") == (["src/a.py"], [".gitignore", "to-red"])


def test_without_a_gitignore_no_program_or_parser_is_loaded(tmp_path):
    write(tmp_path, {"a.py": "", ".git/config": "[core]\nfsmonitor = touch ran\n", ".git/info/exclude": "# none\n"})
    script = (
        "import os, sys; from trainlint.sources.discovery import *;"
        "found, _ = discover(['.'], Workspace(), [], os.getcwd());"
        "print(len(found), {'pathspec', 'subprocess'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "1 set()\n"


@pytest.mark.parametrize(
    ("marks", "working", "root"),
    [
        ((".git/HEAD", "a/pyproject.toml"), "a/b", "."),
        ((".git/HEAD", "a/trainlint.toml"), ".", "a"),
        (("a/requirements.txt",), "a/b", "a"),
        (("a/b/requirements.txt",), "a", "a"),
        ((), "elsewhere", "a/b"),
    ],
)
def test_project_root(tmp_path, monkeypatch, marks, working, root):
    write(tmp_path, empty("a/b/train.py", "elsewhere/x", *marks))
    monkeypatch.chdir(tmp_path / working)
    assert project_root(str(tmp_path / "a/b/train.py")) == str(tmp_path / root)
