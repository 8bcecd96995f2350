import pytest
from lsprotocol import types
from pygls.workspace import PositionCodec

from command_line import EXAMPLE
from projects import write
from trainlint.lsp.buffers import Buffer, Held
from trainlint.lsp.linter import Linter, Snapshot
from trainlint.model import Problem, Span
from trainlint.sources.text import Text


def test_a_check_that_is_given_up_leaves_nothing_stale_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINLINT_CACHE_DIR", str(tmp_path / "cache"))
    root = write(tmp_path / "project", {**EXAMPLE, "again.sh": EXAMPLE["train.sh"]})
    script, linter = root / "train.py", Linter(PositionCodec(), versioned_edits=True)
    fixed = Text(str(script), EXAMPLE["train.py"].replace("False})", "True})"))
    edited = Snapshot({str(script): Buffer(script.as_uri(), 2, fixed)}, (str(root),))

    assert len(linter.check(Snapshot({}, (str(root),)), rescan=True).diagnostics[str(script)].diagnostics) == 1
    assert linter.check(edited, rescan=False, is_stale=lambda: True) is None
    assert linter.check(edited, rescan=False).diagnostics[str(script)].diagnostics == []


@pytest.mark.parametrize("patience", [0, 1], ids=["before a trial", "within one"])
def test_quick_fixes_give_way_to_an_edit_and_none_is_lost(tmp_path, monkeypatch, patience):
    monkeypatch.setenv("TRAINLINT_CACHE_DIR", str(tmp_path / "cache"))
    root = write(tmp_path / "project", {**EXAMPLE, "again.sh": EXAMPLE["train.sh"]})
    linter, everything = Linter(PositionCodec(), True), types.Range(types.Position(0, 0), types.Position(99, 0))
    linter.check(Snapshot({}, (str(root),)), rescan=True)

    def titles(linter):
        return [action.title for action in linter.actions(str(root / "train.py"), everything)]

    answers = iter([*[False] * patience, True])
    assert linter.unless_stale(titles, lambda: next(answers, False)) is None
    assert "use_reentrant" in titles(linter)[0]


@pytest.mark.parametrize(
    ("current", "lines"),
    [("aXYbcd", [1, 4, 5, 6]), ("aXcd", [1, 2, 3, 4]), ("ad", [1, 2, 2, 2]), ("abcdX", [1, 2, 3, 4]), ("X", [1] * 4)],
)
def test_where_the_lines_of_the_earlier_text_are_now(current, lines):
    held = Held(Problem(Span("f"), ""), Text("f", "\n".join("abcd")), Text("f", "\n".join(current)))
    assert [held.moved(Span("f", line, 1, line, 2)).line for line in (1, 2, 3, 4)] == lines
