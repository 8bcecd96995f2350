"""Weights and data sets cost a check nothing, even where the run names them."""

import builtins

from support.command_line import EXAMPLE, check
from support.projects import edited, write
from trainlint.sources.discovery import MAX_LOOKALIKES


def test_data_and_weights_are_not_opened(tmp_path, monkeypatch):
    files = edited(EXAMPLE, "train.py", "def main", "import json\nrows = json.load(open('train.json'))\ndef main")
    files = edited(files, "train.sh", "torchrun", "rows=$(cat train.json)\ntorchrun")
    write(tmp_path, files | {f"data/{number}.json": "{}" for number in range(MAX_LOOKALIKES + 1)})
    for name in ("train.json", "model.safetensors"):
        with open(tmp_path / name, "wb") as sparse:
            sparse.truncate(5 * 10**9)
    opened, real = set(), open
    monkeypatch.setattr(builtins, "open", lambda path, *a, **k: opened.add(str(path)) or real(path, *a, **k))
    assert check(tmp_path).codes == ["TL102"]
    assert {path.removeprefix(f"{tmp_path}/") for path in opened if path.startswith(f"{tmp_path}/")} == set(EXAMPLE)
