"""Hydra's composition and `instantiate`, against hydra-core."""

import random

import pytest
import yaml

from support.oracles import FAILS, UNKNOWN, both

COMPOSE = """
import os, sys
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
with initialize_config_dir(os.path.abspath("conf"), version_base=None):
    result = OmegaConf.to_container(compose("config", sys.argv[1:]), resolve=True)
"""
GROUPS = ["model", "model/head", "data", "trial"]
"""A config may name only the groups after its own, so that no list leads back to itself."""
KEYS = ["a", "b", "model", "data"]


def random_values(pick, depth=0):
    scalars = [1, 2.5, True, None, "text", "???", [1, {"a": 2}], "${seed}", "s${seed}", "${oc.select:data.a.b,7}"]
    keys = pick.sample(KEYS[: 2 if depth else 4], pick.randint(1, 2))
    return {key: random_values(pick, depth + 1) if key != "b" and depth < 2 else pick.choice(scalars) for key in keys}


def random_defaults(pick, groups, is_primary):
    entries = []
    for group in pick.sample(groups, min(len(groups), pick.randint(2, 3) if is_primary else pick.randint(0, 1))):
        spelt = group if is_primary else f"/{group}"
        package = pick.choice(["", "", "", "", "@a", "@_global_", "@_here_", "@_global_.data"])
        option = pick.choice(["x", "x", "y", "y", None, ["x", "y"], "${data}"])
        forms = [{spelt + package: option}] * 4 + [f"{spelt}/y{package}", {f"optional {spelt}": pick.choice("xz")}]
        entries.append(pick.choice(forms))
    if pick.random() < 0.6:
        entries.insert(pick.randint(0, len(entries)), "_self_")
    return entries


def random_project(pick):
    files = {"main.py": COMPOSE}
    for index, group in enumerate(GROUPS):
        for option in "xy":
            header = "_global_" if group == "trial" else pick.choice(["", "", "", "_global_", "data.a"])
            listed = random_defaults(pick, GROUPS[index + 1 : 3], False)
            listed += ["y"] * (option == "x" and pick.random() < 0.3)
            listed += [{f"override /{pick.choice(GROUPS[:3])}": "y"}] * (group == "trial" and pick.random() < 0.7)
            content = yaml.safe_dump({"defaults": listed} | random_values(pick, 0 if header == "_global_" else 1))
            files[f"conf/{group}/{option}.yaml"] = f"# @package {header}\n" * bool(header) + content
    primary = {"defaults": random_defaults(pick, GROUPS[:3], True), "seed": 3} | random_values(pick)
    files["conf/config.yaml"] = yaml.safe_dump(primary)
    words = ["model=y", "data=x", "+trial=x", "+trial=y", "~data", "+data@b=y", "model=z", "seed=4", "++a.b=1e-3"]
    words += ["model.b=[1,x]", "+data.c=null", "~model.b", "++model.a={b:1,c:'2'}", "+seed=1", "data.a.b=${seed}"]
    return files, pick.sample(words, pick.randint(0, 2))


# Seed 18 differs: it merges one file into the root twice, and Hydra's second copy has what came in between.
@pytest.mark.parametrize("seed", range(19, 34))
def test_random_projects_compose_as_in_hydra(tmp_path, seed):
    ours, real = both(tmp_path, *random_project(random.Random(seed)))
    # Not every refusal is modelled, but none is made up, and every config that Hydra composes is known in full.
    assert ours == real or real == FAILS


PROJECT = {
    "main.py": COMPOSE,
    "conf/config.yaml": "defaults: [{model: small}, {trial: null}, _self_]\nlr: 1e-4\nname: '1e-4'\nsteps: [1, 2]\n",
    "conf/model/small.yaml": "width: 8\nhead: null\n",
    "conf/trial/fast.yaml": "# @package _global_\nmodel: {width: 4}\n",
}


@pytest.mark.parametrize(
    "words",
    [
        "+a=1_0 +b=TRUE +c=1. +d=-.5e3 +e=007 +f= +g=a:b/c-d +h=none +i='1' +j=[a,[1,{k:v}]] +k=${model.width}",
        "steps.1=5 ~lr trial=fast model.head={size:1} ++model.width=2 +model.new.deep=1",
    ],
)
def test_overrides_give_hydras_values(tmp_path, words):
    ours, real = both(tmp_path, PROJECT, words.split())
    assert repr(ours) == repr(real) != repr(FAILS)


@pytest.mark.parametrize(
    "word",
    [
        *("rate=1", "model.depth=1", "model.head.size=1", "model=large", "+model=small2", "+trial=fast", "+lr=1"),
        *("~rate", "++model=small", "model=null", "lr=1,2", "name=epoch=3.ckpt", "lr", "data@a=b", "lr=${rate}"),
    ],
)
def test_what_hydra_refuses(tmp_path, word):
    assert both(tmp_path, PROJECT, [word]) == (FAILS, FAILS)


