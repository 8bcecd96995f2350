"""No library's model changes an object behind a branch's back.

Every statement of a project is put under an undecided condition. After the arms, each older object must be as it was.
"""

import ast

import pytest

from support.projects import CASES, read, write
from trainlint.engine import Checker
from trainlint.script.objects import Instance
from trainlint.script.paths import PathEnded, Paths
from trainlint.script.values import Obj

PROJECTS = [*sorted(CASES.glob("motivating/*/broken")), *sorted(CASES.glob("*/*/broken"))[::8]]
# Caches, and marks that only take certainty away.
NOT_STATE = {"_defaults", "born", "exposed", "has_gaps", "has_run", "slots", "stands_for_several"}


def undecided(source):
    tree = ast.parse(source)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Module | ast.FunctionDef):
            flat = (ast.Expr, ast.Assign)
            node.body = [ast.If(ast.Name("undecided"), [s], []) if isinstance(s, flat) else s for s in node.body]
    return ast.unparse(ast.fix_missing_locations(tree))


def contents(obj):
    names = {*getattr(obj, "__dict__", ()), *(n for cls in type(obj).__mro__ for n in getattr(cls, "__slots__", ()))}
    return {**obj.slots, **{f".{name}": getattr(obj, name, None) for name in names - NOT_STATE}}


def escapes(files, root, patch):
    objects, found = [], set()
    create, branch = Obj.__init__, Paths.branch

    def checked(paths, arms, why):
        before = [(obj, contents(obj)) for obj in objects[-400:]]

        def compare():
            for obj, old in before:
                new = contents(obj)
                found.update((type(obj).__name__, key) for key in old | new if old.get(key) is not new.get(key))
            raise PathEnded

        return branch(paths, [*arms, compare] if len(paths.conditions) < 3 else arms, why)

    patch.setattr(Obj, "__init__", lambda obj: (create(obj), objects.append(obj))[0])
    patch.setattr(Paths, "branch", checked)
    scripts = {name: undecided(text) for name, text in files.items() if name.endswith(".py") and "modeling" not in name}
    Checker().runs([str(write(root, files | scripts))])
    return found


@pytest.mark.parametrize("project", PROJECTS, ids=lambda path: path.parent.name)
def test_nothing_escapes_the_undo(project, tmp_path, monkeypatch):
    assert escapes(read(project), tmp_path, monkeypatch) == set()


def test_a_direct_write_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(Instance, "assign", lambda self, ev, name, value: self.slots.update({name: value}))
    script = "import argparse\nargs = argparse.Namespace()\nargs.stage = 3\n"
    assert escapes({"train.py": script, "run.sh": "torchrun train.py"}, tmp_path, monkeypatch) == {("Record", "stage")}
