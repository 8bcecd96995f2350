"""What trainlint asks of the ranks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Job:
    cwd: str
    arguments: list[str] = field(default_factory=list)
    script: str | None = None
    module: str | None = None
    tool: str | None = None
    """A framework whose command starts the job. `module` is then its subcommand."""
    rank_flag: str | None = None
    accelerate: dict[str, str] | None = None
    """The flags of `accelerate launch`."""
    accelerate_config: Any = None
    """Its config, where that is not a file."""
    variables: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    files: dict[str, Any] = field(default_factory=dict)
    """With `folders`, what the shell script makes before the launch."""
    models: dict[str, str] = field(default_factory=dict)
    distributed: bool = False
    ranks: int = 1
    real_ranks: int | None = 1
    devices: int = 1
    """How many GPUs the job is told of."""
    flash_attn: bool = False
    """Whether to stand in for flash-attn even if it is not installed."""
    data_seconds: float = 10

    # A failure counts only if it comes again at another size.
    fuller: bool = False
    """The real head size, more layers, and longer loops."""
    deep: bool = False
    """The real depth too, and a small model stays as it is."""
    whole: bool = False
    """Evaluations and series of epochs are cut only if they are very long."""

    @property
    def steps(self) -> int:
        return 4 if self.fuller else 3
