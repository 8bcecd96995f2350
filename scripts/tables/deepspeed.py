"""JSON Schemas of the DeepSpeed config by release, from its pydantic models and its constants."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from packaging.version import Version

from tables.archive import Archive
from tables.classes import Class, Package, parse
from tables.parameters import keywords
from tables.timeline import timelines
from trainlint.knowledge.annotations import type_names

Fragment = dict[str, object]

FILES = re.compile(r"deepspeed/(runtime|monitor|comm|compile|profiling)/(.*config|(.*/)?constants|lr_schedules)\.py")
MODELS = {
    "bf16": "DeepSpeedBF16Config",
    "bfloat16": "DeepSpeedBF16Config",
    "comet": "CometConfig",
    "comms_logger": "CommsLoggerConfig",
    "compile": "CompileConfig",
    "csv_monitor": "CSVConfig",
    "fp16": "DeepSpeedFP16Config",
    "hybrid_engine": "HybridEngineConfig",
    "tensor_parallel": "TPTrainingConfig",
    "tensorboard": "TensorBoardConfig",
    "wandb": "WandbConfig",
    "zero_optimization": "DeepSpeedZeroConfig",
}
BLOCK: Fragment = {"type": ["object"]}
NULLABLE: Fragment = {"x-nullable": True}
# A model drops every "auto", be it an unknown key's or a whole nested model's.
MODEL_BLOCK: Fragment = {
    "type": ["object", "string"],
    "pattern": "^auto$",
    "additionalProperties": {"const": "auto"},
}
# No model checks the type of these, so plain Python fails on a wrong one.
PLAIN_KEYS: dict[str, Fragment] = {
    "bf16": BLOCK | NULLABLE,
    "bfloat16": BLOCK | NULLABLE,
    "communication_data_type": {},
    "fp16": BLOCK,
    "gradient_accumulation_steps": {"$ref": "#/$defs/unconverted"} | NULLABLE,
    "gradient_clipping": {"$ref": "#/$defs/unconverted"},
    "optimizer": BLOCK,
    "scheduler": BLOCK,
    "train_batch_size": {"$ref": "#/$defs/unconverted"} | NULLABLE,
    "train_micro_batch_size_per_gpu": {"$ref": "#/$defs/unconverted"} | NULLABLE,
    "zero_optimization": {"type": ["object", "boolean"]},
}
PLAIN_BLOCKS = ("activation_checkpointing", "checkpoint", "data_types", "flops_profiler", "pipeline")
"""Every release that knows one of these calls a dict's methods on it at start-up."""
SCHEDULERS = ("LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR")
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
CONSTANT = re.compile(r"^([A-Z][A-Z0-9_]*) = ['\"](\w+)['\"]", re.MULTILINE)
TOP_LEVEL_READ = re.compile(
    r"\bparam_dict(?:\.get\(|\[|,)\s*([A-Z][A-Z0-9_]*|['\"]\w+)|([A-Z][A-Z0-9_]*) in param_dict"
)
OWN_SETTINGS = re.compile(
    r"model_config =|class Config|def __init__|model_validator\(mode='before'|root_validator\(pre"
)
FIRST_WITH_PYDANTIC_2 = Version("0.15")


def schema_table(archives: Sequence[Archive]) -> dict[str, object]:
    """A timeline of schema fragments for each dotted key, and one of parameters for each scheduler."""
    keys, schedulers = {}, {}
    for archive in archives:
        package = Package(archive.sources(FILES.fullmatch))
        keys[archive.version] = config_keys(package, Version(archive.version) >= FIRST_WITH_PYDANTIC_2)
        schedulers[archive.version] = dict(scheduler_schemas(package))
    releases = [archive.version for archive in archives]
    return {"releases": releases, "keys": timelines(keys), "schedulers": timelines(schedulers)}


def config_keys(package: Package, pydantic_2: bool) -> dict[str, Fragment]:
    keys: dict[str, Fragment] = {name: BLOCK if name in PLAIN_BLOCKS else {} for name in top_level_keys(package)}
    for name, model_name in MODELS.items():
        model = package.find(model_name)
        if model and is_closed_model(model):
            keys |= model_keys(package, name, model, pydantic_2)
    keys |= {name: keys.get(name, {}) | fragment for name, fragment in PLAIN_KEYS.items()}
    return keys | {name: {"not": {}} for name in refused_keys(package)}


def top_level_keys(package: Package) -> Iterator[str]:
    constants = {name: value for source in package.sources.values() for name, value in CONSTANT.findall(source)}
    for path, source in package.sources.items():
        if re.fullmatch(r"deepspeed/(runtime|runtime/activation_checkpointing|profiling)/config\.py", path):
            for match in TOP_LEVEL_READ.finditer(source):
                name = match[1] or match[2]
                if key := constants.get(name) if name.isupper() else name[1:]:
                    yield key


