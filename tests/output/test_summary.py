"""Every format says how far each run was followed."""

import json
import re
from dataclasses import replace

import pytest

from support.command_line import EXAMPLE, run
from support.projects import write
from trainlint.engine import Report
from trainlint.model import Cause, Fact, Model, Problem, Reach, Run, Span
from trainlint.output import render
from trainlint.output.github import render_summary
from trainlint.output.runs import runs_json, runs_text
from trainlint.output.text import Style
from trainlint.sources.workspace import Workspace

ENTRY = Span("/a.sh", 2)
STOP = Problem(Span("/t.py", 9, 5), "nanotron is not modelled", Cause.LIBRARY)
STOPPED = Reach(ENTRY, stops=(STOP,), unpinned=("peft", "torch"))


def report_of(*reach, unchecked=()):
    return Report(runs=tuple(one.entry for one in reach), reach=reach, unchecked=unchecked)


@pytest.mark.parametrize(
    ("reach", "line", "verdict"),
    [
        (Reach(ENTRY, first_step=True, end=True), None, "The run was followed to its first optimizer step and end."),
        (Reach(ENTRY, trains=False, end=True), "followed to its end; it does not train", "No training run was found."),
        (
            Reach(ENTRY, end=True),
            "followed to its end, but no optimizer step was seen",
            "The run was not fully followed.",
        ),
        (
            Reach(ENTRY, first_step=True, stops=(STOP,)),
            "followed to its first optimizer step, but not to its end; stopped at /t.py:9:5: nanotron is not modelled",
            "The run was not fully followed.",
        ),
    ],
)
def test_how_far_a_run_was_followed(reach, line, verdict):
    *above, summary = render(report_of(reach)).splitlines()
    assert (above, summary.partition("warnings. ")[2]) == ([f"run: /a.sh:2:1: {line}"] if line else [], verdict)


@pytest.mark.parametrize("format", ["full", "concise", "github", "sarif", "job summary"])
def test_every_format_names_the_stop_once_and_the_unpinned_libraries(format):
    report = report_of(STOPPED, unchecked=(STOP,))
    text = render_summary(report, Workspace()).replace("\\", "") if format == "job summary" else render(report, format)
    assert "stopped at /t.py:9:5: nanotron" in text and "peft, torch" in text
    assert text.count("nanotron") == 1


def test_json_and_show_carry_the_same():
    checked = json.loads(render(report_of(STOPPED, unchecked=(STOP,)), "json"))
    (one,), (unchecked,) = checked["runs"], checked["unchecked"]
    assert one == {
        "entry": "/a.sh:2",
        "followed": False,
        "reached_first_step": False,
        "reached_end": False,
        "stops": [unchecked],
        "unpinned": ["peft", "torch"],
    }
    assert (unchecked["line"], unchecked["cause"]) == (9, "library")
    shown = [Run(ENTRY, reach=STOPPED, unchecked=(STOP,))]
    assert one.items() <= json.loads(runs_json(shown))["runs"][0].items()
    assert runs_text(shown, Style()).count("/t.py:9:5: nanotron") == 1


def test_hundreds_of_runs_take_a_few_lines():
    whole = [Reach(Span("/a.sh", line), first_step=True, end=True) for line in range(2, 102)]
    alike = [Reach(Span("/b.sh", line), stops=(STOP,)) for line in range(2, 202)]
    apart = [Reach(Span("/c.sh", line), stops=(Problem(Span("/c.py", line), "lost"),)) for line in range(2, 52)]
    first, *_, rest, summary = lines = render(report_of(*whole, *apart, *alike)).splitlines()
    assert len(lines) == 12
    assert first.startswith("runs: /b.sh:2:1, /b.sh:3:1, /b.sh:4:1 and 197 more: not followed to an optimizer step; ")
    assert rest == "runs: 41 more; --output-format json lists them all"
    assert summary.endswith(
        "100 runs were followed to their first optimizer step and end. 250 runs were not fully followed."
    )


@pytest.mark.parametrize("name", [Fact((None,), True), Fact(("a", "b"), True), Fact.of(None)])
def test_show_does_not_guess(name):
    assert re.search(r"\n  model +unknown\n", runs_text([Run(ENTRY, model=Model(name))], Style()))


def test_a_plain_trainer_project_is_followed_all_the_way(tmp_path):
    write(tmp_path, EXAMPLE)
    assert "The run was followed to its first optimizer step and end.\n" in run(tmp_path, "check").out
    assert run(tmp_path, "show").out.endswith("  followed to its first optimizer step and its end\n")


def test_it_does_not_speak_of_all_runs_while_one_may_have_been_missed():
    report = replace(report_of(Reach(ENTRY, first_step=True, end=True), unchecked=(STOP,)), unfollowed=(STOP,))
    assert render(report).endswith(
        " 1 run was followed to its first optimizer step and end. 1 thing could not be checked.\n"
    )


def test_the_runs_of_one_line_are_named_once():
    looped = [Reach(ENTRY, stops=(STOP,))] * 8
    assert render(report_of(*looped)).startswith("runs: /a.sh:2:1 (8 runs): not followed")
