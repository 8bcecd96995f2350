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
    sizes = {name: getattr(found, name) for name in ("allocated", "process", "floor", "capacity", "parts")}
    told = {"moment": found.moment.name, "assumed": [without_cwd(text) for text in found.assumed]}
    on_host = host and {"loading": host.loading, "offloaded": host.offloaded, "limit": host.limit.value}
    return {"memory": {**sizes, **told, "host": on_host}, "memory_unknown": ""}


def memory_lines(run: Run, style: Style) -> Iterator[str]:
    try:
        yield from estimate_lines(estimate(run), style)
    except NoEstimate as why:
        yield f"  {style('no memory estimate:', 'dim')} {printable(without_cwd(str(why)))}"


def estimate_lines(found: Estimate, style: Style) -> Iterator[str]:
    parts, capacity = found.parts, found.capacity
    parts["overhead"] -= found.process - found.needed  # The allocator gives its cache back.
    verdict = "; name the card with --gpu to see whether that fits"
    if capacity:
        fits = "it fits" if found.needed < TIGHT * capacity else style("it only just fits", "warning")
        verdict = f" of the card's {gib(capacity)}: " + (fits if found.fits else style("it does not fit", "error"))
    amount = "at least" if found.reading.gaps else "about"
    yield f"  memory on each GPU: needs {amount} {gib(found.needed)}{verdict}"
    yield f"    {_bar(parts, capacity)}"
    yield "    " + ", ".join(f"{_MARKS[name]} {name} {size / 2**30:.1f}" for name, size in parts.items())
    shown = f"; with its cache, the process may take {gib(found.process)}" * found.fits
    yield style(f"    the tensors peak at {gib(found.allocated)}, in {found.moment.name}{shown}", "dim")
    if (host := host_of(found)) and host.needed and host.limit.value:
        yield f"  memory on each host: at least {gib(host.needed)} of the job's {gib(host.limit.value)}"
    yield from (f"    {style('assumed:', 'dim')} {printable(without_cwd(text))}" for text in found.assumed)


def _bar(parts: dict[str, int], capacity: int | None) -> str:
    """The brackets are the card, so what does not fit sticks out."""
    scale = BAR_CELLS / max(sum(parts.values()), capacity or 0)
    cells, total = "", 0
    for name, size in parts.items():
        total += size
        cells = cells.ljust(round(total * scale), _MARKS[name])
    edge = round(capacity * scale) if capacity else BAR_CELLS
    return f"[{cells[:edge].ljust(edge, '.')}]{cells[edge:]}"
