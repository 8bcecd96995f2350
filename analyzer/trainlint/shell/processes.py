"""Starting another program: wrappers are taken off, child shells are followed, and files written are noted."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainlint.model import Break, Span
from trainlint.shell.assignments import set_from_field
from trainlint.shell.chars import UNKNOWN, Chars
from trainlint.shell.command import Command, program_name
from trainlint.shell.flags import split_flags
from trainlint.shell.programs import PROGRAMS
from trainlint.shell.unwrapping import unwrap
from trainlint.shell.wrappers import SBATCH, SCRIPT_SUFFIXES, SHELLS
from trainlint.sources.documents import CONFIG_SUFFIXES
from trainlint.sources.shell.limits import check_nesting

if TYPE_CHECKING:
    from trainlint.shell.interpreter import Interpreter


_CONFIG_NAME = r"""(?<=["'\s])[\w./-]+\.(?:json|ya?ml)\b"""
# A job goes on only if these succeed, so `mkdir out && cd out` is followed.
_EXPECTED_TO_SUCCEED = ("conda", "cp", "echo", "ln", "mkdir", "module", "mv", "printf", "pwd", "rm", "sleep", "ulimit")
_ONLY_READ = ("cat", "diff", "ls", "rm", "stat")


@dataclass(frozen=True)
class Process:
    """One program about to start, in a state of its own."""

    shell: Interpreter
    span: Span
    breaks: tuple[Break, ...] = ()

    def start(self, fields: list[Chars]) -> bool | None:
        depth = 0
        while fields and (inner := unwrap(self.shell, fields, self.span)) is not None:
            fields, depth = inner, depth + 1
            check_nesting(depth)
        if not fields:
            return None
        name, arguments, state = program_name(fields[0]), fields[1:], self.shell.state
        if name in SHELLS:
            self._start_shell(arguments)
        elif name == "sbatch":
            self._submit(arguments)
        elif name.endswith(SCRIPT_SUFFIXES):
            self.shell.run_script(fields[0], arguments)
        elif [field.text for field in fields] == ["git", "rev-parse", "--show-toplevel"]:
            is_repository = self.shell.workspace.exists(os.path.join(self.shell.root, ".git"))
            state.print(Chars.of(self.shell.root if is_repository else None))
        elif name in PROGRAMS:
            state.print(PROGRAMS[name](arguments, state))
        else:
            self._record(fields)
            self._note_files(name, arguments)
        return True if name in _EXPECTED_TO_SUCCEED else None

    def _start_shell(self, arguments: list[Chars]) -> None:
        inline = False
        while arguments and re.match(r"[-+]", flag := arguments[0].text):
            inline = inline or re.fullmatch(r"-[a-z]*c[a-z]*", flag) is not None
            arguments = arguments[2 if re.fullmatch(r"[-+][a-z]*o", flag) else 1 :]
        if not arguments:
            self.shell.run_child(self.shell.state.stdin.as_code(), UNKNOWN, [])
        elif inline:
            self.shell.run_child(arguments[0].as_code(), (*arguments, UNKNOWN)[1], arguments[2:])
        else:
            self.shell.run_script(arguments[0], arguments[1:])

    def _submit(self, arguments: list[Chars]) -> None:
        flags = split_flags([field.word() for field in arguments], SBATCH, r"\.(?:sh|slurm|sbatch)$")
        exports = [argument.slice(len("--export=")) for argument in arguments if argument.text.startswith("--export=")]
        for field in Chars.join(exports, ",").find_all(r"\w+=[^,]*"):
            set_from_field(self.shell.state, field)
        rest = arguments[flags.end :]
        if rest:
            self.shell.run_script(rest[0], rest[1:], flags)
        else:
            wrapped = flags.options.get("wrap")
            code = Chars.of(wrapped.text) if wrapped else self.shell.state.stdin
            self.shell.run_child(code.as_code(), UNKNOWN, [], flags)

    def _record(self, fields: list[Chars]) -> None:
        state = self.shell.state
        self.shell.commands.append(
            Command(
                tuple(fields),
                self.span,
                state.cwd,
                state.cwd_known,
                state.environment,
                dict(state.written),
                self.breaks,
                state.slurm,
                state.mpirun,
                self.shell.obstacle,
                state.installs,
                state.reads_inline_pins,
            )
        )

    def _note_files(self, name: str, arguments: list[Chars]) -> None:
        state = self.shell.state
        operands = [argument for argument in arguments if not argument.text.startswith("-")]
        if name == "cat" and len(operands) == len(arguments):
            state.print(Chars.join(self.shell.content(operand) for operand in operands) if operands else state.stdin)
            return
        state.print(state.stdin if name == "tee" else UNKNOWN)
        in_place = name in ("sed", "perl", "yq") and any(re.match(r"-[a-zA-Z]*i|--in", a.text) for a in arguments)
        if name in ("cp", "mv", "ln", "rsync", "install"):
            self._mark_written(self._destinations(operands))
        elif name == "tee" or in_place:
            self._mark_written(operands)
        elif name.startswith("python") and (not arguments or arguments[0].text in ("-c", "-")):  # Inline code.
            self._mark_written(Chars.join([*arguments, state.stdin], " ").find_all(_CONFIG_NAME))
        elif name not in _ONLY_READ:
            # Any program may create the config that it is told the name of.
            named = [argument.replace(r"^[-\w]+=", Chars()) for argument in arguments]
            paths = [(field, state.path(field)) for field in named if field.text.endswith(CONFIG_SUFFIXES)]
            self._mark_written(
                [f for f, p in paths if p and p not in state.written and not self.shell.workspace.exists(p)]
            )

    def _destinations(self, operands: list[Chars]) -> list[Chars]:
        target = self.shell.state.path(operands[-1]) if operands else None
        if target and self.shell.workspace.is_dir(target):
            return [Chars.of(os.path.join(target, program_name(source))) for source in operands[:-1]]
        return operands[-1:]

    def _mark_written(self, names: Sequence[Chars]) -> None:
        state = self.shell.state
        state.written.update({path: UNKNOWN for name in names if (path := state.path(name))})
