"""OmegaConf's containers, functions and resolvers, against the real package."""

import pytest

from support.oracles import FAILS, UNKNOWN, both

CONFIG = """
size: 3
rate: 1e-4
late: ???
broken: ${nowhere}
names: [a, "${size}", {up: "${...size}"}]
block: {own: "${.size}", size: 5, outer: "${..size}", text: "n${size}-${names[0]}-${flag}", first: "${names.0}"}
alias: ${block}
flag: true
key: size
nested: ${block.${key}}
env: ["${oc.env:NOT_SET_ANYWHERE,8}", "${oc.env:NOT_SET_ANYWHERE, null}", "${oc.decode:${oc.env:NOT_SET_ANYWHERE,8}}"]
chosen: ["${oc.select:late,1}", "${oc.select:block.size,1}", "${oc.select:none}", "${oc.decode:'[1, a]'}"]
listed: ${oc.dict.keys:block}
"""
START = """
import copy
from dataclasses import dataclass
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
cfg = OmegaConf.load("c.yaml")
def plain(config): return OmegaConf.to_container(config, resolve=True)
@dataclass
class Schema:
    size: float = 1.0
    twice: str = "x"
"""
REGISTER = "OmegaConf.register_new_resolver('up', "


def run(folder, source, words=()):
    *statements, last = source.split("; ")
    return both(folder, {"c.yaml": CONFIG, "main.py": "\n".join([START, *statements, f"result = {last}"])}, words)


@pytest.mark.parametrize(
    "source",
    [
        "[plain(cfg.names), plain(cfg.alias), cfg.nested, cfg.rate, plain(cfg.env), plain(cfg.chosen), [*cfg.listed]]",
        "OmegaConf.to_container(cfg.block)",
        "cfg.size = 4; cfg.alias.size = 6; plain(cfg.block)",
        "twin = copy.deepcopy(cfg); twin.size = 9; [twin.block.outer, cfg.block.outer]",
        "plain(OmegaConf.merge(cfg, {'size': 7, 'block': {'size': '???', 'new': 1}, 'alias': {'size': 0}}).alias)",
        "cfg.merge_with({'late': 1}); cfg.merge_with_dotlist(['block.size=2']); [cfg.late, cfg.block.own]",
        "['late' in cfg, 'broken' in cfg, cfg.get('late', 2), OmegaConf.is_missing(cfg, 'late'), hasattr(cfg, 'x')]",
        "[OmegaConf.select(cfg, 'names[2].up'), OmegaConf.select(cfg, 'block.x.y', default=1)]",
        "OmegaConf.update(cfg, 'a.b', '${size}'); OmegaConf.update(cfg, 'names.1', 0); [cfg.a.b, cfg.names[1]]",
        "OmegaConf.resolve(cfg.block); cfg.size = 4; cfg.block.outer",
        "[isinstance(one, kind) for one in (cfg, cfg.names, {}) for kind in (dict, DictConfig, ListConfig)]",
        "OmegaConf.set_struct(cfg, True); with open_dict(cfg): cfg.block.new = 1; cfg.block.new",
        "cfg.update({'size': {'a': 1}}, flag='${key}'); [cfg.size.a, cfg.flag]",
        "dict(**cfg.block)",
        "OmegaConf.set_struct(cfg, True); OmegaConf.merge({'new': 1}, cfg, {'new': 2}).new",
        "OmegaConf.set_struct(cfg, True); OmegaConf.merge(cfg, Schema).twice",
        "typed = OmegaConf.structured(Schema); OmegaConf.set_struct(typed, False); OmegaConf.merge(typed, cfg).flag",
        f"{REGISTER}lambda a, b=1: (a + b - 1) // b, replace=True); cfg.a = '${{up:${{size}},2}}'; cfg.a",
        f"{REGISTER}len, replace=True); cfg.a = 'n${{up:${{names}}}}'; cfg.a",
        "plain(OmegaConf.create('a: {b: 1}'))",
        "OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Schema), {'size': 2})).size",
    ],
)
def test_values(tmp_path, source):
    ours, real = run(tmp_path, source)
    assert repr(ours) == repr(real) != repr(FAILS)


def test_the_command_line(tmp_path):
    words = ["size=1e3", "block.size=[1,a]", "flag=no", "key=", "a.b='1'", "bare"]
    ours, real = run(tmp_path, "plain(OmegaConf.from_cli())", words)
    assert repr(ours) == repr(real) != repr(FAILS)


@pytest.mark.parametrize(
    "source",
    [
        *("cfg.late", "cfg['broken']", "cfg.absent", "plain(cfg)", "OmegaConf.merge(Schema, cfg)"),
        "OmegaConf.set_struct(cfg, True); cfg.block.new = 1; 0",
        "OmegaConf.set_struct(cfg, True); OmegaConf.merge(cfg, {'block': {'new': 1}})",
        "OmegaConf.set_struct(cfg, True); OmegaConf.merge(cfg.block, {'new': 1})",
        "OmegaConf.structured(Schema).new = 1; 0",
    ],
)
def test_what_it_refuses(tmp_path, source):
    assert run(tmp_path, source) == (FAILS, FAILS)


@pytest.mark.parametrize("text", ["${own:1}", "${b}", "\\\\${a}", "${a"])
def test_what_is_not_modelled_is_unknown(tmp_path, text):
    assert run(tmp_path, f"OmegaConf.create({{'a': 1, 'b': '{text}'}}).b")[0] == UNKNOWN
