"""Suggestions for a name that its receiver does not know."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from trainlint.model import Change, Remedy, Replace, SetVersion, Span, Version
from trainlint.model.versions import release

SIMILAR = 0.8
USE_THE_COUNT = (
    "divide the summed loss by it where it is not None, and multiply by the number of processes under "
    "`average_tokens_across_devices`; or keep a mean, and set `model_accepts_loss_kwargs = False` on the built trainer"
)


def nearest(name: str, candidates: Iterable[str], cutoff: float = SIMILAR) -> str | None:
    by_lowered = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name.lower(), by_lowered, n=1, cutoff=cutoff)
    return by_lowered[matches[0]] if matches else None


def respell(span: Span | None, old: str, new: str, may_hold_value: bool = False) -> tuple[Change, ...]:
    """The edit that renames a key, keyword or flag. `span` is the name, bare or quoted, or else `name=value`."""
    if span is None:
        return ()
    spare = span.end_column - span.column - len(old) if span.line == span.end_line else None
    quoted = spare == len('""') and not old.startswith("-")
    if (spare is not None and spare < 0) or (quoted and may_hold_value):  # `"name"` is as long as `name=x`
        return ()
    start = span.column + quoted
    return (Replace(Span(span.path, span.line, start, span.line, start + len(old), span.cell), new),)


def install_accepting(version: Version, releases: Sequence[str]) -> Remedy:
    """Of the sorted releases that accept a name, the next one after `version`, or else the last."""
    later = (one for one in releases if version.low and release(one) > version.low)
    choice = next(later, releases[-1] if releases else None)
    return install(version.library, choice) if choice else Remedy("", ())


def install(library: str, version: str) -> Remedy:
    return Remedy(f"install {library} {version}", (SetVersion(library, version),))
