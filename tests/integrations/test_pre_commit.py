import shutil
import subprocess
import sys

import pytest

from support.command_line import EXAMPLE, REPOSITORY, check
from support.editor import environment, tool
from support.projects import edited, write


def git(root, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run([tool("git"), *identity, *arguments], cwd=root, env=environment(root), check=True)


def committed(root):
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        git(root, *arguments)
    return root


def hook_repository(root):
    """The working tree's package, since pre-commit installs only what is committed."""
    for name in ("analyzer", "rules"):
        shutil.copytree(REPOSITORY / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".pre-commit-hooks.yaml"):
        shutil.copy(REPOSITORY / name, root)
    return committed(root)


def try_repo(project, hooks, staged):
    git(write(project, staged), "add", ".")
    command = [sys.executable, "-m", "pre_commit", "try-repo", hooks, "--verbose"]
    variables = environment(project, PRE_COMMIT_HOME=f"{project}-pre-commit")
    return subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True, timeout=900)


@pytest.mark.installs
def test_a_change_to_the_json_alone_fails_and_an_unrelated_one_passes(tmp_path):
    hooks = hook_repository(tmp_path / "hooks")
    project = committed(write(tmp_path / "project", edited(EXAMPLE, "ds_config.json", '"stage": 3', '"stage": 2')))

    result = try_repo(project, hooks, {"ds_config.json": EXAMPLE["ds_config.json"]})
    assert result.returncode == 1, result.stdout
    assert "error[TL102]" in result.stdout and "train.py:13" in result.stdout

    git(project, "commit", "-qm", "Keep the fault")
    result = try_repo(project, hooks, {"README.md": "Notes\n", "package.json": "{}\n"})
    assert result.returncode == 0, result.stdout
    assert "Passed" in result.stdout


def test_a_deleted_config_fails_the_hook(tmp_path):
    git(committed(write(tmp_path, EXAMPLE)), "rm", "-q", "ds_config.json")
    assert check(tmp_path, "--affected").codes == []
    assert check(tmp_path, "--affected", PRE_COMMIT=1).codes == ["TL301"]
