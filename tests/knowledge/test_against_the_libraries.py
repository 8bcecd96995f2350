"""The generated tables, compared with what the installed libraries really accept."""

import json
import subprocess

import pytest
from jsonschema import Draft202012Validator

from support import cpu_stack
from trainlint.knowledge.deepspeed_schema import fragments, schema
from trainlint.knowledge.signatures import signature
from trainlint.knowledge.tables import load
from trainlint.model import Truth, Version, Versions

REAL_PARAMETERS = """
import importlib, inspect, json, sys
found = {}
for key in json.load(sys.stdin):
    library, name = key.split(".")
    module = importlib.import_module(library)
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    simple = (bool, int, float, type(None))
    found[key] = module.__version__, {p.name: [p.default] if type(p.default) in simple else [] for p in parameters}
print(json.dumps(found))
"""
REAL_VERDICTS = """
import json, sys
from deepspeed.runtime.config import DeepSpeedConfig
def accepted(config):
    try:
        return bool(DeepSpeedConfig(config))
    except Exception:
        return False
print(json.dumps([accepted(config) for config in json.load(sys.stdin)]))
"""
KEYS = ["transformers.Seq2SeqTrainingArguments", "transformers.Trainer", "peft.LoraConfig", "accelerate.Accelerator"]
VALUES = [None, True, "true", "nonsense", "auto", "2", "cpu", 0, 2, 4, -1, 0.5, 1e9, {}, {"nonsense": 1}]


def ask(script, question, deepspeed=None):
    done = subprocess.run(
        [cpu_stack.python(), "-c", script],
        input=json.dumps(question),
        env=cpu_stack.environment(deepspeed),
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def config_with(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return {"train_micro_batch_size_per_gpu": 1} | value


@pytest.mark.stack
def test_argument_tables():
    for key, (number, parameters) in ask(REAL_PARAMETERS, KEYS).items():
        library = key.partition(".")[0]
        table = signature(key, Versions({library: Version.exactly(library, number)}))
        assert [name for name in parameters if table.accepts(name) is not Truth.YES] == []
        assert set(table.names) - set(parameters) <= {"tokenizer"}  # taken by a deprecation decorator
        assert {name: list(table.default(name).values) for name, real in parameters.items() if real} == {
            name: real for name, real in parameters.items() if real
        }


@pytest.mark.stack
def test_the_schema_refuses_nothing_that_deepspeed_accepts():
    release = cpu_stack.FIXED_DEEPSPEED
    configs = [config_with(key, value) for key, part in fragments(release).items() if part for value in VALUES]
    validator = Draft202012Validator(schema(release))
    refused = [config for config in configs if not validator.is_valid(config)]
    verdicts = ask(REAL_VERDICTS, [config_with("zero_optimization.stage", 2), *refused], release)
    # These are read without a check, and fail at the first step or when their block is used.
    late = ("gradient_clipping", "optimizer", "scheduler")
    wrong = [config for config, ok in zip(refused, verdicts[1:], strict=True) if ok and not config.keys() & set(late)]
    assert verdicts[0]
    assert not wrong, json.dumps(wrong)
    assert len(refused) > 500


@pytest.mark.parametrize("release", [load("deepspeed")["releases"][index] for index in (0, -1)])
def test_the_schemas_are_json_schemas(release):
    assert list(Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(schema(release))) == []
