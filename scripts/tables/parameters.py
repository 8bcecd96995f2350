"""Works out what a class's constructor accepts."""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from dataclasses import dataclass, field

from tables.classes import Class, Package
from trainlint.knowledge.annotations import demand, kind

Parameter = dict[str, object]

MAX_POSITIONAL = 8
FIELDLESS_BASES = {"object", "ABC", "PushToHubMixin"}
ATTRIBUTE = re.compile(r"(?m)(?:^    def |^    (?=\w+(?::| =))|\bself\.)(\w+)")
INHERITED = re.compile(r"transformers\.(Seq2Seq)?(TrainingArguments|Trainer)")


@dataclass
class Constructor:
    parameters: dict[str, Parameter] = field(default_factory=dict)
    base: str | None = None
    """Another library's class, whose parameters it accepts too."""
    open: bool = False
    """It may accept any name."""
    positional: list[str] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    """All that its instances may have, parameters or not."""

    def merge(self, other: Constructor) -> None:
        self.parameters |= other.parameters
        self.base = other.base or self.base
        self.open |= other.open
        self.positional = list(dict.fromkeys(self.positional + other.positional))[:MAX_POSITIONAL]


def constructor(package: Package, cls: Class | str) -> Constructor:
    if isinstance(cls, str):
        if INHERITED.fullmatch(cls):
            return Constructor(base=cls)
        return Constructor(open=cls.rpartition(".")[2] not in FIELDLESS_BASES)
    init = cls.method("__init__")
    result = Constructor()
    if init is None or forwards_keywords(init):
        for base in reversed(package.bases(cls)):
            result.merge(constructor(package, base))
    if init:
        own = from_init(init)
        result.merge(own)
        result.positional = own.positional or result.positional
    elif any("dataclass" in ast.unparse(decorator) for decorator in cls.node.decorator_list):
        result.merge(from_fields(cls.node, package.enums))
    result.attributes = attributes(package, cls) | package.set_on_arguments
    return result


def attributes(package: Package, cls: Class) -> set[str]:
    inherited = (attributes(package, base) for base in package.bases(cls) if isinstance(base, Class))
    return set(ATTRIBUTE.findall(package.source(cls))).union(*inherited)


def forwards_keywords(init: ast.FunctionDef) -> bool:
    """Whether all that it does with `**kwargs` is to hand them to its base."""
    if init.args.kwarg is None:
        return False
    name = init.args.kwarg.arg
    uses = sum(isinstance(node, ast.Name) and node.id == name for node in ast.walk(init))
    return uses == 1 and re.search(rf"super\(\)\.__init__\(.*\*\*{name}\)", ast.unparse(init)) is not None


def from_init(init: ast.FunctionDef) -> Constructor:
    spec = init.args
    ordered = spec.args[1:]
    defaults = [None] * (len(ordered) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    parameters = {
        argument.arg: parameter(argument.annotation, default)
        for argument, default in zip(ordered + spec.kwonlyargs, defaults, strict=True)
    }
    for decorator in init.decorator_list:
        if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "deprecate_kwarg":
            old_name = decorator.args[0] if decorator.args else keywords(decorator)["old_name"]
            parameters.setdefault(ast.literal_eval(old_name), {"kind": "other"})
    is_open = spec.kwarg is not None and not forwards_keywords(init)
    return Constructor(parameters, None, is_open, [argument.arg for argument in ordered][:MAX_POSITIONAL])


def from_fields(node: ast.ClassDef, enums: dict[str, list[object]]) -> Constructor:
    parameters: dict[str, Parameter] = {}
    aliases: dict[str, Parameter] = {}
    for item in node.body:
        if not isinstance(item, ast.AnnAssign) or "ClassVar" in ast.unparse(item.annotation):
            continue
        name, default, metadata = ast.unparse(item.target), item.value, {}
        if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
            options = keywords(default)
            if "init" in options and not ast.literal_eval(options["init"]):
                continue
            default = options.get("default") or factory_result(options.get("default_factory"))
            metadata = literal_entries(options.get("metadata"))
            aliases |= {alias: {"kind": kind(item.annotation)} for alias in flag_aliases(metadata.get("aliases"))}
        described = parameters[name] = parameter(item.annotation, default)
        has_default = default is not None and described.get("default", True) is not None
        demanded = demand(item.annotation, has_default, metadata.get("choices"), enums)
        if demanded and metadata.keys().isdisjoint({"nargs", "action", "type"}):
            described["enum" if demanded in enums.values() else "flag"] = demanded
    return Constructor(aliases | parameters, positional=list(parameters)[:MAX_POSITIONAL])


def keywords(call: ast.Call) -> dict[str | None, ast.expr]:
    return {keyword.arg: keyword.value for keyword in call.keywords}


def factory_result(factory: ast.expr | None) -> ast.expr | None:
    if isinstance(factory, ast.Lambda):
        return factory.body
    empty: dict[str, ast.expr] = {"list": ast.List([], ast.Load()), "dict": ast.Dict([], [])}
    return empty.get(factory.id) if isinstance(factory, ast.Name) else None


def literal_entries(mapping: ast.expr | None) -> dict[object, object]:
    """An entry that is computed has the value None."""
    entries: dict[object, object] = {}
    for key, value in zip(mapping.keys, mapping.values, strict=True) if isinstance(mapping, ast.Dict) else ():
        if isinstance(key, ast.Constant):
            entries[key.value] = None
            with suppress(ValueError):
                entries[key.value] = ast.literal_eval(value)
    return entries


def flag_aliases(flags: object) -> list[str]:
    listed = flags if isinstance(flags, list | tuple) else [flags] if flags else []
    return [str(flag).lstrip("-").replace("-", "_") for flag in listed]


def parameter(annotation: ast.expr | None, default: ast.expr | None) -> Parameter:
    described: Parameter = {"kind": kind(annotation)}
    try:
        return described if default is None else described | {"default": ast.literal_eval(default)}
    except ValueError:
        return described
