"""Run a job so that it changes nothing: docs/confinement.md says what is guaranteed."""

from trainlint.runtime.dry_run.confinement.box import Confined, Note

__all__ = ["Confined", "Note"]
