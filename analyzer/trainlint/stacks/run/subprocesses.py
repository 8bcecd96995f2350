"""The launches that a Python script starts with `subprocess` or `os`."""

from __future__ import annotations

import ast
import re
from functools import partial
from typing import TYPE_CHECKING

from trainlint.launch import Found
from trainlint.launch.carriers import Job
from trainlint.launch.carriers.embedded import export, read_source, unquoted
from trainlint.launch.search import read_job
from trainlint.model import Plan, Problem, Span
from trainlint.script.containers import Dict, List
from trainlint.script.evaluator import Evaluator
from trainlint.script.process import WRITTEN, Process
from trainlint.script.values import NONE, Call, Const, External, Items, Obj, Unknown, Value, constant, is_none
from trainlint.shell.builtins import change_folder
from trainlint.shell.chars import UNKNOWN, Chars, Place
from trainlint.shell.interpreter import Interpreter
from trainlint.sources.workspace import Unreadable, Workspace
from trainlint.stacks.run.start import start

if TYPE_CHECKING:
    from trainlint.script.functions import Frame

MAX_COMMANDS = 32
_STARTERS = re.compile(r"subprocess\.(?:run|call|check_call|check_output|Popen)|os\.(?:system|popen|exec[lv]p?e?)")
_DECIDE_THE_LAUNCH = ("CUDA_VISIBLE_DEVICES", "FORCE_TORCHRUN", "NPROC_PER_NODE", "NNODES")


class _PartlyKnown(Unknown):
    """A string with unknown stretches."""

    __slots__ = ("text",)
    text: Chars


class _Starter(Evaluator):
    """Notes each command, on whichever path, as the shell's interpreter does."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.found: dict[Span, list[Found]] = {}
        self._latest: dict[ast.AST, Value] = {}
        self._spelt: dict[str, Chars] = {}
        """Where each string that the script builds was written."""

    def evaluate(self, node: ast.expr, frame: Frame) -> Value:
        value = self._latest[node] = super().evaluate(node, frame)
        if isinstance(node, ast.JoinedStr):
            text = self._formatted(node, frame.scope.code.span(node))
        elif (
            isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and self._is_text(self._latest.get(node.left))
        ):
            text = self._text(self._latest[node.left]) + self._text(self._latest[node.right])
        else:
            return value
        if text.known and text.text == constant(value):
            self._spelt[text.text] = text
        elif not isinstance(value, Const):
            value = self._latest[node] = _PartlyKnown(exists=True)
            value.text = text
        return value

    def call(self, callee: Value, call: Call) -> Value:
        if isinstance(callee, External) and call.span and _STARTERS.fullmatch(callee.name):
            found = self.found.setdefault(call.span, [])
            if len(found) < MAX_COMMANDS:
                process = self.process
                shell = Interpreter(process.workspace, process.root, process.started_in, call.span)
                found.append(read_job(shell, Job(partial(self._start, callee.name, call), is_elsewhere=True))[0])
        return super().call(callee, call)

    def _start(self, name: str, call: Call, shell: Interpreter) -> None:
        self._inherit(call, shell)
        command = call.get(0, "args")
        if name.startswith("os.exec"):
            command = call.get(1) if name.startswith("os.execv") else Items(tuple(call.args[1:]))
        if not isinstance(command, List | Items):
            shell.run_code(self._text(command))
            return
        words = self.elements(command)
        fields = [self._text(word) for word in words.items]
        shell.start_program([*fields, *([UNKNOWN] if words.sampled else [])], shell.span)

    def _inherit(self, call: Call, shell: Interpreter) -> None:
        for folder in (self.process.cwd, call.get(None, "cwd")):
            if not is_none(folder):
                change_folder(shell, [self._text(folder)])
        for key in self.process.changes.slots:
            if isinstance(key, tuple) and key[0] is WRITTEN:
                shell.state.written[key[1]] = UNKNOWN
        given = call.get(None, "env")
        variables = self.environment if is_none(given) else given
        if variables is not self.environment and (not isinstance(variables, Dict) or variables.open):
            for name in _DECIDE_THE_LAUNCH:
                export(shell, name, UNKNOWN)
        for name, value in variables.slots.items() if isinstance(variables, Obj) else ():
            if isinstance(name, str) and value is not NONE and (isinstance(value, Const) or "RANK" not in name):
                export(shell, name, self._text(value))

    def _is_text(self, value: Value | None) -> bool:
        return isinstance(value, _PartlyKnown) or (isinstance(value, Const) and isinstance(value.value, str))

    def _formatted(self, node: ast.JoinedStr, span: Span) -> Chars:
        parts, place = [], self._place(span)
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                is_plain = part.format_spec is None and part.conversion == -1
                parts.append(self._text(self._latest.get(part.value, NONE)) if is_plain else UNKNOWN)
            elif isinstance(part, ast.Constant):
                parts.append(unquoted(str(part.value), *place) if place else Chars.of(str(part.value)))
                if place and (written := parts[-1].place):
                    place = place._replace(start=written.end)
        return Chars.join(parts)

    def _text(self, value: Value) -> Chars:
        if isinstance(value, _PartlyKnown):
            return value.text
        if value == External("sys.executable"):
            return Chars.of("python")
        if not isinstance(value, Const):
            return UNKNOWN
        text, literal = str(value.value), value.literal
        if literal and literal.path.endswith(".py") and (place := self._place(literal)):
            return unquoted(text, *place)
        cited = next((reason.span for reason in value.reasons if reason.span), None)
        return self._spelt.get(text) or Chars.of(text).seen_at(self._place(cited) if cited else None)

    def _place(self, span: Span) -> Place | None:
        try:
            source = read_source(self.process.workspace, span.path)
        except Unreadable:
            return None
        return Place(source, *source.text.offsets(span))


def launches_started(plan: Plan, workspace: Workspace) -> Found:
    ev = start(plan, workspace, _Starter).ev
    assert isinstance(ev, _Starter)
    found = [each for at_call in ev.found.values() for each in at_call]
    launches = [launch for each in found for launch in each.launches]
    problems = [problem for each in found for problem in each.problems]
    if not (launches or problems):
        reason = "a launch that this script starts is not followed; give it after `--`, or declare it under `runs`"
        script = plan.launch.script if plan.launch else plan.file
        problems.append(Problem(next(iter(ev.found), Span(script or plan.entry.path)), reason))
    distinct = (launch for index, launch in enumerate(launches) if launch not in launches[:index])
    return Found(tuple(distinct), tuple(dict.fromkeys(problems)))
