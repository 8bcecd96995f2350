import pytest

from support.projects import CASES
from trainlint.engine import Checker
from trainlint.lsp.line_edit import Carrier, LineEdit, Overwritten
from trainlint.model import Reason, Span
from trainlint.sources.text import Text, decode


def _edit(current):
    return LineEdit.between(Text("f", "\n".join("abcd")), Text("f", "\n".join(current)))


@pytest.mark.parametrize(
    ("current", "lines"),
    [("aXYbcd", [1, 4, 5, 6]), ("aXcd", [1, 2, 3, 4]), ("ad", [1, 2, 2, 2]), ("abcdX", [1, 2, 3, 4]), ("X", [1] * 4)],
)
def test_where_the_lines_of_the_earlier_text_are_now(current, lines):
    assert [_edit(current).nearest(Span("f", line, 1, line, 2)).line for line in (1, 2, 3, 4)] == lines


@pytest.mark.parametrize("current", ["aXcd", "abd", "abXcd"], ids=["changed", "deleted", "split"])
def test_a_span_whose_text_is_edited_is_not_carried(current):
    with pytest.raises(Overwritten):
        Carrier("f").carried({"key": (Reason("", Span("f", 2, 1, 3, 2)),)}, _edit(current))


def test_other_files_and_the_whole_file_stay_where_they_are():
    spans = (Span("g", 2, 1, 2, 2), Span("f"))
    assert Carrier("f").carried(spans, _edit("Xabcd")) is spans


@pytest.mark.parametrize("folder", sorted(CASES.glob("motivating/*/broken")), ids=lambda folder: folder.parent.name)
def test_carried_runs_equal_those_evaluated_anew(folder):
    checker = Checker()
    moved = 0
    for path in map(str, sorted(folder.rglob("*.py"))):
        runs, carrier = checker.runs([str(folder)]), Carrier(path)
        for _ in range(2):
            earlier = checker.workspace.read_bytes(path)
            current = checker.workspace.overlay[path] = b"# one line more\n" + earlier
            edit = LineEdit.between(decode(path, earlier), decode(path, current))
            runs, before = carrier.carried(runs, edit), runs
            assert runs == checker.runs([str(folder)])
            moved += runs != before
    assert moved or not any(folder.rglob("*.py"))
