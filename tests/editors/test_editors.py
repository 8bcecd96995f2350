import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import trainlint
from support.command_line import EXAMPLE, REPOSITORY
from support.editor import environment, tool
from support.projects import edited, write

EDITORS = REPOSITORY / "editors"


def test_neovim_shows_a_finding_in_three_files_and_applies_its_fix(tmp_path):
    files = edited(EXAMPLE, "train.py", "    model.gradient_", '    print("检查点 🚀"); model.gradient_')
    project = write(tmp_path / "project", files)
    config = write(tmp_path / "config", {"lsp/trainlint.lua": (EDITORS / "neovim" / "trainlint.lua").read_bytes()})
    command = [tool("nvim"), "--clean", "--headless", "-n", "-l", Path(__file__).with_name("session.lua"), config]
    variables = environment(project, XDG_STATE_HOME=tmp_path / "state")
    session = subprocess.run(command, cwd=project, env=variables, stdout=subprocess.PIPE, check=True, timeout=600)
    assert json.loads(session.stdout) == {
        "json": ["TL102", "3"],
        "shell": ["TL102", "ds_config.json"],
        "python": ["TL102", "False"],
    }
    assert (project / "train.py").read_text() == files["train.py"].replace("False})", "True})")


def test_the_vs_code_extension_passes_its_tests_and_builds_a_package(tmp_path):
    npm, modules = tool("npm"), EDITORS / "vscode" / "node_modules"
    if not modules.is_dir():
        pytest.skip("the extension's build tools are not installed; see scripts/editor-tools")
    copy = shutil.copytree(
        modules.parent, tmp_path / "vscode", ignore=shutil.ignore_patterns(modules.name, "dist", "*.vsix")
    )
    (copy / modules.name).symlink_to(modules)
    for script in ("test", "package"):
        subprocess.run([npm, "run", script], cwd=copy, check=True, timeout=600)
    with zipfile.ZipFile(copy / "trainlint.vsix") as package:
        manifest = json.loads(package.read("extension/package.json"))
        assert f"extension/{manifest['main']}" in package.namelist()
    assert manifest["version"] == trainlint.__version__
