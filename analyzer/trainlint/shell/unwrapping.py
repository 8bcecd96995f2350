"""What a wrapper, such as `srun` or `uv run`, does to the command inside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from trainlint.model import Node, Span, Word
from trainlint.shell import slurm
from trainlint.shell.assignments import set_from_field
from trainlint.shell.builtins import change_folder
from trainlint.shell.chars import UNKNOWN, Chars
from trainlint.shell.command import program_name
from trainlint.shell.flags import Flags, split_flags
from trainlint.shell.state import Variable
from trainlint.shell.wrappers import LAUNCHERS, PYTHON, SHELLS, WRAPPERS
from trainlint.shell.written import parse_written
from trainlint.sources.shell.lexer import ASSIGNMENT

if TYPE_CHECKING:
    from trainlint.shell.interpreter import Interpreter

# Not every wrapper: `env` and `time` are also the names of environments and files.
_INNER_COMMAND = rf"(?:^|/)(?:{'|'.join((PYTHON.pattern, *LAUNCHERS, *SHELLS))}|singularity|apptainer)$|\.(?:py|sh)$"
_FOLDER_OPTIONS = frozenset({"chdir", "directory", "cwd", "pwd", "working_dir"})


class _Wrapped(NamedTuple):
    span: Span
    flags: Flags
    own: list[Chars]
    """The wrapper's flags and their values."""
    inner: list[Chars]

    def values(self, *flags: str) -> list[Chars]:
        """Of a flag that may be repeated."""
        following = zip(self.own, [*self.own[1:], UNKNOWN], strict=False)
        return [
            field.slice(field.text.index("=") + 1) if "=" in field.text else after
            for field, after in following
            if field.text.partition("=")[0] in flags
        ]


def unwrap(shell: Interpreter, fields: list[Chars], span: Span) -> list[Chars] | None:
    """The command inside a wrapper; None if this is no wrapper."""
    words = [program_name(fields[0]), *(field.text for field in fields[1:3])]
    name = next((name for count in (1, 2, 3) if (name := " ".join(words[:count])) in WRAPPERS), None)
    if name is None:
        return None
    wrapper, rest, effect = WRAPPERS[name], fields[len(name.split()) :], _EFFECTS.get(name)
    rest = _without_pairs(rest) if effect is _mpirun else rest
    flags = split_flags([field.word() for field in rest], wrapper, _INNER_COMMAND)
    inner = rest[flags.end + (0 if flags.opaque else wrapper.operands) :]
    if flags.opaque and inner and inner[0].text.endswith(".py"):
        inner = rest[flags.end - 1 :]  # The unknown word is the launcher.
    if effect:
        inner = effect(shell, _Wrapped(fields[0].word().span or span, flags, rest[: flags.end], inner))
    for option in flags.options.keys() & _FOLDER_OPTIONS:
        change_folder(shell, [Chars.of(flags.options[option].text)])
    return inner


def _srun(shell: Interpreter, wrapped: _Wrapped) -> list[Chars]:
    slurm.start_step(shell.state, wrapped.flags, wrapped.span)
    return wrapped.inner


def _mpirun(shell: Interpreter, wrapped: _Wrapped) -> list[Chars]:
    shell.state.mpirun = wrapped.flags
    return wrapped.inner


def _without_pairs(fields: list[Chars]) -> list[Chars]:
    """Drop mpirun's flags that take two values."""
    starts = [i for i, field in enumerate(fields) if field.text in ("--mca", "-mca", "--gmca", "-genv", "-env")]
    dropped = {start + offset for start in starts for offset in range(3)}
    return [field for index, field in enumerate(fields) if index not in dropped]


def _env(shell: Interpreter, wrapped: _Wrapped) -> list[Chars]:
    state, options, fields = shell.state, wrapped.flags.options, wrapped.inner
    if options.keys() & {"i", "ignore_environment"}:
        state.variables = {}
    if "unset" in options:
        state.variables[options["unset"].text or ""] = Variable()
    while fields and ASSIGNMENT.match(fields[0].text):
        set_from_field(state, fields[0])
        fields = fields[1:]
    return fields


def _uv_run(shell: Interpreter, wrapped: _Wrapped) -> list[Chars]:
    """uv reads a script's inline metadata only where the script itself is the command."""
    lists = [shell.content(name) for name in wrapped.values("--with-requirements")]
    lists += (value.replace(r",(?=\s*[A-Za-z])", Chars.of("\n")) for value in wrapped.values("--with", "-w"))
    shell.state.installs += tuple(line.word() for found in lists for line in found.find_all(r"(?m)^[^#\n]*[^#\s]"))
    if wrapped.flags.options.keys() & {"m", "module"}:
        return [Chars.of("python"), Chars.of("-m"), *wrapped.inner]
    shell.state.reads_inline_pins = bool(wrapped.inner) and wrapped.inner[0].text.endswith(".py")
    return wrapped.inner


def _ray_job(shell: Interpreter, wrapped: _Wrapped) -> list[Chars]:
    """dashboard/modules/job/cli.py of Ray 2.50.1. The job gets the cluster's variables, which may not be these."""
    state = shell.state
    texts = [("_.json", text) for text in wrapped.values("--runtime-env-json")]
    texts += (("_.yaml", shell.content(name)) for name in wrapped.values("--runtime-env"))
    runtime = (parse_written(*texts[0]) if texts else None) or Node({})
    for name in state.environment:
        state.set(name, UNKNOWN)
    for name, node in (runtime.get("env_vars") or Node({})).entries.items():
        state.set(name, Chars.of(str(node.value) if node.known else None), export=True)
    if (packages := runtime.get("pip", "packages") or runtime.get("pip")) and isinstance(packages.value, tuple):
        state.installs += tuple(Word(str(node.value), node.span) for node in packages.value)
    if "working_dir" not in wrapped.flags.options:
        if folder := runtime.get("working_dir"):
            change_folder(shell, [Chars.of(str(folder.value) if folder.known else None)])
        else:
            state.cwd_known = False  # It is wherever Ray was started.
    return wrapped.inner


_EFFECTS: dict[str, Callable[[Interpreter, _Wrapped], list[Chars]]] = {
    "env": _env,
    "mpiexec": _mpirun,
    "mpirun": _mpirun,
    "ray job submit": _ray_job,
    "srun": _srun,
    "uv run": _uv_run,
}
