"""What a result is worth: how far each run was followed, and what was not checked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from trainlint.engine import Report
from trainlint.model import Problem, Reach, Span
from trainlint.output.rehearsals import rehearsal_lines, tally
from trainlint.output.text import counted, grouped, listed, place, without_cwd

MAX_GROUPS = 10
MAX_RUNS_NAMED = 3

Place: TypeAlias = Callable[[Span], str]
_EXTENTS = {
    (True, True): "followed to its first optimizer step and its end",
    (True, False): "followed to its first optimizer step, but not to its end",
    (False, True): "followed to its end, but no optimizer step was seen",
    (False, False): "not followed to an optimizer step",
}


def summary(report: Report) -> str:
    counts = [counted(report.count("error"), "error"), counted(report.count("warning"), "warning")]
    counts += [counted(notes, "note")] if (notes := report.count("note")) else []
    hidden = {"suppressed": report.suppressed, "in the baseline": report.baselined}
    aside = ", ".join(f"{number:,} {why}" for why, number in hidden.items() if number)
    if report.rehearsals:
        return f"Rehearsed {counted(len(report.rehearsals), 'run')}: {tally(report.rehearsals)}. {', '.join(counts)}."
    checked = f"Checked {counted(len(report.runs), 'run')} and {counted(report.files, 'file')}: {', '.join(counts)}"
    return f"{checked}{f' ({aside})' if aside else ''}. {' '.join(_worth(report))}"


def gaps(report: Report, place: Place = place) -> Iterator[tuple[str, str]]:
    """A title and a text for all that qualifies the summary. What is alike shares a line."""
    if report.rehearsals:
        yield from rehearsal_lines(report.rehearsals, place)
        return
    others = [reach for reach in report.reach if not _trained(reach)]
    alike = grouped(others, lambda reach: (_extent(reach), [*reach.stops, None][0]))
    alike.sort(key=lambda runs: (runs[0].followed, -len(runs)))
    for runs in alike[:MAX_GROUPS]:
        places = Counter(place(reach.entry) for reach in runs)  # a loop starts several runs from one line
        entries = listed([at if n == 1 else f"{at} ({n} runs)" for at, n in places.items()], MAX_RUNS_NAMED)
        yield "run" if len(runs) == 1 else "runs", f"{entries}: {how_far(runs[0], place)}"
    if more := sum(map(len, alike[MAX_GROUPS:])):
        yield "runs", f"{more:,} more; --output-format json lists them all"
    if unpinned := [reach.unpinned for reach in report.reach if reach.unpinned]:
        names = ", ".join(sorted({name for libraries in unpinned for name in libraries}))
        where = f", in {len(unpinned):,} of the runs" if len(report.reach) > 1 else ""
        yield "unpinned", f"{names}{where}; pin each, or see --target and --python"
    problems = grouped(besides_the_stop(report.unchecked, report.reach), lambda problem: problem.reason)
    for first, *rest in problems[:MAX_GROUPS]:
        elsewhere = f" (also at {counted(len(rest), 'other place')})" if rest else ""
        yield "not checked", f"{place(first.span)}: {without_cwd(first.reason)}{elsewhere}"
    if more := sum(map(len, problems[MAX_GROUPS:])):
        yield "not checked", f"{more:,} more; --output-format json lists them all"


def how_far(reach: Reach, place: Place = place) -> str:
    if not reach.stops:
        return _extent(reach)
    stop, verb = reach.stops[0], "a part was lost" if reach.end else "stopped"
    return f"{_extent(reach)}; {verb} at {place(stop.span)}: {without_cwd(stop.reason)}"


def besides_the_stop(problems: Sequence[Problem], runs: Sequence[Reach]) -> list[Problem]:
    """With the runs' other stops, and without the one that `how_far` gives for each."""
    told = {(stop.span, stop.reason) for reach in runs for stop in reach.stops[:1]}
    every = (*problems, *(stop for reach in runs for stop in reach.stops))
    return list({key: problem for problem in every if (key := (problem.span, problem.reason)) not in told}.values())


def _extent(reach: Reach) -> str:
    return _EXTENTS[reach.first_step, reach.end] if reach.trains else "followed to its end; it does not train"


def _trained(reach: Reach) -> bool:
    return reach.followed and reach.first_step


def _worth(report: Report) -> Iterator[str]:
    if report.internal_errors:
        yield "The check is incomplete: trainlint itself failed."
        return
    whole, partly = sum(map(_trained, report.reach)), sum(not reach.followed for reach in report.reach)
    # What was not followed may hold a run that is not counted.
    total = len(report.reach) + (0 if partly else len(report.unfollowed))
    if whole:
        yield f"{_share(whole, total)} followed to {'its' if whole == 1 else 'their'} first optimizer step and end."
    if partly:
        yield "No run was fully followed." if partly == total > 1 else f"{_share(partly, total)} not fully followed."
    # Under `strict`, a run that was not followed is among the failures too.
    failures = set(report.failures).difference(report.unfollowed if partly else ())
    if missed := len(besides_the_stop(report.unchecked, report.reach)) + len(failures):
        yield f"{counted(missed, 'other thing' if partly else 'thing')} could not be checked."
    elif not (whole or partly):
        yield "No training run was found."


def _share(number: int, total: int) -> str:
    if number == total:
        return "The run was" if number == 1 else "All runs were"
    return f"{counted(number, 'run')} {'was' if number == 1 else 'were'}"
