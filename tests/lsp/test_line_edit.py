import pytest

from trainlint.lsp.line_edit import LineEdit
from trainlint.model import Span
from trainlint.sources.text import Text


def _edit(current):
    return LineEdit.between(Text("f", "\n".join("abcd")), Text("f", "\n".join(current)))


@pytest.mark.parametrize(
    ("current", "lines"),
    [("aXYbcd", [1, 4, 5, 6]), ("aXcd", [1, 2, 3, 4]), ("ad", [1, 2, 2, 2]), ("abcdX", [1, 2, 3, 4]), ("X", [1] * 4)],
)
def test_where_the_lines_of_the_earlier_text_are_now(current, lines):
    assert [_edit(current).nearest(Span("f", line, 1, line, 2)).line for line in (1, 2, 3, 4)] == lines
