"""A run's memory, as a bar against its card and as JSON."""

from __future__ import annotations

from collections.abc import Iterator

from trainlint.memory import Estimate, NoEstimate, estimate, gib
from trainlint.memory.host import host_of
from trainlint.model import Run
from trainlint.output.text import Style, printable, without_cwd

BAR_CELLS = 60
TIGHT = 0.9
_MARKS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "logits": "L", "overhead": "+"}


def memory_json(run: Run) -> dict[str, object]:
    try:
        found = estimate(run)
    except NoEstimate as why:
        return {"memory": None, "memory_unknown": without_cwd(str(why))}
    host = host_of(found)
    names = ("allocated", "needed", "process", "costliest", "floor", "capacity", "parts")
    sizes = {name: getattr(found, name) for name in names}
    told = {name: [without_cwd(text) for text in getattr(found, name)] for name in ("assumed", "doubts")}
    on_host = host and {"loading": host.loading, "offloaded": host.offloaded, "limit": host.limit.value}
    return {"memory": {**sizes, "moment": found.moment.name, **told, "host": on_host}, "memory_unknown": ""}


def memory_lines(run: Run, style: Style) -> Iterator[str]:
    try:
        yield from estimate_lines(estimate(run), style)
    except NoEstimate as why:
        yield f"  {style('no memory estimate:', 'dim')} {printable(without_cwd(str(why)))}"


def estimate_lines(found: Estimate, style: Style) -> Iterator[str]:
    parts, capacity = found.parts, found.capacity
    parts["overhead"] -= found.process - found.needed  # The allocator gives its cache back.
    amount, most = "at least" if found.reading.gaps else "about", found.costliest
    verdict = "; name the card with --gpu, as in a100-80gb, to see whether that fits"
    if capacity:
        verdict = f" of the card's {gib(capacity)}: {_verdict(found, capacity, most, style)}"
    yield f"  memory on each GPU: needs {amount} {gib(found.needed)}{verdict}"
    yield f"    {_bar(parts, capacity)}"
    yield "    " + ", ".join(f"{_MARKS[name]} {name} {size / 2**30:.1f}" for name, size in parts.items())
    shown = f"; with its cache, the process may take {gib(found.process)}" * found.fits
    yield style(f"    the tensors peak at {gib(found.allocated)}, in {found.moment.name}{shown}", "dim")
    for label, texts in (("assumed:", found.assumed), ("in doubt:", found.doubts)):
        yield from (f"    {style(label, 'dim')} {printable(without_cwd(text))}" for text in texts)
    if gib(most) != gib(found.needed):
        yield f"    with the costliest values of the undecided settings, it needs {gib(most)}"
    if (host := host_of(found)) and host.needed:
        limit = f" of the job's {gib(host.limit.value)}" if host.limit.value else ""
        cause = "for the ranks' copies of the model" if host.loading > host.offloaded else "for what is offloaded"
        yield f"  memory on each host: needs at least {gib(host.needed)}{limit}, {cause}"


def _verdict(found: Estimate, capacity: int, most: int, style: Style) -> str:
    if not found.fits:
        return style("it does not fit" if found.floor > capacity else "it probably does not fit", "error")
    if most > capacity:
        return style("it may not fit", "warning")
    return "it should fit" if found.needed < TIGHT * capacity else style("it may only just fit", "warning")


def _bar(parts: dict[str, int], capacity: int | None) -> str:
    """The brackets are the card, so what does not fit sticks out."""
    scale = BAR_CELLS / max(sum(parts.values()), capacity or 0)
    cells, total = "", 0
    for name, size in parts.items():
        total += size
        cells = cells.ljust(round(total * scale), _MARKS[name])
    edge = round(capacity * scale) if capacity else BAR_CELLS
    return f"[{cells[:edge].ljust(edge, '.')}]{cells[edge:]}"
