"""Nothing that really exists is called absent, and no call that really binds is refused."""

import json
import subprocess
from pathlib import Path

import pytest

from support import cpu_stack
from trainlint.knowledge import questions
from trainlint.knowledge.binding import Shape
from trainlint.knowledge.questions import Use
from trainlint.knowledge.surface import PACKAGES, Surface, is_set_on_others
from trainlint.model import Version
from trainlint.sources.pins.installed import Installed
from trainlint.sources.workspace import Workspace

REAL = """
import importlib, inspect, json, re, sys, tempfile
import accelerate, deepspeed, peft, torch, transformers
import deepspeed.ops.adam, deepspeed.ops.op_builder, torch.distributed.checkpoint, torch.distributed.fsdp
packages = (accelerate, deepspeed, peft, torch, transformers)
prefixes = tuple(package.__name__ for package in packages)
for name in ("llama", "qwen2_vl", "t5", "auto"):
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=8)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(folder, max_steps=1, report_to=[], gradient_checkpointing=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 8)
    trainer.train()
wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
instances = [trainer, arguments, trainer.accelerator, trainer.lr_scheduler, wrapped, *model.modules()]

def shapes(function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []
    ordered = [one for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    only = [one for one in parameters if one.kind == one.KEYWORD_ONLY]
    fixed = sum(one.kind == one.POSITIONAL_ONLY for one in ordered)
    kinds = {one.kind for one in parameters}
    if not ordered and not only and kinds:  # A wrapper that hides the signature of what it calls.
        return []
    more = ["anything"] * (inspect.Parameter.VAR_KEYWORD in kinds and inspect.isfunction(function))
    return [
        (len(ordered), [one.name for one in only]),
        (fixed, [one.name for one in ordered[fixed:] + only] + more),
        (sum(one.default is one.empty for one in ordered), [one.name for one in only if one.default is one.empty]),
    ]

modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] in prefixes}
# These take most of the time to read, and no training script names them.
inner = re.compile(r"torch\\.(_(?!C)|fx|ao|onnx|export|testing|utils\\._)|transformers\\.models$")
modules = {name: module for name, module in modules.items() if not inner.match(name)}
names, classes = {}, {}
for path, module in modules.items():
    for name in dir(module):
        value = getattr(module, "__dict__", {}).get(name)
        is_plain = inspect.isfunction(value) or inspect.isclass(value)
        names[f"{path}.{name}"] = shapes(value) if is_plain else []
        if inspect.isclass(value) and value.__module__ == path:
            classes[f"{path}.{name}"] = value
for path, cls in classes.items():
    for name in dir(cls):
        if not name.startswith("__") and (name in vars(cls) or not issubclass(cls, torch.nn.Module)):
            value = getattr(cls, name, None)
            names[f"{path}.{name}"] = shapes(value) if inspect.isfunction(value) or inspect.ismethod(value) else []
print(json.dumps({
    "installed": {package.__name__: (package.__version__, package.__path__[0]) for package in packages},
    "modules": list(modules),
    "names": names,
    "attributes": {f"{type(one).__module__}.{type(one).__name__}": dir(one) for one in instances},
}))
"""

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def real():
    environment = cpu_stack.environment(cpu_stack.FIXED_DEEPSPEED)
    done = subprocess.run([cpu_stack.python(), "-c", REAL], env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module", params=["tables", "sources"])
def surface(request, real):
    versions, installed = {}, {}
    for package, (number, folder) in real["installed"].items():
        versions[PACKAGES[package]] = Version.exactly(PACKAGES[package], number)
        installed[package] = Installed(Workspace(), str(Path(folder).parent))
    return Surface(versions, installed if request.param == "sources" else {})


def test_every_loaded_module_can_be_imported(real, surface):
    names = surface.namespace(exact=True)
    assert [module for module in real["modules"] if names.missing_module(module)] == []


def test_no_name_is_absent_and_no_call_is_refused(real, surface):
    names = surface.namespace(exact=True)
    found = {dotted: Use(dotted).find(names) for dotted in real["names"]}
    absent = [dotted for dotted, symbol in found.items() if symbol.is_missing]
    absent = [dotted for dotted in absent if not is_set_on_others(dotted.rpartition(".")[2])]
    known = [dotted for dotted, symbol in found.items() if symbol.kind in ("function", "class")]
    refused = {
        dotted: fault
        for dotted in known
        for count, keywords in real["names"][dotted]
        if (fault := questions.bad_call(names, Use(dotted), Shape(count, tuple(keywords))))
    }
    assert (absent, refused) == ([], {})
    assert len(known) > 20_000


def test_no_attribute_of_an_instance_is_absent(real, surface):
    names = surface.namespace(exact=True)
    uses = (
        Use(name, (cls,), on_instance=True) for cls, attributes in real["attributes"].items() for name in attributes
    )
    absent = [use for use in uses if use.find(names).kind == "absent" and not is_set_on_others(use.name)]
    assert absent == []