def refused_keys(package: Package) -> list[str]:
    for node in parse(package.sources["deepspeed/runtime/config.py"]).body:
        match node:
            case ast.Assign(targets=[ast.Name(id="_REMOVED_TOP_LEVEL_CONFIG_KEYS")], value=ast.Dict(keys=keys)):
                return [ast.literal_eval(key) for key in keys if key]
    return []


def is_closed_model(cls: Class) -> bool:
    """Whether it has the base model's settings, which forbid unknown keys and drop "auto"."""
    bases = [ast.unparse(base) for base in cls.node.bases]
    return bases == ["DeepSpeedConfigModel"] and not OWN_SETTINGS.search(ast.unparse(cls.node))


def model_keys(package: Package, path: str, model: Class, pydantic_2: bool) -> dict[str, Fragment]:
    keys: dict[str, Fragment] = {path: dict(MODEL_BLOCK)}
    fields = {ast.unparse(item.target): item for item in model.node.body if isinstance(item, ast.AnnAssign)}
    options = {name: field_options(item.value) for name, item in fields.items()}
    spellings = {name: [name, *filter(None, [options[name].get("alias")])] for name in fields}
    for name, item in fields.items():
        nested = next(filter(None, map(package.find, re.findall(r"\w+", ast.unparse(item.annotation)))), None)
        single = len(type_names(item.annotation)) == 1
        container = bool({"list", "dict", "tuple", "set"} & set(type_names(item.annotation)))
        typed = single and not container and not converted_first(model, name)
        for spelling in spellings[name]:
            key = f"{path}.{spelling}"
            keys[key] = value_schema(item.annotation, nested, options[name], pydantic_2) if typed else {}
            if typed and nested and is_closed_model(nested):
                keys |= model_keys(package, key, nested, pydantic_2)
            if keys[key] and takes_none(item, options[name], pydantic_2):
                keys[key] |= NULLABLE
            replaced = options[name].get("deprecated") and options[name].get("set_new_param", True)
            if replaced and (new := spellings.get(str(options[name].get("new_param")))):
                keys[key] |= {"x-excludes": new}
    return keys


def takes_none(field: ast.AnnAssign, options: dict[str, object], pydantic_2: bool) -> bool:
    """pydantic 1 also makes a field optional if its default is None."""
    default = field.value.args[0] if isinstance(field.value, ast.Call) and field.value.args else field.value
    by_default = options.get("default", ...) is None or (isinstance(default, ast.Constant) and default.value is None)
    return bool(re.search(r"\b(Optional|None)\b", ast.unparse(field.annotation))) or (by_default and not pydantic_2)


def field_options(value: ast.expr | None) -> dict[str, object]:
    """The literal options of `Field(...)`. pydantic 2 moved DeepSpeed's own into `json_schema_extra`."""
    if not isinstance(value, ast.Call):
        return {}
    options = keywords(value)
    if isinstance(extra := options.get("json_schema_extra"), ast.Dict):
        options |= {ast.literal_eval(key): item for key, item in zip(extra.keys, extra.values, strict=True) if key}
    return {name: item.value for name, item in options.items() if name and isinstance(item, ast.Constant)}


def converted_first(model: Class, name: str) -> bool:
    """Whether a validator sees the raw value, so that the annotation does not tell what is accepted."""
    return bool(re.search(rf"validator\([^)]*'{name}'[^)]*(mode='before'|pre=True)", ast.unparse(model.node)))


def value_schema(annotation: ast.expr, named: Class | None, options: dict[str, object], pydantic_2: bool) -> Fragment:
    if named:
        return enum_schema(named)
    kind = type_names(annotation)[0]
    definition = {"bool": "bool", "int": "int" if pydantic_2 else "number", "float": "number"}.get(kind)
    bounds = {BOUNDS[name]: value for name, value in options.items() if name in BOUNDS}
    return {"$ref": f"#/$defs/{definition}", **bounds} if definition else {}


def enum_schema(cls: Class) -> Fragment:
    bases = [ast.unparse(base) for base in cls.node.bases]
    if bases not in (["str", "Enum"], ["int", "Enum"]):
        return {}
    values = list(dict.fromkeys(ast.literal_eval(item.value) for item in cls.node.body if isinstance(item, ast.Assign)))
    return {"enum": values}


def scheduler_schemas(package: Package) -> Iterator[tuple[str, Fragment]]:
    """DeepSpeed calls the class with `scheduler.params` as keywords."""
    for name in SCHEDULERS:
        init = (cls := package.find(name)) and cls.method("__init__")
        if init and not init.args.kwarg:
            names = [argument.arg for argument in init.args.args[2:]]
            yield name, {"propertyNames": {"enum": names}, "required": names[: len(names) - len(init.args.defaults)]}
