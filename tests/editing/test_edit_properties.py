"""An edit changes the intended value and no other, as the real loaders see it."""

import ast
import copy
import json
import pprint

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from support.config_values import KEYS, VALUES
from trainlint.editing import edited_contents, text_edits
from trainlint.model import RemoveKey, SetKey, SetValue
from trainlint.sources.documents import read_document
from trainlint.sources.text import Text
from trainlint.sources.workspace import Workspace

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)

CONFIGS = st.dictionaries(KEYS, VALUES, min_size=1, max_size=4).map(lambda config: json.loads(json.dumps(config)))
FORMATS = st.sampled_from(
    [
        ("/a.json", json.dumps, json.loads),
        ("/a.json", lambda config: json.dumps(config, indent=2, ensure_ascii=False), json.loads),
        ("/a.yaml", yaml.safe_dump, yaml.safe_load),
        ("/a.yaml", lambda config: yaml.safe_dump(config, default_flow_style=None, line_break="\r\n"), yaml.safe_load),
        ("/a.yaml", lambda config: yaml.safe_dump(config, default_flow_style=True, width=20), yaml.safe_load),
    ]
)


def key_paths(config):
    for key, value in config.items():
        yield (key,)
        yield from ((key, *path) for path in (key_paths(value) if isinstance(value, dict) else ()))


def parent(config, keys):
    for key in keys[:-1]:
        config = config[key]
    return config


def settable(config):
    mappings = [(), *(keys for keys in key_paths(config) if isinstance(parent(config, keys)[keys[-1]], dict))]
    return st.builds(lambda keys, key: (*keys, key), st.sampled_from(mappings), KEYS)


def result(workspace, path, change):
    return edited_contents(text_edits([change], workspace), workspace).get(path, workspace.overlay[path]).decode()


@seeded
@given(CONFIGS, FORMATS, st.sampled_from([SetKey, SetValue, RemoveKey]), VALUES, st.data())
def test_configs(config, form, kind, value, data):
    path, dump, load = form
    workspace, expected = Workspace({path: dump(config).encode()}), copy.deepcopy(config)
    root = read_document(workspace, path).root
    keys = data.draw(settable(config) if kind is SetKey else st.sampled_from(list(key_paths(config))))
    parent(expected, keys)[keys[-1]] = value
    if kind is RemoveKey:
        change = RemoveKey(data.draw(st.sampled_from([root.get(*keys).key_span, root.get(*keys).span])))
        del parent(expected, keys)[keys[-1]]
    else:
        change = SetKey(root.span, keys, value) if kind is SetKey else SetValue(root.get(*keys).span, value)
    assert load(result(workspace, path, change)) == expected


@seeded
@given(CONFIGS, st.integers(10, 80), VALUES, st.data())
def test_python_dicts(config, width, value, data):
    source = pprint.pformat(config, width=width)
    keys = data.draw(settable(config))
    change = SetKey(Text("/a.py", source).span(0, len(source)), keys, value)
    parent(config, keys)[keys[-1]] = value
    assert ast.literal_eval(result(Workspace({"/a.py": source.encode()}), "/a.py", change)) == config
