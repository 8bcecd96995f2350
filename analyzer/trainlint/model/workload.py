"""What decides how much memory a run needs, beyond its other facts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainlint.model.config import Node
from trainlint.model.fact import Fact


@dataclass(frozen=True)
class Workload:
    config: Node
    """The plain values of the model's config, as it was loaded."""
    settings: Mapping[str, Fact[object]] = field(default_factory=dict)
    """Those that the script or the framework gives, under the names that `stacks/run/workload.py` lists."""
    unmodelled: tuple[str, ...] = ()
    """What the run uses that changes its memory in a way that is not modelled, such as tensor parallelism."""
    doubts: tuple[str, ...] = ()
    """Why the model on the GPU may not be just what its config describes."""

    def __getitem__(self, name: str) -> Fact[object]:
        """A setting that nothing gives is known to be None."""
        return self.settings.get(name) or Fact.of(None)
