"""Whether a call fits a function, as declarations.py spells one."""

from __future__ import annotations

from typing import NamedTuple


class Shape(NamedTuple):
    """What a call is certain to pass."""

    positional: int
    keywords: tuple[str, ...] = ()
    complete: bool = True
    """It passes nothing else."""


class Misfit(NamedTuple):
    message: str
    """Python's words, after the function's name."""
    keyword: str = ""
    """Set where it is a keyword that is not taken."""
    accepted: tuple[str, ...] = ()


def misfits(parameters: str, shape: Shape) -> list[Misfit]:
    """Each keyword that is not taken, or else the first other fault."""
    parts = [part for part in parameters.split(",") if part]
    named = [part.rstrip("=") for part in parts if not part.startswith("*")]
    ordered = named[: next((index for index, part in enumerate(parts) if part.startswith("*")), len(parts))]
    unknown = [] if "**" in parts else [keyword for keyword in shape.keywords if keyword not in named]
    if unknown:
        return [Misfit(f"got an unexpected keyword argument '{name}'", name, tuple(named)) for name in unknown]
    if shape.positional > len(ordered) and "*args" not in parts:
        least = sum(name in parts for name in ordered)
        takes = f"from {least} to {len(ordered)}" if least < len(ordered) else least
        noun, verb = "argument" if takes == 1 else "arguments", "was" if shape.positional == 1 else "were"
        return [Misfit(f"takes {takes} positional {noun} but {shape.positional} {verb} given")]
    filled = ordered[: shape.positional]
    twice = [Misfit(f"got multiple values for argument '{name}'") for name in filled if name in shape.keywords]
    lacking = [name for name in named if name in parts and name not in (*filled, *shape.keywords) and shape.complete]
    if lacking and not twice:
        count = f"{len(lacking)} required argument{'s' * (len(lacking) > 1)}"
        return [Misfit(f"missing {count}: {', '.join(map(repr, lacking))}")]
    return [] if "**" in parts else twice[:1]  # The parameter may be positional only.
