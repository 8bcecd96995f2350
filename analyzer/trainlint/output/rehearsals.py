"""What each rehearsal did, and what it does not show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from trainlint.model import Rehearsal, Span
from trainlint.output.text import counted, without_cwd


def rehearsal_lines(rehearsals: Sequence[Rehearsal], place: Callable[[Span], str]) -> Iterator[tuple[str, str]]:
    for rehearsal in rehearsals:
        yield rehearsal.outcome, without_cwd(f"{place(rehearsal.entry)}: {_story(rehearsal)}")
        for note in rehearsal.notes:
            yield "note", without_cwd(f"{place(note.span)}: {note.text}" if note.span else note.text)
    if finished := [rehearsal for rehearsal in rehearsals if rehearsal.outcome == "finished"]:
        kernels = "the GPU's kernels, " if any(rehearsal.device == "cpu" for rehearsal in finished) else ""
        yield "not shown", f"memory, speed, {kernels}and what depends on the real weights or on later steps"
    for guarantee in dict.fromkeys(rehearsal.confinement for rehearsal in rehearsals if rehearsal.confinement):
        yield "confined", guarantee


def tally(rehearsals: Sequence[Rehearsal]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in Counter(each.outcome for each in rehearsals).items())


def _story(rehearsal: Rehearsal) -> str:
    if rehearsal.reason:
        return rehearsal.reason + (f" ({rehearsal.stage}: {rehearsal.error})" if rehearsal.error else "")
    *earlier, last = counted(rehearsal.steps, "step"), *rehearsal.reached
    done = f"stopped {rehearsal.stage}" if rehearsal.stage else " and ".join(filter(None, (", ".join(earlier), last)))
    device = "the CPU" if rehearsal.device == "cpu" else "GPUs" if rehearsal.ranks > 1 else "a GPU"
    total = f" of {rehearsal.rows:,}" if rehearsal.rows else ""
    rows = f"; {rehearsal.rows_seen:,}{total} rows were collated" if rehearsal.rows_seen else ""
    return f"{done}, with {counted(rehearsal.ranks, 'rank')} on {device}, in {rehearsal.seconds:.0f} s{rows}"
