"""Works out what a class's constructor accepts."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field

from tables.classes import Class, Package

Parameter = dict[str, object]

MAX_POSITIONAL = 8
FIELDLESS_BASES = {"object", "ABC", "PushToHubMixin"}
INHERITED = re.compile(r"transformers\.(Seq2Seq)?(TrainingArguments|Trainer)")
KINDS = {"bool": "bool", "int": "int", "float": "float", "str": "str", "list": "list", "dict": "dict"}


@dataclass
class Constructor:
    parameters: dict[str, Parameter] = field(default_factory=dict)
    base: str | None = None
    """Another library's class, whose parameters it accepts too."""
    open: bool = False
    """It may accept any name."""
    positional: list[str] = field(default_factory=list)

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
        result.merge(from_fields(cls.node))
    return result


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


def from_fields(node: ast.ClassDef) -> Constructor:
    parameters: dict[str, Parameter] = {}
    aliases: dict[str, Parameter] = {}
    for item in node.body:
        if not isinstance(item, ast.AnnAssign) or "ClassVar" in ast.unparse(item.annotation):
            continue
        name, default = ast.unparse(item.target), item.value
        if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
            options = keywords(default)
            if "init" in options and not ast.literal_eval(options["init"]):
                continue
            default = options.get("default") or factory_result(options.get("default_factory"))
            aliases |= {alias: {"kind": kind(item.annotation)} for alias in flag_aliases(options.get("metadata"))}
        parameters[name] = parameter(item.annotation, default)
    return Constructor(aliases | parameters, positional=list(parameters)[:MAX_POSITIONAL])


def keywords(call: ast.Call) -> dict[str | None, ast.expr]:
    return {keyword.arg: keyword.value for keyword in call.keywords}


def factory_result(factory: ast.expr | None) -> ast.expr | None:
    if isinstance(factory, ast.Lambda):
        return factory.body
    empty: dict[str, ast.expr] = {"list": ast.List([], ast.Load()), "dict": ast.Dict([], [])}
    return empty.get(factory.id) if isinstance(factory, ast.Name) else None


def flag_aliases(metadata: ast.expr | None) -> list[str]:
    if isinstance(metadata, ast.Dict):
        for key, value in zip(metadata.keys, metadata.values, strict=True):
            if isinstance(key, ast.Constant) and key.value == "aliases":
                flags = ast.literal_eval(value)
                return [flag.lstrip("-").replace("-", "_") for flag in ([flags] if isinstance(flags, str) else flags)]
    return []


def parameter(annotation: ast.expr | None, default: ast.expr | None) -> Parameter:
    described: Parameter = {"kind": kind(annotation)}
    try:
        return described if default is None else described | {"default": ast.literal_eval(default)}
    except ValueError:
        return described


def kind(annotation: ast.expr | None) -> str:
    """The type by which HfArgumentParser reads the value: of a union with `str`, the other member."""
    members = [member for member in union_members(annotation) if member != "none"]
    if len(set(members)) > 1:
        members = [member for member in members if member != "str"]
    return KINDS.get(members[0], "other") if len(set(members)) == 1 else "other"


def union_members(annotation: ast.expr | None) -> list[str]:
    if isinstance(annotation, ast.BinOp):
        return union_members(annotation.left) + union_members(annotation.right)
    if not isinstance(annotation, ast.Subscript):
        return [ast.unparse(annotation).lower()] if annotation else []
    head = ast.unparse(annotation.value).rpartition(".")[2]
    items = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
    if head == "Literal":
        return [
            type(item.value).__name__ for item in items if isinstance(item, ast.Constant) and item.value is not None
        ]
    if head in ("Optional", "Union", "InitVar"):
        return [member for item in items for member in union_members(item)]
    return [head.lower()]
