"""Follows a script without running anything, and collects the programs that it would start."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

from trainlint.model import Cause, Fact, Obstacle, Problem, Span, Word
from trainlint.shell import slurm
from trainlint.shell.assignments import DECLARATIONS, assign, declare
from trainlint.shell.breaks import find_breaks
from trainlint.shell.builtins import BUILTINS, change_folder
from trainlint.shell.chars import EMPTY, UNKNOWN, Chars, Source
from trainlint.shell.command import Command
from trainlint.shell.conditions import extended_test, negate, plain_test
from trainlint.shell.control import Control
from trainlint.shell.expansion import Expander
from trainlint.shell.flags import Flags
from trainlint.shell.mounts import Mounts
from trainlint.shell.processes import Process
from trainlint.shell.refusals import as_meant, syntax_obstacle
from trainlint.shell.state import State, Variable
from trainlint.sources.shell.lexer import ASSIGNMENT, Token
from trainlint.sources.shell.limits import (
    MAX_NESTING,
    MAX_SCRIPT_BYTES,
    MAX_STEPS,
    MAX_VALUE_LENGTH,
    PastLimit,
    ScriptError,
)
from trainlint.sources.shell.parser import loose_commands, parse
from trainlint.sources.shell.syntax import (
    Block,
    Case,
    Chain,
    For,
    Function,
    If,
    Not,
    Pipeline,
    Simple,
    Statement,
    While,
)
from trainlint.sources.text import decode
from trainlint.sources.workspace import Unreadable, Workspace

_ACTIVATES = re.compile(r"activate|conda|rc\b|profile")


def _parse_source(path: str, content: bytes) -> Chars:
    return Chars.from_source(Source(decode(path, content)))


def read_code(workspace: Workspace, path: str) -> Chars:
    return workspace.parsed(path, _parse_source, MAX_SCRIPT_BYTES)


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


class Interpreter:
    def __init__(self, workspace: Workspace, root: str, start: str, entry: Span) -> None:
        self.workspace = workspace
        self.root = root
        self.start = start
        self.state = State(start)
        self.commands: list[Command] = []
        self.problems: list[Problem] = []
        self.paths_found: list[bool] = []
        """For each relative `cd` and script, whether it was there. It tells a good `start` from a bad one."""
        self.presumed: list[str] = []
        """The inputs that were read while empty or unset, which a real run may well supply."""
        self.suspended: list[State] = []
        """Paths that left by `break`, `continue` or `return`, waiting for the loop or function to end."""
        self.span = entry
        """The command being followed."""
        self.obstacle: Obstacle | None = None
        """Why bash will not get to that command."""
        self.mistakes: list[Obstacle] = []
        """The syntax errors that bash gets to."""
        self.tested: set[str] = set()
        """The paths whose existence the script asks about."""
        self.may_inherit_ranks = False
        self.forwards_arguments = False
        self.before_blanks: set[Span] = set()
        """The words that an empty variable follows."""
        self.sources_unseen = False
        """Whether it sources a file that is not in view, other than to activate an environment."""
        self.follows_scripts = True
        self.mounts: Mounts | None = None
        self.doubt = ""
        self.gpus: Fact[int] | None = None
        self.card: Word | None = None
        self.host_limit: Word | None = None
        """With `gpus`: what a job's file asks for on each node."""
        self._scripts: list[str] = []
        self._steps = 0
        self._depth = 0

    def in_project(self, path: str) -> bool:
        return is_inside(path, self.root)

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > MAX_STEPS:
            raise PastLimit(f"following the script takes more than the limit of {MAX_STEPS:,} steps")

    @contextmanager
    def stopping_at_limits(self) -> Iterator[None]:
        try:
            yield
        except ScriptError as error:
            self.problems.append(Problem(self.span, f"{error.reason}; the rest is not checked", error.cause))
        except RecursionError:
            self.problems.append(Problem(self.span, "nested too deeply; the rest is not checked", Cause.LIMIT))

    @contextmanager
    def subshell(self) -> Iterator[None]:
        """Only files, output and the status get out."""
        outer, mark = self.state, len(self.suspended)
        self.state = outer.copy()
        yield
        outer.written, outer.stdout, outer.status = self.state.written, self.state.stdout, self.state.status
        self.state = outer
        del self.suspended[mark:]

    def join(self, states: Sequence[State]) -> None:
        """Go on with what these paths agree on. Those that exit are dropped."""
        alive = [state for state in states if state.flow != "exit"] or [states[0]]
        self.state = next((state for state in alive if not state.flow), alive[0])
        for state in alive:
            if state.flow != self.state.flow:
                self.suspended.append(state)
            elif state is not self.state:
                self.state.absorb(state)

    def resume(self, flow: str, mark: int) -> None:
        """Take back the paths that left by `flow` since `mark`."""
        states = [self.state, *self.suspended[mark:]]
        del self.suspended[mark:]
        for state in states:
            state.flow = None if state.flow == flow else state.flow
        self.join(states)

    def run_code(self, code: Chars) -> None:
        script = parse(code.text)
        self.execute(script.body, code)
        if script.error and (code.known or script.error.cause is Cause.LIMIT):
            place = code.slice(script.error.offset, script.error.offset + 1).place
            reason = f"{script.error.reason}; the rest is not checked"
            self.problems.append(Problem(place.span if place else self.span, reason, script.error.cause))

    def _run_file(self, code: Chars, *, is_job: bool = False) -> None:
        """Where bash refuses the file, or its end, the commands that it was meant to run are still collected."""
        outer = self.obstacle
        refused, code = as_meant(code, is_job=is_job)
        self.obstacle = outer or refused
        script = parse(code.text)
        if found := syntax_obstacle(code, script):
            mistake, lost_from = found
            self.execute(parse(code.text[:lost_from]).body, code)
            self.obstacle, reached = self.obstacle or mistake, len(self.commands)
            with self.subshell():
                self.execute(Block(loose_commands(code.text, lost_from)), code)
            self.commands[reached:] = [replace(command, is_loose=True) for command in self.commands[reached:]]
            if not self.state.flow:
                self.mistakes.append(mistake)
        else:
            self.run_code(code)
        self.obstacle = outer

    def capture(self, code: Chars) -> Chars:
        """What `$(code)` gives."""
        listener, self.state.stdout = self.state.stdout, EMPTY
        with self.subshell():
            self.run_code(Chars.of("cat ") + code if code.text.lstrip().startswith("<") else code)
        output, self.state.stdout = self.state.stdout or EMPTY, listener
        return output.slice(0, len(output.text.rstrip("\n")))

    def content(self, name: Chars) -> Chars:
        """A small file of the project, or one that the script wrote."""
        path = self.state.path(name)
        if path in self.state.written:
            return self.state.written[path]
        try:
            if path and self.in_project(path):
                return self.workspace.parsed(path, _parse_source, MAX_VALUE_LENGTH // 10)
        except Unreadable as error:
            if error.problem.cause is Cause.LIMIT:
                return Chars.past(f"the limit of {MAX_VALUE_LENGTH // 10:,} bytes in a file that the shell reads")
        return UNKNOWN

    @contextmanager
    def opened(self, name: Chars) -> Iterator[Chars | None]:
        """A script's code; None if it is outside the project, is not there, or is being run already."""
        path, code = self.state.path(name), None
        if path and path in self.state.written:
            code = self.state.written[path]
        elif path and self.in_project(path):
            self.paths_found.append(self.workspace.is_file(path))
            try:
                code = read_code(self.workspace, path) if self.paths_found[-1] else None
            except Unreadable as error:
                self.problems.append(error.problem)
        is_running = path in self._scripts
        self._scripts.append(path or "")
        yield None if is_running else code
        self._scripts.pop()

    def source(self, name: Chars, arguments: Sequence[Chars]) -> None:
        with self.opened(name) as code:
            if code is None:
                if not _ACTIVATES.search(name.text):
                    self.sources_unseen = True
                    self.state.reopen_blanks(set(self.state.variables) - {"IFS"})
                return
            saved, outer, mark = self.state.get("BASH_SOURCE"), self.state.arguments, len(self.suspended)
            self.state.set("BASH_SOURCE", Chars.of(self.state.path(name)))
            self.state.arguments = tuple(arguments) or outer
            self._run_file(code)
            self.resume("return", mark)
            self.state.set("BASH_SOURCE", saved)
            self.state.arguments = outer if arguments else self.state.arguments

    def run_script(self, name: Chars, arguments: Sequence[Chars], submitted: Flags | None = None) -> None:
        with self.opened(name) as code:
            if code is not None and self.follows_scripts:
                self.run_child(code, Chars.of(self.state.path(name)), arguments, submitted)

    def run_child(
        self, code: Chars, program: Chars, arguments: Sequence[Chars], submitted: Flags | None = None
    ) -> None:
        """Become a new shell. `submitted` holds `sbatch`'s flags, which beat the script's header."""
        state = self.state
        state.variables = {name: Variable({"0": value}, True) for name, value in state.environment.items()}
        state.program, state.arguments, state.shadowed, state.export_all = program, tuple(arguments), None, False
        state.set("BASH_SOURCE", program)
        header = slurm.read_header(code) if submitted or state.slurm is None else []
        if header or submitted:
            flags, (first, *others) = submitted or Flags(), header or [Flags()]
            job = replace(flags, options=first.options | flags.options)
            slurm.start_job(state, (job, *others))
            if folder := job.options.get("chdir"):
                change_folder(self, [Chars.of(folder.text)])
        self._run_file(code, is_job=bool(header or submitted))

    def start_program(self, fields: Sequence[Chars], span: Span) -> None:
        """Without a shell, as a container or `subprocess` does."""
        self.span = span
        with self.subshell():
            Process(self, span).start(self._as_here(fields))

    def _as_here(self, fields: Sequence[Chars]) -> list[Chars]:
        return list(map(self.mounts.translate, fields) if self.mounts else fields)

    def execute(self, statement: Statement, code: Chars) -> None:
        if self.state.flow:
            return
        self.step()
        self._depth += 1
        if self._depth > MAX_NESTING * 3:
            raise PastLimit(f"statements and calls are nested deeper than the limit of {MAX_NESTING * 3}")
        control = Control(self, code)
        match statement:
            case Simple() if launcher := control.undecided_launcher(statement):
                control.run_with_each(launcher, statement)
            case Simple():
                self._run_simple(statement, Expander(self, code))
            case Block():
                self._run_block(statement, code)
            case Pipeline():
                self._run_pipeline(statement, code)
            case Not():
                self.execute(statement.statement, code)
                self.state.status = negate(self.state.status)
            case Function():
                self.state.functions[statement.name] = (code, statement.body)
            case Chain():
                control.run_chain(statement)
            case If():
                control.run_if(statement)
            case Case():
                control.run_case(statement)
            case For():
                control.run_for(statement)
            case While():
                control.run_while(statement)
        self._depth -= 1

    def _run_block(self, block: Block, code: Chars) -> None:
        if block.subshell:
            with self.subshell():
                self._run_block(replace(block, subshell=False), code)
            return
        if not block.statements:
            self.state.status = True
        with self._redirected(block.redirects, Expander(self, code)):
            for statement in block.statements:
                self.execute(statement, code)

    def _run_pipeline(self, pipeline: Pipeline, code: Chars) -> None:
        listener, stdin = self.state.stdout, self.state.stdin
        for stage in pipeline.stages:
            self.state.stdout = listener if stage is pipeline.stages[-1] else EMPTY
            with self.subshell():
                self.state.stdin = stdin
                self.execute(stage, code)
            stdin = self.state.stdout or EMPTY

    @contextmanager
    def _redirected(self, redirects: Sequence[Token], expander: Expander) -> Iterator[None]:
        stdin, output = None, None
        for redirect in redirects:
            operator, target = redirect.text.lstrip("01&"), expander.string(redirect.parts)
            if operator in ("<", "<<", "<<-", "<<<"):
                stdin = self.content(target) if operator == "<" else target
                stdin = stdin.replace(r"(?m)^\t+", EMPTY) if operator == "<<-" else stdin
                stdin = stdin + Chars.of("\n") if operator == "<<<" else stdin
            elif operator in (">", ">|", ">>", ">&"):
                output = (None if operator == ">&" else self.state.path(target), operator == ">>")
        outer_stdin, listener = self.state.stdin, self.state.stdout
        self.state.stdin = stdin or outer_stdin
        self.state.stdout = EMPTY if output else listener
        yield
        state = self.state
        state.stdin = outer_stdin if stdin else state.stdin
        if output:
            path, appends = output
            if path and not path.startswith("/dev/"):
                state.written[path] = (state.written.get(path, UNKNOWN) if appends else EMPTY) + (state.stdout or EMPTY)
            state.stdout = listener

    def _run_simple(self, command: Simple, expander: Expander) -> None:
        assignments = list(takewhile(lambda token: ASSIGNMENT.match(token.text), command.words))
        words = command.words[len(assignments) :]
        if extent := words or assignments:
            place = expander.code.slice(extent[0].start, extent[-1].end).place
            self.span = place.span if place else self.span
        span = self.span
        if not words:
            with self._redirected(command.redirects, expander):
                for token in assignments:
                    assign(token, expander)
            if not any(part.kind in ("command", "backticks") for token in assignments for part in token.parts):
                self.state.status = True
        elif words[0].kind == "arithmetic":
            value = expander.number(words[0].parts)
            self.state.status = None if value is None else value != 0
        elif words[0].text == "[[":
            outcome = extended_test(words[1:-1], expander)
            self.state.status = outcome
        elif words[0].text in DECLARATIONS:
            declare(words[0].text, words[1:], expander)
            self.state.status = True
        elif fields := expander.fields(words):
            process = Process(self, span, find_breaks(command, expander))
            with self._redirected(command.redirects, expander), self._exported(assignments, expander):
                outcome = self._call(self._as_here(fields), process, expander)
                self.state.status = outcome

    @contextmanager
    def _exported(self, assignments: Sequence[Token], expander: Expander) -> Iterator[None]:
        """`NAME=value command` sets NAME for that command only."""
        names = [match[1] for token in assignments if (match := ASSIGNMENT.match(token.text))]
        saved = {name: self.state.variables.get(name) for name in names}
        for token in assignments:
            name = assign(token, expander)
            self.state.variables[name] = replace(self.state.variables[name], exported=True)
        yield
        self.state.restore(saved)

    def _call(self, fields: list[Chars], process: Process, expander: Expander) -> bool | None:
        name, arguments = fields[0].text, fields[1:]
        if name in self.state.functions:
            return self._call_function(*self.state.functions[name], arguments)
        if name in ("[", "test"):
            return plain_test(arguments[:-1] if name == "[" else arguments, expander)
        if name in BUILTINS:
            return BUILTINS[name](self, arguments)
        if name == "printf" and len(arguments) > 1 and arguments[0].text == "-v":
            self.state.set(arguments[1].text, UNKNOWN)
        with self.subshell():
            status = process.start(fields)
        if name == "exec" and arguments:
            self.state.flow = "exit"
        return status

    def _call_function(self, code: Chars, body: Statement, arguments: list[Chars]) -> bool | None:
        outer_arguments, outer_shadowed, mark = self.state.arguments, self.state.shadowed, len(self.suspended)
        self.state.arguments, self.state.shadowed = tuple(arguments), {}
        self.execute(body, code)
        self.resume("return", mark)
        self.state.restore(self.state.shadowed or {})
        self.state.arguments = outer_arguments
        self.state.shadowed = None if outer_shadowed is None else dict(outer_shadowed)
        return self.state.status
