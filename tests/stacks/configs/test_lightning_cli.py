"""What LightningCLI builds from configs and flags, against the real class."""

import ast
import json
import shlex
import subprocess

import pytest

from support import cpu_stack
from support.oracles import FAILS, UNKNOWN
from support.projects import lint
from trainlint.script import statements
from trainlint.script.convert import NotPlain, to_plain

MAIN = """
import os
from typing import Callable, List, Optional
import lightning as L
from lightning.pytorch.cli import LightningCLI
class Head:
    def __init__(self, size: int = 1, bias: bool = True): self.seen = [size, bias]
class Wide(Head):
    def __init__(self, size: int = 9): self.seen = [size]
class Deep(Head):
    def __init__(self, depth: int): self.seen = [depth]
class Model(L.LightningModule):
    def __init__(
        self, path: str, rate: float = 0.5, flash: bool = False, names: Optional[List[str]] = None,
        head: Optional[Head] = None, make: Optional[Callable[[int], Head]] = None, width: int = 0,
    ):
        super().__init__()
        self.save_hyperparameters()
        self.seen = [path, self.hparams.rate, flash, names, head and head.seen, make and make(4).seen, width]
class Data(L.LightningDataModule):
    def __init__(self, length: int = 8): super().__init__()
class Cli(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--tag", default="none")
        %s
    def fit(self, model, **more):
        result = [*model.seen, self.trainer.world_size, self.config.fit.tag]
        result
        self.result = result
        if not os.environ.get('ONLY_BUILD'): self.trainer.fit(model)
cli = Cli(%s, save_config_callback=None, seed_everything_default=False, trainer_defaults={"devices": 1})
"""
FILES = {
    "requirements.txt": "lightning==2.5.5\n",
    "a.yaml": "trainer: {devices: 2}\nmodel: {path: a, rate: 1e-4, names: [q], head: {class_path: main.Head}}\n",
    "b.yaml": "trainer.num_nodes: 2\nmodel:\n  flash: true\n  head: {init_args: {size: 3}}\n",
    "model.yaml": "path: own\nrate: 2\n",
    "outer.yaml": "fit: {model: {path: outer}, tag: t}\n",
    "class.yaml": "model: {class_path: main.Model, init_args: {path: c}}\n",
    "refers.yaml": "data: {length: 5}\nmodel:\n  path: r\n  width: ${data.length}\n",
    "short.yaml": "model: {path: s, fla: true}\n",
    "old.yaml": "model: {path: s}\ntrainer: {gpus: 1}\n",
}
PLAIN, BY_CLASS = ("", "Model, Data"), ("", "datamodule_class=Data")
LINKED = ("parser.link_arguments('data.length', 'model.width')", "Model, Data")
LINKED_INSIDE = ("parser.link_arguments('data.length', 'model.head.init_args.depth')", "Model, Data")
DEFAULTED = ("parser.set_defaults({'model.path': 'd', 'trainer.devices': 3})", "Model, Data")
FROM_FILE = ("", "Model, Data, parser_kwargs={'fit': {'default_config_files': ['a.yaml']}}")
INTERPOLATED = ("", "Model, Data, parser_kwargs={'parser_mode': 'omegaconf'}")
BUILT = [
    (PLAIN, "fit -c a.yaml"),
    (PLAIN, "fit --config=a.yaml --config b.yaml --tag x"),
    (PLAIN, "fit --model.rate 3 -c a.yaml --model.flash=yes --trainer.num_n 3 --model.pa b"),
    (PLAIN, "fit --model model.yaml --model.names '[k, v]'"),
    (PLAIN, "fit -c a.yaml --model.head.size 2 --model.head.init_args.bias false"),
    (PLAIN, "fit -c a.yaml --model.head main.Wide --model.head.size 5 --model.names null"),
    (PLAIN, "fit --model.path p --model.make main.Head --model.make.bias false"),
    (PLAIN, "-c outer.yaml fit --model.width 2"),
    (BY_CLASS, "fit -c class.yaml --model.init_args.rate 0.25 --model.flash true"),
    (BY_CLASS, "fit --model Model --model.path m"),
    (LINKED, "fit --model.path p --data.length 6"),
    (LINKED_INSIDE, "fit -c a.yaml --data.length 6"),
    (LINKED_INSIDE, "fit --model.path p --model.head main.Deep --data.length 6"),
    (LINKED_INSIDE, "fit --model.path p --data.length 6"),
    (DEFAULTED, "fit"),
    (FROM_FILE, "fit --model.path later"),
    (INTERPOLATED, "fit -c refers.yaml --data.length 7"),
]
REFUSED = [
    (PLAIN, "fit"),
    (PLAIN, "fit -c a.yaml --model.size 1"),
    (PLAIN, "fit -c a.yaml --trainer.epochs 1"),
    (PLAIN, "fit -c short.yaml"),
    (PLAIN, "fit -c old.yaml"),
    (PLAIN, "fit -c absent.yaml"),
    (BY_CLASS, "fit --model main.Models --model.path m"),
]
RUNNER = """
import importlib, json, os, sys
found, os.environ['ONLY_BUILD'] = [], '1'
for folder, words in json.load(sys.stdin):
    os.chdir(folder)
    sys.argv, sys.path[0] = ["main.py", *words], folder
    sys.modules.pop("main", None)
    try:
        found.append(importlib.import_module("main").cli.result)
    except (Exception, SystemExit):
        found.append(None)
print(json.dumps(found))
"""


def followed(folder, program, command):
    found = []

    def note(ev, node, frame):
        value = ev.evaluate(node.value, frame)
        if isinstance(node.value, ast.Name) and not ev.cautious:
            try:
                found.append(to_plain(value))
            except NotPlain:
                found.append(UNKNOWN)

    files = {"main.py": MAIN % program, "train.py": "import main\n", "run.sh": f"python train.py {command}\n"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(statements.HANDLERS, ast.Expr, note)
        findings = lint(folder, FILES | files)
    return FAILS if any(one.severity == "error" for one in findings) else found[0]


@pytest.mark.stack
def test_the_real_class_agrees(tmp_path):
    cases, env = BUILT + REFUSED, cpu_stack.with_lightning()
    ours = [followed(tmp_path / str(index), *case) for index, case in enumerate(cases)]
    jobs = json.dumps([(str(tmp_path / str(index)), shlex.split(case[1])) for index, case in enumerate(cases)])
    said = subprocess.check_output([cpu_stack.python(), "-c", RUNNER], input=jobs, text=True, env=env)
    real = [one or FAILS for one in json.loads(said.splitlines()[-1])]
    assert [one == FAILS for one in real] == [case in REFUSED for case in cases]
    assert [row for row in zip(cases, ours, real, strict=True) if repr(row[1]) != repr(row[2])] == []