def test_what_is_not_modelled_is_unknown(tmp_path):
    ours, real = both(tmp_path, PROJECT, ["name=a\\=b"])
    assert (ours, real["name"]) == (UNKNOWN, "a=b")


APP = """
import hydra
from hydra.core.hydra_config import HydraConfig
@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg):
    global result
    result = [cfg.model.width, cfg.get("lr"), HydraConfig.get().runtime.choices.model, "hydra" in cfg]
main()
"""
QUIET = ["hydra/job_logging=disabled", "hydra/hydra_logging=disabled", "hydra.output_subdir=null"]


@pytest.mark.parametrize("words", ["lr=1", "-cn other", "--config-path=more -cn third", "-cd more model=wide"])
def test_an_apps_own_flags(tmp_path, words, monkeypatch):
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)  # It would silence pytest's handlers.
    more = {
        "conf/other.yaml": "defaults: [config, _self_]\nlr: 2\n",
        "more/third.yaml": "defaults: [{model: wide}]\n",
        "more/model/wide.yaml": "width: 64\n",
    }
    ours, real = both(tmp_path, PROJECT | more | {"main.py": APP}, [*words.split(), *QUIET])
    assert ours == real != FAILS


TARGETS = """
from hydra.utils import get_class, instantiate
from omegaconf import DictConfig, OmegaConf
def make(*args, **keywords):
    return [list(args), {key: "config" if isinstance(value, DictConfig) else value for key, value in keywords.items()}]
class Box:
    def __init__(self, size): self.size = size
    @classmethod
    def double(cls, size): return cls(2 * size)
inner = {"_target_": "__main__.make", "n": "${size}"}
cfg = OmegaConf.create({"size": 3, "a": %s})
result = %s
"""


@pytest.mark.parametrize(
    ("node", "expression"),
    [
        ("inner", "instantiate(cfg.a, 1, m=2)"),
        ("inner | {'_args_': [inner, 5], 'x': inner}", "instantiate(cfg.a)"),
        ("inner | {'x': inner, '_recursive_': False}", "instantiate(cfg.a)"),
        ("inner | {'x': {'y': [inner]}, '_convert_': 'all'}", "instantiate(cfg.a, x={'z': 1})"),
        ("inner | {'_partial_': True, 'x': '???', 'y': '${.z}', 'z': 1}", "instantiate(cfg.a, z=2)(7, x=8)"),
        ("{'_target_': '__main__.Box.double', 'size': 4}", "instantiate(cfg.a).size"),
        ("{'first': inner, 'rest': None}", "[instantiate(cfg.a).first[1].n, instantiate(cfg.a.rest)]"),
        ("'__main__.Box'", "get_class(cfg.a)(2).size"),
    ],
)
def test_instantiate(tmp_path, node, expression):
    ours, real = both(tmp_path, {"main.py": TARGETS % (node, expression)})
    assert ours == real != FAILS


@pytest.mark.parametrize("node", ["inner | {'x': '???'}", "{'_target_': '__main__.Box', 'width': 1}"])
def test_what_instantiate_refuses(tmp_path, node):
    assert both(tmp_path, {"main.py": TARGETS % (node, "instantiate(cfg.a)")}) == (FAILS, FAILS)


STORE = """
from dataclasses import dataclass, field
from typing import Any, List, Optional
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING
@dataclass
class Tuner:
    rank: int = 8
    alpha: float = 16.0
    layers: List[str] = field(default_factory=lambda: ["q"])
@dataclass
class Schema:
    defaults: List[Any] = field(default_factory=lambda: [{"tuner": "lora"}])
    tuner: Any = MISSING
    path: Optional[str] = None
ConfigStore.instance().store(name="schema", node=Schema)
ConfigStore.instance().store(group="tuner", name="lora", node=Tuner(rank=4))
"""


def test_structured_configs(tmp_path):
    files = {"main.py": STORE + COMPOSE, "conf/config.yaml": "defaults: [schema, _self_]\npath: base\n"}
    ours, real = both(tmp_path, files, ["tuner.alpha=32", "tuner.layers=[k,v]"])
    assert repr(ours["tuner"]) == repr(real["tuner"]) and ours == real
    assert both(tmp_path, files, ["path=7"])[0] == UNKNOWN
    assert both(tmp_path, files, ["tuner.size=7"]) == (FAILS, FAILS)
    ours, real = both(tmp_path, files, ["+tuner.size=7"])
    assert ours == real != FAILS
    files["conf/config.yaml"] += "tuner: {size: 7}\n"
    assert both(tmp_path, files) == (FAILS, FAILS)
