"""How a run is started."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trainlint.model.config import Node
from trainlint.model.fact import Fact
from trainlint.model.finding import Remedy, Replace
from trainlint.model.span import Problem, Reason, Span
from trainlint.model.versions import Versions

Launcher: TypeAlias = Literal["python", "torchrun", "torch.distributed.launch", "deepspeed", "accelerate", "mpirun"]
Tool: TypeAlias = Literal["llamafactory", "axolotl", "swift", "trl"]

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
"""What a distributed launcher sets for each process."""


@dataclass(frozen=True, slots=True)
class Word:
    """One word of a command after expansion."""

    text: str | None
    """None where it depends on something outside the files."""
    span: Span | None = None
    literal: Span | None = None
    """Where the whole text is spelt out: in the command, or in the variable that it came from."""
    via: tuple[Reason, ...] = ()
    """The assignments that it was expanded from."""
    prefix: str = ""
    """The known start of an unknown word, such as `--output_dir=`."""
    assigned: Word | None = None
    """In `name=value`, the value alone, with its own `span` and `literal`."""
    suffix: str = ""
    """The known end of an unknown word, such as `/train.py`."""


@dataclass(frozen=True, slots=True)
class Break:
    """A mistake that ends a command before the words that were meant to follow."""

    kind: Literal["space", "comment", "blank-line", "crlf", "missing-backslash", "glued"]
    span: Span
    lost: tuple[Word, ...] = ()
    repair: Replace | None = None
    """The edit that would join the two lines."""


@dataclass(frozen=True, slots=True)
class Obstacle:
    """What stops a launch, or bends it: "`subject` will `outcome`", or "may" where there is a `doubt`."""

    subject: str
    outcome: str
    reasons: tuple[Reason, ...]
    advice: str
    symptom: str = ""
    remedy: Remedy | None = None
    doubt: str = ""
    stops: bool = True
    """False where the job still trains, though not as asked."""
    topic: Literal["file", "target", "launcher", "topology"] = "topology"
    """Which rule reports it, where it is found as the launch is read."""


@dataclass(frozen=True)
class Slurm:
    """An allocation. Options are keyed by their long name (`ntasks-per-node`); `srun`'s beat `#SBATCH`'s."""

    options: Mapping[str, Word] = field(default_factory=dict)
    srun: Span | None = None
    """The `srun` word, where the command runs under it."""
    nodes: Fact[int] = field(default_factory=Fact)
    tasks: Fact[int] = field(default_factory=Fact)
    tasks_per_node: Fact[int] = field(default_factory=Fact)
    gpus_per_node: Fact[int] = field(default_factory=Fact)
    step_options: tuple[str, ...] = ()
    """Which of `options` were given to `srun` itself."""
    gpus_per_task: Fact[int] = field(default_factory=Fact)
    """How many GPUs each task sees, where `srun` binds it to its own."""


@dataclass(frozen=True)
class Launch:
    """One launch command. It starts a `script`, a `module` or a `tool`; with none of them the target is unknown."""

    span: Span
    """From the first word of the command to the last."""
    cwd: str
    launcher: Launcher = "python"
    options: Mapping[str, Word] = field(default_factory=dict)
    """The launcher's own flags, by long name with underscores. A bare switch has the text "true"."""
    script: str | None = None
    module: str | None = None
    tool: Tool | None = None
    subcommand: str | None = None
    arguments: tuple[Word, ...] = ()
    """What the target receives, after any subcommand."""
    rank_flag: str | None = None
    """`--local_rank` or `--local-rank`, where the launcher certainly passes it ahead of `arguments`."""
    env: Mapping[str, Word] = field(default_factory=dict)
    distributed: Fact[bool] = field(default_factory=Fact)
    """Whether the rank variables are set, which they can be for a single process."""
    processes: Fact[int] = field(default_factory=Fact)
    """The world size."""
    nodes: Fact[int] = field(default_factory=Fact)
    visible_gpus: Fact[int] = field(default_factory=Fact)
    slurm: Slurm | None = None
    accelerate: Node | None = None
    """`accelerate launch`'s settings in the shape of its YAML, flags merged in; `open` if the YAML was not read."""
    accelerate_file: Node | None = None
    """That YAML as written."""
    breaks: tuple[Break, ...] = ()
    written: Mapping[str, Node | None] = field(default_factory=dict)
    """Files that the script writes or edits first, by absolute path, with their content if it is a known config."""
    missing: tuple[MissingFile, ...] = ()
    unreadable: tuple[Problem, ...] = ()
    unchecked: tuple[Problem, ...] = ()
    local_processes: Fact[int] = field(default_factory=Fact)
    """How many processes the launcher starts on each node."""
    target: Word | None = None
    """The word that names the script or module."""
    cwd_known: bool = True
    """False where no path or `cd` settles it, or a `cd` could not be followed; `cwd` is then the likeliest folder."""
    obstacles: tuple[Obstacle, ...] = ()
    flags: tuple[Word, ...] = ()
    """The launcher's own flags as they are spelt, where the command starts the launcher itself."""
    may_inherit_ranks: bool = False
    """The script reads a rank variable that it does not set, or sources an unseen file: a scheduler may set them."""
    fetched: tuple[str, ...] = ()
    """The names of the files and folders that earlier commands download, unpack or copy."""
    earlier_scripts: tuple[str, ...] = ()
    """The Python scripts that run before it."""
    folders: tuple[str, ...] = ()
    """Those that earlier commands make."""
    may_get_more: bool = False
    """The script reads `"$@"`, which is taken to be empty, so its user may add to `arguments`."""
    before_blanks: tuple[Span, ...] = ()
    """The words that an empty variable follows. The environment or an edit may yet fill it."""
    fixed_paths: tuple[str, ...] = ()
    """Where `cwd` is not known: the words that name the same file from every folder."""
    installs: tuple[Word, ...] = ()
    """The requirements that a wrapper installs for it, as `uv run --with` does."""
    reads_inline_pins: bool = False
    """`uv run` starts the script, so its inline metadata, if it has any, replaces the project's requirements."""
    trainer: str | None = None
    """A trainer of which only the launch is modelled, such as verl."""
    card: Word | None = None
    """The GPU that a job's file asks for."""
    host_limit: Word | None = None
    """The memory to which it limits its container, as Kubernetes writes it."""
    doubt: str = ""
    """Why the command may not be run as it stands, or not on the project's files. Such a launch gives no error."""

    @property
    def limits_host(self) -> bool:
        return bool(self.host_limit or (self.slurm and any(name.startswith("mem") for name in self.slurm.options)))


