"""The requirements that a setup.py spells out. It is parsed, never run."""

from __future__ import annotations

import ast
import re

from trainlint.sources.pins.manifests import Manifest
from trainlint.sources.pins.requirement import Pin, pip_pin, placed
from trainlint.sources.python import last_name
from trainlint.sources.python.parsing import host_tree
from trainlint.sources.text import Text, decode

MAX_SETUP_BYTES = 256 * 1024

_BASE_LIST = re.compile(r"_?(?:install_|base_|core_)?(?:deps|dependencies|reqs|require(?:s|d|ments))(?:_\w+)?", re.I)


def parse_setup_script(path: str, content: bytes) -> Manifest:
    if len(content) > MAX_SETUP_BYTES:
        return Manifest()
    text = decode(path, content)
    try:
        tree = host_tree(text.content)
    except SyntaxError:
        return Manifest()
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    options = {
        option.arg: option.value for call in calls if last_name(call.func) == "setup" for option in call.keywords
    }
    assigned = {last_name(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}

    def option(keyword: str) -> ast.expr | None:
        value = options.get(keyword)
        return assigned.get(value.id) if isinstance(value, ast.Name) else value

    base = [option("install_requires"), *(value for name, value in assigned.items() if _BASE_LIST.fullmatch(name))]
    pins: list[Pin] = []
    for node in nodes:
        if isinstance(node, ast.List | ast.Tuple):
            pins += _pins(text, node.elts, conditional=node not in base)
        elif isinstance(node, ast.Call) and last_name(node.func) == "append":
            pins += _pins(text, node.args, conditional=True)
    name = option("name")
    return Manifest(tuple(pins), project=str(name.value) if isinstance(name, ast.Constant) else "")


def _pins(text: Text, elements: list[ast.expr], conditional: bool) -> list[Pin]:
    pins: list[Pin] = []
    for element in elements:
        if isinstance(element, ast.Constant) and isinstance(element.value, str):
            pin = pip_pin(element.value)
            # A bare name may be anything: a keyword, a package, or a key into `_deps`.
            if pin and (pin.version.text or pin.opaque):
                start = text.offset(element.lineno, max(text.line(element.lineno).find(element.value), 0) + 1)
                pins += placed(pin, text, start, min(start + len(element.value), len(text.content)), conditional)
    return pins
