"""A result that read only parts of a file holds while those parts move, unless it cites one of the lines that moved."""

from __future__ import annotations

import io
import pickle
from typing import Any

from trainlint.model import Span
from trainlint.sources.python.module import WHOLE, place_of
from trainlint.sources.workspace import Reads


def note_places(result: object, reads: Reads) -> None:
    in_part = {path for path, _ in reads.asked if (path, WHOLE) not in reads.asked}
    try:
        cited = [span for span in _spans_in(result) if span.path in in_part] if in_part else []
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):  # A plugin's finding may hold anything.
        reads.asked.update((path, WHOLE) for path in in_part)
    else:
        reads.asked.update((span.path, place_of(line)) for span in cited for line in (span.line, span.end_line))


def _spans_in(result: object) -> list[Span]:
    spans = []

    class Walker(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if type(value) is not Span:
                return NotImplemented
            spans.append(value)
            return tuple, ()

    Walker(io.BytesIO()).dump(result)
    return spans
