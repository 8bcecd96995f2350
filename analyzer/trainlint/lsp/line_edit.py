"""What an edit does to a file's lines, and to the spans that point into it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from trainlint.model import Span
from trainlint.sources.text import Text, shared_ends


@dataclass(frozen=True)
class LineEdit:
    """The lines after `above`, up to and including `old_end`, became those up to `new_end`."""

    above: int
    old_end: int
    new_end: int

    @classmethod
    def between(cls, earlier: Text, current: Text) -> LineEdit:
        old, new = earlier.lines(), current.lines()
        above, below = shared_ends(old, new)
        return cls(above, len(old) - below, len(new) - below)

    def nearest(self, span: Span) -> Span:
        """Where a span of the earlier text is now. One in the edited lines stays within them."""
        return replace(span, line=self._line(span.line), end_line=self._line(span.end_line))

    def _line(self, line: int) -> int:
        if line <= self.above:
            return line
        if line > self.old_end:
            return line + self.new_end - self.old_end
        return min(line, max(self.new_end, self.above + 1))
