"""The evaluator against the real interpreter. It may say "unknown", but never a wrong value."""

import random
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainlint.model import Versions
from trainlint.script.convert import to_fact
from trainlint.script.evaluator import Evaluator
from trainlint.script.process import Process
from trainlint.script.values import Const
from trainlint.sources.workspace import Workspace

PROGRAMS = {
    "closures and defaults": """
        def make(step, *rest, scale=2, **more):
            def apply(x):
                return (x + step) * scale + len(rest) + more["extra"]
            return apply
        result = make(1, 0, 0, extra=3)(4)
    """,
    "inheritance": """
        class A:
            def name(self): return "a"
        class B(A):
            def name(self): return "b" + super().name()
        class C(A):
            def name(self): return "c" + super().name()
        class D(B, C):
            pass
        result = D().name()
    """,
    "dataclasses": """
        from dataclasses import asdict, dataclass, field, replace
        @dataclass
        class Config:
            stage: int = 2
            tags: list = field(default_factory=lambda: ["x"])
            def __post_init__(self):
                self.tags.append("y")
        result = [asdict(Config(3)), replace(Config(), stage=1).stage]
    """,
    "dicts": """
        base = {"a": 1, "nested": {"b": 2}}
        merged = {**base, "c": 3} | dict(d=4)
        merged["nested"]["b"] += 1
        merged.setdefault("a", 9), merged.pop("c")
        result = [base, {key: value for key, value in merged.items() if key != "nested"}]
    """,
    "partial and f-strings": """
        import functools, os
        def path(folder, stage, suffix="json"):
            return os.path.join(folder, f"zero{stage:02d}.{suffix}")
        result = functools.partial(path, "configs", suffix="yaml")(3)
    """,
    "loops": """
        result = []
        for index, word in enumerate("a b c d".split()):
            if word == "b":
                continue
            if index == 3:
                break
            result += [word.upper()]
        else:
            result = None
    """,
    "exceptions": """
        def find(table):
            try:
                return table["missing"]
            except KeyError:
                return "fallback"
            finally:
                table["seen"] = True
        table = {}
        result = [find(table), table]
    """,
    "context managers": """
        from contextlib import contextmanager
        result = []
        @contextmanager
        def noted(name):
            result.append("enter")
            yield name
            result.append("leave")
        with noted("inside") as word:
            result.append(word)
    """,
    "properties": """
        class Settings:
            _half = True
            @property
            def half(self): return self._half
            @half.setter
            def half(self, value): self._half = not value
        settings = Settings()
        settings.half = True
        result = [settings.half, getattr(settings, "absent", 7), hasattr(settings, "_half")]
    """,
    "globals": """
        stage = 2
        def choose():
            global stage
            stage += 1
        choose()
        globals().update(offload=True)
        result = [stage, offload]
    """,
    "match": """
        match "bf16":
            case "fp16" | "bf16":
                result = "half"
            case _:
                result = "full"
    """,
    "argparse": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--stage", type=int, default=0)
        parser.add_argument("--no-flash", dest="flash", action="store_false")
        parser.add_argument("--targets", nargs="+")
        known, rest = parser.parse_known_args(["--sta=3", "--no-flash", "--targets", "q", "v", "--other"])
        result = [known.stage, known.flash, known.targets, rest]
    """,
}


def evaluated(folder, source, arguments=()):
    (folder / "main.py").write_text(source)
    argv = [Const(word) for word in ("main.py", *arguments)]
    evaluator = Evaluator(Process(Workspace(), str(folder), str(folder), Versions(), argv))
    return to_fact(evaluator.importer.run_main(str(folder / "main.py"))["result"])


def executed(source, **names):
    exec(source, names)
    return names["result"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_known_program_gives_pythons_result(tmp_path, name):
    source = textwrap.dedent(PROGRAMS[name])
    fact = evaluated(tmp_path, source)
    assert fact.known
    assert fact.value == executed(source, __name__="builtins")


def test_both_arms_agree(tmp_path):
    assert evaluated(tmp_path, "result = 1\nif outside:\n    result = 1\n").known


def test_one_arm_is_a_maybe(tmp_path):
    fact = evaluated(tmp_path, "result = 1\nif outside:\n    result = 2\n")
    assert (set(fact.values), fact.known) == ({1, 2}, False)


def test_an_arm_keeps_only_the_values_that_lead_to_it(tmp_path):
    fact = evaluated(tmp_path, "result = None if outside else 3\nif result is None:\n    result = 3\n")
    assert fact.value == 3


def test_a_mapping_that_may_be_another_leaves_its_keywords_open(tmp_path):
    fact = evaluated(tmp_path, 'def f(a=0):\n    return a\nresult = f(**({"a": 1} if outside else other))\n')
    assert fact.open


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("from jsonargparse import CLI\ndef main(stage=2, flash=False):\n    {}\nCLI(main)", "--stage=3 --flash true"),
        ("import typer\ndef main(stage: int, flash: bool = False):\n    {}\ntyper.run(main)", "3 --flash"),
        (
            "import click\n@click.command()\n@click.option('-s', '--stage', default=2)\n"
            "@click.option('--flash/--no-flash')\ndef main(stage, flash):\n    {}\nmain()",
            "-s 3 --flash",
        ),
    ],
    ids=["jsonargparse", "typer", "click"],
)
def test_command_packages_bind_the_flags(tmp_path, source, arguments):
    program = source.format("global result; result = [stage, flash]")
    assert evaluated(tmp_path, program, arguments.split()).value == [3, True]


NAMES = ["a", "b", "box['k']"]
VALUES = [*NAMES, "None", "0", "1", "2", "(a if p else b)", "(a or b)", "(b and 2)"]


def random_block(pick, depth, in_loop=False):
    """Statements over three variables, with branches on `p` and `q`, which the evaluator cannot know."""

    def test():
        name = pick(NAMES)
        return pick(["p", "q", "not p", name, f"{name} {pick(['==', '!='])} {pick(VALUES)}", f"{name} is None and q"])

    def statement():
        kind = pick(["assign", "assign", "jump", *(["if", "if", "else", "for", "finally"] if depth else [])])
        if kind == "assign":
            return f"{pick(NAMES)} = {pick(VALUES)}"
        if kind == "jump":
            return pick([f"return {pick(VALUES)}", *(["break", "continue"] if in_loop else [])])
        body = random_block(pick, depth - 1, in_loop or kind == "for")
        if kind == "else":
            return f"if {test()}:\n{body}\nelse:\n{random_block(pick, depth - 1, in_loop)}"
        if kind == "finally":
            return f"try:\n{body}\nfinally:\n    box['k'] = {pick(VALUES)}"
        return f"if {test()}:\n{body}" if kind == "if" else f"for _ in (0, 1):\n{body}"

    return textwrap.indent("\n".join(statement() for _ in range(pick([1, 2, 3]))), "    ")


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers())
def test_every_real_outcome_is_among_the_candidates(tmp_path_factory, seed):
    body = random_block(random.Random(seed).choice, depth=3)
    source = f"box = {{'k': None}}\ndef f():\n    a, b = 0, 1\n{body}\n    return a\nreturned = f()\n"
    for observed in ("returned", "box['k']"):
        program = f"{source}result = {observed}\n"
        fact = evaluated(tmp_path_factory.mktemp("program"), program)
        assert not fact.open
        assert {executed(program, p=p, q=q) for p in (False, True) for q in (False, True)} <= set(fact.values), program
