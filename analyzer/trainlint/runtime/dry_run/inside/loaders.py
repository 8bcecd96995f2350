"""Cut a DataLoader's passes short, and fetch the rest of its batches without the model."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .narrowing import narrowed
from .patching import around, for_the_job, in_project
from .progress import job, note, now, shrunk, tell, users_line

EVALUATION_BATCHES = 100 if job.whole else 12 if job.fuller else 8
MOST_STEPS = 12
"""For loops in libraries that nothing else cuts."""
MOST_BACKWARDS = 1100 if job.fuller else 140
"""Without a step. Gradients are rarely accumulated over more than 128 batches, and never over more than 1,024."""
MOST_ROWS_PREPARED = 5_000 * max(int(job.data_seconds) // 10, 1)
MOST_LOGITS = 50e6
IGNORED_LABEL = -100


@dataclass
class Pass:
    iterator: Any
    loader: Any
    steps: int
    backwards: int
    forwards: int
    line: Any
    batches: int = 0
    used: int = 0
    """How many batches a model has been given."""
    most_rows: int | None = None
    is_first: bool = False
    resting: bool = False
    """The job is done with it, and what is left is being fetched."""


_passes: dict[int, Pass] = {}
"""The latest over each loader."""
_rows: dict[int, Counter[str]] = {}
"""What the first pass over each data set has met."""
_totals: dict[int, tuple[Pass, int | None, int | None]] = {}
_seconds_left = job.data_seconds


def _length(sized: Any) -> int | None:
    with contextlib.suppress(Exception):
        return len(sized)
    return None


@around(
    "torch.utils.data.dataloader torchdata.stateful_dataloader.stateful_dataloader",
    "DataLoader._get_iterator StatefulDataLoader._get_iterator",
)
def _begin(original: Any, loader: Any) -> Any:
    if earlier := _passes.pop(id(loader), None):
        _fetch_the_rest(earlier)
    # Workers are slow to start, so there are some only where the data set may depend on them.
    prepares = getattr(loader.worker_init_fn, "__code__", None)
    needs_workers = isinstance(loader.dataset, torch.utils.data.IterableDataset) or (
        prepares and in_project(prepares.co_filename)
    )
    workers = min(loader.num_workers, 1 if needs_workers else 0)
    real = dict(vars(loader))
    vars(loader).update(num_workers=workers, timeout=0, _DataLoader__multiprocessing_context=None)
    try:
        iterator = original(loader)
    finally:
        vars(loader).update(real)
    vars(loader)["persistent_workers"] = False
    current = iterator.rehearsed = _passes[id(loader)] = Pass(
        iterator, loader, now.steps, now.backwards, now.forwards, users_line()
    )
    if id(loader.dataset) not in _rows:
        current.is_first, _rows[id(loader.dataset)] = True, Counter()
        _totals[id(loader.dataset)] = current, _length(loader.dataset), _length(loader)
    return iterator


@around("torch.utils.data.dataloader", "_BaseDataLoaderIter._next_index")
def _next_index(original: Any, iterator: Any) -> Any:
    iterator.latest_index = index = original(iterator)
    if (current := getattr(iterator, "rehearsed", None)) and current.is_first:
        _rows[id(current.loader.dataset)]["rows"] += _rows_in(index)
    return index


def _rows_in(index: Any) -> int:
    """A sampler that packs sequences gives lists of lists."""
    return sum(map(_rows_in, index)) if isinstance(index, list) else 1


@around("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
def _next(original: Any, iterator: Any) -> Any:
    if not (current := getattr(iterator, "rehearsed", None)):
        return original(iterator)
    if not current.resting and _has_gone_far_enough(current):
        _fetch_the_rest(current)
        raise StopIteration
    batch = original(iterator)
    current.batches += 1
    if current.is_first:
        _count_labels(batch, _rows[id(current.loader.dataset)])
    return batch if current.resting else _affordable(current, batch)


def _has_gone_far_enough(current: Pass) -> bool:
    current.used += now.forwards > current.forwards
    current.forwards = now.forwards
    sizes = [size for size in (_length(current.loader), _length(current.loader.dataset)) if size]
    if now.backwards > current.backwards:
        _rows[id(current.loader.dataset)]["trains"] = 1
        now.epoch_batches = (_length(current.loader) or float("inf")) * job.ranks / (job.real_ranks or job.ranks)
        if now.steps - current.steps < MOST_STEPS and now.backwards - current.backwards < MOST_BACKWARDS:
            return False
        shrunk("steps", sizes)
        return True
    if current.used < (job.steps if current.most_rows else EVALUATION_BATCHES):
        return False
    if current.batches == _length(current.loader):
        return False
    shrunk("evaluation", [*sizes, current.batches * (current.most_rows or current.loader.batch_size or 1)])
    return True


@around("datasets.arrow_dataset", "Dataset.map Dataset.filter")
def _prepare(original: Any, rows: Any, *args: Any, **kwargs: Any) -> Any:
    """Tokenizing a whole corpus can take hours, and its cache would be thrown away."""
    if len(rows) > MOST_ROWS_PREPARED:
        note(f"only the first {MOST_ROWS_PREPARED:,} of a data set's {len(rows):,} rows were prepared")
        shrunk("data", [len(rows), MOST_ROWS_PREPARED])
        rows = rows.select(range(MOST_ROWS_PREPARED))
    return original(rows, *args, **{**kwargs, **({"num_proc": 2} if (kwargs.get("num_proc") or 0) > 2 else {})})


def _field(batch: Any, name: str) -> Any:
    value = batch.get(name) if isinstance(batch, Mapping) else None
    return value if isinstance(value, torch.Tensor) and value.dim() == 2 and value.numel() else None


def _count_labels(batch: Any, counts: Counter[str]) -> None:
    if (labels := _field(batch, "labels")) is not None:
        empty = (labels == IGNORED_LABEL).all(1)
        counts.update(labelled=len(empty), empty=int(empty.sum()), empty_batches=int(empty.all()))


def _affordable(current: Pass, batch: Any) -> Any:
    """The vocabulary is real, so the logits of a real batch can take many gigabytes. Then fewer rows are collated."""
    tokens = _field(batch, "input_ids")
    fetcher: Any = getattr(current.iterator, "_dataset_fetcher", None)
    index = getattr(current.iterator, "latest_index", None)
    if tokens is None or not isinstance(index, list) or not hasattr(fetcher, "dataset") or None in index:
        return batch
    if current.batches == 1:
        rows = max(int(MOST_LOGITS * len(index) / (tokens.numel() * narrowed.vocabulary + 1)), 1 + job.fuller)
        rows = _agreed(f"rows-{_length(current.loader.dataset)}-{len(index)}", rows)
        current.most_rows = rows if rows < len(index) else None
    if current.most_rows is None:
        return batch
    shrunk("batch", [len(index)])
    return for_the_job(fetcher.fetch, index[: current.most_rows])


def _agreed(name: str, proposal: int) -> int:
    """The first rank to get here decides for all."""
    path = os.path.join(tempfile.gettempdir(), name)
    with contextlib.suppress(FileExistsError):
        os.symlink(str(proposal), path)
    return int(os.readlink(path))


def _fetch_the_rest(current: Pass) -> None:
    """It goes on with the job's own iterator, so these are the very batches that the job would get."""
    global _seconds_left
    if current.resting or not current.is_first or not current.batches:
        return
    current.resting = True
    # A trainer that reads ahead can take all of a short pass before it runs the model.
    _rows[id(current.loader.dataset)]["trains"] |= now.backwards > current.backwards and not (
        current.used or current.steps
    )
    started, allowed = time.monotonic(), max(_seconds_left, job.data_seconds / 4 if len(_rows) < 5 else 0)
    tell("fetching", line=current.line)
    while time.monotonic() - started < allowed and for_the_job(next, current.iterator, _passes) is not _passes:
        pass
    tell("fetched")
    _seconds_left -= time.monotonic() - started


def finish() -> dict[str, Any]:
    for current in list(_passes.values()):
        _fetch_the_rest(current)
    return {
        "data": [
            {**_rows[key], "total": total, "batches": batches, "line": current.line}
            for key, (current, total, batches) in _totals.items()
        ]
    }
