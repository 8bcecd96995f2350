import pytest
from lsprotocol import types
from pygls.workspace import PositionCodec

from support.command_line import EXAMPLE, MODEL
from support.projects import write
from trainlint.engine import pipeline
from trainlint.engine.caching.memo import CHECKS_KEPT
from trainlint.lsp.buffers import Buffer
from trainlint.lsp.linter import Linter, Snapshot
from trainlint.sources.text import Text


def test_a_check_that_is_given_up_leaves_nothing_stale_behind(tmp_path):
    root = write(tmp_path / "project", {**EXAMPLE, "again.sh": EXAMPLE["train.sh"]})
    script, linter = root / "train.py", Linter(PositionCodec(), versioned_edits=True)
    fixed = Text(str(script), EXAMPLE["train.py"].replace("False})", "True})"))
    edited = Snapshot({str(script): Buffer(script.as_uri(), 2, fixed)}, (str(root),))

    assert len(linter.check(Snapshot({}, (str(root),)), rescan=True).diagnostics[str(script)].diagnostics) == 1
    assert linter.check(edited, rescan=False, is_stale=lambda: True) is None
    assert linter.check(edited, rescan=False).diagnostics[str(script)].diagnostics == []


@pytest.mark.parametrize("patience", [0, 1], ids=["before a trial", "within one"])
def test_quick_fixes_give_way_to_an_edit_and_none_is_lost(tmp_path, patience):
    root = write(tmp_path / "project", {**EXAMPLE, "again.sh": EXAMPLE["train.sh"]})
    linter, everything = Linter(PositionCodec(), True), types.Range(types.Position(0, 0), types.Position(99, 0))
    linter.check(Snapshot({}, (str(root),)), rescan=True)

    def titles(linter):
        return [action.title for action in linter.actions(str(root / "train.py"), everything)]

    answers = iter([*[False] * patience, True])
    assert linter.unless_stale(titles, lambda: next(answers, False)) is None
    assert "use_reentrant" in titles(linter)[0]


@pytest.fixture
def evaluations(monkeypatch):
    """For each evaluation of a run that was begun, whether it got to its end."""
    ended, evaluate_run = [], pipeline.evaluate_run

    def watched(*arguments):
        ended.append(False)
        run = evaluate_run(*arguments)
        ended[-1] = True
        return run

    monkeypatch.setattr(pipeline, "evaluate_run", watched)
    return ended


def _with_statement(root, number):
    script = root / "train.py"
    text = Text(str(script), f"{EXAMPLE['train.py']}print({number})\n")
    return Snapshot({str(script): Buffer(script.as_uri(), number, text)}, (str(root),))


def test_an_edit_stops_a_run_halfway(tmp_path, evaluations):
    root, linter = write(tmp_path, EXAMPLE), Linter(PositionCodec(), True)
    linter.check(_with_statement(root, 0), rescan=True)
    evaluations.clear()
    assert linter.check(_with_statement(root, 1), rescan=False, is_stale=lambda: bool(evaluations)) is None
    assert evaluations == [False]


def test_a_long_burst_of_typing_does_not_make_it_forget_the_other_runs(tmp_path, evaluations):
    root = write(tmp_path, {**EXAMPLE, **{f"z/{name}": text for name, text in EXAMPLE.items()}})
    linter = Linter(PositionCodec(), True)
    linter.check(_with_statement(root, 0), rescan=True)
    for number in range(1, 2 * CHECKS_KEPT):
        assert linter.check(_with_statement(root, number), rescan=False, is_stale=lambda: True) is None
    evaluations.clear()
    linter.check(_with_statement(root, 99), rescan=False)
    assert evaluations == [True]


def test_a_rescan_that_is_cut_short_is_still_owed(tmp_path):
    root, linter = write(tmp_path, EXAMPLE), Linter(PositionCodec(), True)
    snapshot = _with_statement(root, 0)
    linter.check(snapshot, rescan=True)
    write(root, {"model.py": MODEL})
    assert linter.check(snapshot, rescan=True, is_stale=lambda: True) is None
    assert str(root / "model.py") in linter.check(snapshot, rescan=False).diagnostics


def test_typing_does_not_stop_the_first_check(tmp_path):
    root, linter = write(tmp_path, EXAMPLE), Linter(PositionCodec(), True)
    outcome = linter.check(_with_statement(root, 0), rescan=True, is_stale=lambda: True)
    assert [found.code for found in outcome.diagnostics[str(root / "train.py")].diagnostics] == ["TL102"]
