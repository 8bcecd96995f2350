"""How much memory a run needs: a pure function of its `Run`. docs/memory.md has the method and its error."""

from trainlint.memory.estimate import Estimate, NoEstimate, estimate, gib

__all__ = ["Estimate", "NoEstimate", "estimate", "gib"]
