import ast
import json

import pytest

from support.python_trees import module_of
from trainlint.model import Span
from trainlint.sources.notebook import read_notebook
from trainlint.sources.workspace import Unreadable, Workspace

PATH = "/project/train.ipynb"


def notebook(*sources, **options):
    """A notebook that starts with a Markdown cell."""
    outputs = [{"source": "decoy", "text": ["x" * 1_000]}]
    cells = [{"cell_type": "code", "outputs": outputs, "source": source.splitlines(True)} for source in sources]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title ("}, *cells]}, **options)


@pytest.mark.parametrize(
    ("cell", "python"),
    [
        ("!pip install a \\\n  b\nx = 1", "pass\nx = 1"),
        ("%env A=it's\n%cd ..\nx = 1", "pass\npass\nx = 1"),
        ("if a:\n    !ls (\nx = 1", "if a:\n    pass\nx = 1"),
        ("files = !ls", "files = get_ipython()"),
        ("%time trainer.train()", "pass\ntrainer.train()"),
        ("%%capture\nx = 1", "pass\nx = 1"),
        ("%%bash\necho 'a", ""),
        ("pip install -U torch\nmodel?\nrun = 1", "pass\npass\nrun = 1"),
        ("x = (a\n% b\n!= c)", "x = a % b != c"),
        ("x = '''\n!keep\n'''", "x = '\\n!keep\\n'"),
        ("  x = 1\n  y = 2", "x = 1\ny = 2"),
    ],
)
def test_magics_are_neutralised(cell, python):
    module = module_of(notebook(cell), PATH)
    assert "\n".join(map(ast.unparse, module.statements())) == python
    assert module.syntax_problem() is None


def test_a_broken_cell_loses_no_other():
    module = module_of(notebook("a = 1\n", 'b = 2\nc = ("""', "\n%time d = 4"), PATH)
    first, _, last = module.statements()
    assert (module.span(first), module.span(last)) == (Span(PATH, 1, 1, 1, 6, 2), Span(PATH, 2, 7, 2, 12, 4))
    assert (module.syntax_problem().span.cell, module.syntax_problem().span.line) == (3, 2)


def test_another_language_is_not_python():
    content = {"metadata": {"kernelspec": {"language": "R"}}, "cells": [{"cell_type": "code", "source": "x <- 1"}]}
    assert module_of(json.dumps(content), PATH).statements() == []


@pytest.mark.parametrize("options", [{}, {"indent": 1, "ensure_ascii": False}])
def test_places_in_a_cell_map_to_the_json_file(options):
    content = notebook("a = 1", 'b = 2\nc = "😀模\\n", target', **options)
    read = read_notebook(Workspace({PATH: content.encode()}), PATH)
    start, end = read.text.offsets(read.file_span(Span(PATH, 2, 13, 2, 19, cell=3)))
    assert (read.cell(3).text.line(1), content[start:end]) == ("b = 2", "target")
    assert content[read.offset(1, 1, 3) :].startswith("Title")


@pytest.mark.parametrize(
    ("content", "reason"),
    [("", "not valid JSON"), ('{"cells": [1]}', "no list of cells"), ("[]", "no list"), ("[" * 100_000, "too deeply")],
    ids=["empty", "odd cell", "list", "deep"],
)
def test_what_is_no_notebook_is_unreadable(content, reason):
    with pytest.raises(Unreadable) as raised:
        module_of(content, PATH)
    assert reason in raised.value.problem.reason