@dataclass(frozen=True, slots=True)
class MissingFile:
    """A config path that is fully known, lies in the project, and is neither there nor written by the run."""

    path: str
    role: str
    """Such as "DeepSpeed config"."""
    named: Fact[str]
    """The path as the run spells it. Not `known` where the run may not get to open it."""
    nearest: str | None = None
    """The likeliest existing file, spelt as the run would have to."""


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    capability: tuple[int, int] | None
    """CUDA compute capability; None for other makers' cards."""
    memory: tuple[int, ...] = ()
    """The bytes that it offers, for each size that the name can mean, smallest first."""


@dataclass(frozen=True)
class Plan:
    """All that is known of a run before its code and configs are evaluated."""

    entry: Span
    root: str
    """The project's folder. Paths outside it are unchecked, never faults."""
    launch: Launch | None = None
    file: str | None = None
    """The script, notebook or trainer config, for a run with no launch command."""
    deepspeed: str | None = None
    """A DeepSpeed config that the user attached; it beats any that the run names."""
    accelerate: Node | None = None
    """An accelerate config that the user attached, for a run with no launch command."""
    trainer_config: str | None = None
    """A YAML or JSON of arguments, named together with the script in `file`."""
    code: tuple[str, ...] = ()
    """More Python files that the user named as part of this run."""
    nearby_deepspeed: tuple[str, ...] = ()
    """The project's DeepSpeed configs. Where nothing says which one is used, they support a warning at most."""
    models: Mapping[str, str] = field(default_factory=dict)
    """The local folder that stands for a hub id or a path, for all under a path, or with `*` for any model."""
    versions: Versions = field(default_factory=Versions)
    gpu: Fact[Gpu] = field(default_factory=Fact)
    estimates_memory: bool = False
    """There is a limit to hold the run's memory against, or the command shows it."""
