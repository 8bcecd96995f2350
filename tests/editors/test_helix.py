"""Drives Helix, which has no headless mode, inside a private tmux."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.command_line import EXAMPLE, REPOSITORY
from support.editor import environment, tool
from support.projects import case, edited, read, write

PATIENCE_SECONDS = 120
SCRIPT = edited(EXAMPLE, "train.py", "    model.gradient_", '    print("检查点 🚀"); model.gradient_')
SCRIPT_FIX = ("train.py", "False})", "True})")
YAML_FIX = ("config.yaml", "use_reentrant: false", "use_reentrant: true")


class Terminal:
    def __init__(self, folder, variables):
        self._folder, self._variables = folder, variables

    def tmux(self, *arguments, check=True):
        # A relative name, since a socket's path may be only about 100 bytes long.
        command = [tool("tmux"), "-u", "-f", "/dev/null", "-S", "socket", *arguments]
        options = {"cwd": self._folder, "env": self._variables, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        return subprocess.run(command, check=check, **options).stdout

    def press(self, *keys, until):
        self.tmux("send-keys", *keys)
        self.wait_for(until)

    def wait_for(self, text, shown=True):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (text in (screen := self.tmux("capture-pane", "-p"))) != shown:
            assert time.monotonic() < deadline, screen
            time.sleep(0.1)


@pytest.mark.parametrize(
    ("files", "name", "marked", "fix"),
    [
        (SCRIPT, "train.py", "False})", SCRIPT_FIX),
        (SCRIPT, "ds_config.json", "3,", SCRIPT_FIX),
        (SCRIPT, "train.sh", "ds_config.json", SCRIPT_FIX),
        (case("axolotl-lora-zero3"), "config.yaml", "false\nearly", YAML_FIX),
    ],
    ids=["python", "json", "shell", "yaml"],
)
def test_helix_shows_a_finding_and_its_hover_and_applies_its_fix(tmp_path, files, name, marked, fix):
    helix, project = tool("hx"), write(tmp_path / "project", files)
    write(tmp_path, {"helix/languages.toml": (REPOSITORY / "editors" / "helix" / "languages.toml").read_bytes()})
    # Alone on PATH, so that no other server's actions come first in the menu.
    (tmp_path / "trainlint").symlink_to(Path(sys.executable).with_name("trainlint"))
    terminal = Terminal(
        tmp_path, environment(project, PATH=tmp_path, XDG_CONFIG_HOME=tmp_path, XDG_CACHE_HOME=tmp_path)
    )
    above = files[name][: files[name].index(marked)].split("\n")
    place = f"{name}:{len(above)}:{len(above[-1]) + 1}"
    terminal.tmux("new-session", "-d", "-x", "200", "-y", "50", "-c", project, helix, place)
    try:
        terminal.wait_for("(TL102)")
        terminal.press("Space", "k", until="in the run at")
        terminal.tmux("send-keys", "C-c")
        terminal.wait_for("in the run at", shown=False)
        terminal.press("Space", "a", until="TL102: set `use_reentrant` to true")
        terminal.tmux("send-keys", "Enter")
        terminal.wait_for("TL102", shown=False)
        terminal.press(":write-all", "Enter", until="written")
    finally:
        terminal.tmux("kill-server", check=False)
    assert read(project) == edited(files, *fix)
