"""Generated programs, really run. An exception that is reported as certain must happen, whatever the outside does."""

import ast
import itertools
import random
import sys
import textwrap
import traceback
import types

from trainlint.model import Launch, Plan, Span
from trainlint.sources.workspace import Workspace
from trainlint.stacks import evaluate_run

PRELUDE = """\
import outside
class Box:
    size = 1
def scale(value, by=2):
    return value
def fill():
    global late
    late = config["late"] = box.late = 1
config, box, a, b = {"rate": 1, "none": None}, Box(), 1, None
"""
PLACES = ["a", "b", "late", "config['rate']", "config['late']", "config['none']", "box.size", "box.late"]
ACTIONS = ["fill()", "outside.call(fill)", "outside.change(config)", "outside.change(box)", "outside.may_fail()"]
ERRORS = ["KeyError", "LookupError", "AttributeError", "NameError", "TypeError", "OSError", "ValueError", "Exception"]


def block(pick, depth):
    def value():
        safe = ["0", "1", "2", "None", "a", "config['rate']", "box.size", "'1e-4'"]
        return pick([*safe * 3, *PLACES, f"{pick(PLACES)} + 1", f"scale({pick(['a', '', 'a, by=1', 'a, to=1'])})"])

    def test():
        place = pick(["a", "b", "config['rate']", "box.size"])
        known = [place, f"not {place}", f"{place} == {pick('012')}", "'late' in config", "hasattr(box, 'late')"]
        return pick([*known, "outside.coin()", f"outside.coin() and {value()}", f"{place} is None or {place} > 1"])

    def statement():
        kind = pick(["set", "set", "set", "act", "check", *(["if", "else", "for", "try"] if depth else [])])
        if kind == "set":
            return f"{pick(PLACES)} = {value()}"
        if kind in ("act", "check"):
            return pick(ACTIONS if kind == "act" else [f"assert {test()}", f"if {test()}:\n    raise ValueError"])
        head = {"for": f"for _ in {pick(['outside.rows()', '(0, 1)'])}", "try": "try"}.get(kind, f"if {test()}")
        tail = {"else": "else", "try": f"except {pick(ERRORS)}"}.get(kind)
        parts = (f"{line}:\n{textwrap.indent(block(pick, depth - 1), '    ')}" for line in (head, tail) if line)
        return "\n".join(parts)

    return "\n".join(statement() for _ in range(pick([1, 2, 3]) + depth // 2))


def really(source, monkeypatch, coin, turns, meddles):
    """The line and class of the exception that ends the program, if one does."""

    def change(target):
        if meddles:
            (target if isinstance(target, dict) else vars(target)).update(rate=2, size=2, late=1, none=0)

    def may_fail():
        if meddles and coin:
            raise OSError

    outside = types.SimpleNamespace(coin=lambda: coin, rows=lambda: range(turns), change=change, may_fail=may_fail)
    outside.call = lambda function: meddles and function()
    monkeypatch.setitem(sys.modules, "outside", outside)
    try:
        exec(compile(source, "main.py", "exec"), {})
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        return [frame.lineno for frame in frames if frame.filename == "main.py"][-1], type(error).__name__
    return None


def test_a_certain_exception_happens(tmp_path, monkeypatch):
    script, exact = tmp_path / "main.py", 0
    launch = Launch(Span(str(script)), str(tmp_path), script=str(script))
    for seed in range(250):
        source = PRELUDE + block(random.Random(seed).choice, depth=2)
        script.write_text(source)
        run = evaluate_run(Plan(launch.span, str(tmp_path), launch), Workspace())
        if not (first := next((crash for crash in run.crashes if crash.reached.known), None)):
            continue
        claimed = first.span.line, first.error
        ends = {really(source, monkeypatch, *world) for world in itertools.product((0, 1), (0, 1, 3), (0, 1))}
        # Another exception may come first, on a path that is not decided.
        last = next(node.end_lineno for node in ast.parse(source).body if node.end_lineno >= claimed[0])
        assert all(end and end[0] <= last for end in ends), (seed, claimed, ends, source)
        exact += claimed in ends
    assert exact > 40
