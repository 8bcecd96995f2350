"""Branches and loops. Where a condition is unknown, each arm is followed and what they agree on is kept."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from trainlint.shell.arithmetic import calculate
from trainlint.shell.chars import PAST_ITERATIONS, UNKNOWN, Chars
from trainlint.shell.conditions import any_of
from trainlint.shell.expansion import Expander
from trainlint.shell.patterns import matches
from trainlint.shell.state import Variable
from trainlint.shell.wrappers import STARTER
from trainlint.sources.shell.lexer import ASSIGNMENT
from trainlint.sources.shell.limits import MAX_ITERATIONS
from trainlint.sources.shell.syntax import Block, Case, Chain, For, If, Simple, Statement, While, simple_commands

if TYPE_CHECKING:
    from trainlint.shell.interpreter import Interpreter

_Arm = Callable[[], None]


@dataclass(frozen=True)
class Control:
    shell: Interpreter
    code: Chars

    def _arm(self, statement: Statement) -> _Arm:
        return partial(self.shell.execute, statement, self.code)

    def run_if(self, statement: If) -> None:
        mark = len(self.shell.presumed)
        self.shell.execute(statement.condition, self.code)
        if any(not name.isidentifier() and name for name in self.shell.presumed[mark:]):
            self._await_arguments(statement)
        self._choose(self.shell.state.status, self._arm(statement.then), self._arm(statement.otherwise), mark)

    def _await_arguments(self, skipped: Statement) -> None:
        """A script that is run with arguments fills these variables, so an empty default is not their value."""
        if not self.shell.state.arguments and self.shell.state.shadowed is None:
            self.shell.state.reopen_blanks(_filled_by(skipped))

    def run_chain(self, chain: Chain) -> None:
        mark = len(self.shell.presumed)
        self.shell.execute(chain.first, self.code)
        self._continue_chain(chain.rest, mark)

    def _continue_chain(self, links: Sequence[tuple[bool, Statement]], mark: int) -> None:
        index = 0
        while index < len(links):
            wanted, end = links[index][0], index + 1
            status = self.shell.state.status
            # In `a && b && c`, c runs only on the path where b did.
            while status is None and end < len(links) and links[end][0] == wanted:
                end += 1
            taken = self._arm(Chain(links[index][1], tuple(links[index + 1 : end])))
            self._choose(None if status is None else status == wanted, taken, partial(self._settle, not wanted), mark)
            index = end

    def _settle(self, status: bool) -> None:
        self.shell.state.status = status

    def _choose(self, outcome: bool | None, then: _Arm, otherwise: _Arm, mark: int) -> None:
        if self.shell.state.flow:
            return
        if outcome is None:
            self._follow_each([then, otherwise])
        else:
            self._follow_presumed(then if outcome else otherwise, [otherwise if outcome else then], mark)

    def _follow_presumed(self, arm: _Arm, others: Sequence[_Arm], mark: int) -> None:
        """Follow the arm that was chosen. If it exits for want of an input, that input must be given in real use."""
        shell = self.shell
        inputs = shell.presumed[mark:]
        before = shell.state.copy() if inputs else None
        arm()
        if before and shell.state.flow == "exit":
            shell.state = before
            for name in inputs:
                if name.isidentifier():
                    before.set(name, UNKNOWN)
                elif name in ("#", "@", "*") and not before.arguments:
                    before.arguments = (UNKNOWN,)
            self._follow_each(others)

    def _follow_each(self, arms: Sequence[_Arm]) -> None:
        before, ends = self.shell.state, []
        for arm in arms:
            self.shell.state = before.copy()
            arm()
            ends.append(self.shell.state)
        self.shell.join(ends or [before])

    def undecided_launcher(self, command: Simple) -> str | None:
        """The variable that starts this command, where earlier branches left different launchers in it."""
        variables = self.shell.state.variables
        words = [word for word in command.words if not ASSIGNMENT.match(word.text)]
        is_wrapped = words and (words[0].text == "eval" or STARTER.match(words[0].text))
        for word in words if is_wrapped else words[:1]:
            for part in word.parts:
                if part.name in variables and variables[part.name].choices:
                    return part.name
        return None

    def run_with_each(self, name: str, command: Simple) -> None:
        def run(choice: Variable) -> None:
            self.shell.state.variables[name] = choice
            self.shell.execute(command, self.code)

        self._follow_each([partial(run, choice) for choice in self.shell.state.variables[name].choices])

    def run_case(self, case: Case) -> None:
        expander, mark = Expander(self.shell, self.code), len(self.shell.presumed)
        subject = expander.string(case.subject.parts)
        possible: list[Block] = []
        for patterns, body in case.arms:
            outcome = any_of([matches(subject, expander.glob(pattern.parts)) for pattern in patterns])
            possible += [] if outcome is False else [body]
            if outcome:
                break
        else:
            possible.append(Block())
        if len(possible) > 1:
            self._follow_each([self._arm(body) for body in possible])
        else:
            others = [self._arm(body) for _, body in case.arms if body is not possible[0]]
            self._follow_presumed(self._arm(possible[0]), others, mark)

    def run_for(self, loop: For) -> None:
        expander = Expander(self.shell, self.code)
        if loop.variable.kind == "arithmetic":
            self._run_counted(expander.string(loop.variable.parts).text, loop.body)
            return
        items = self.shell.state.arguments if loop.items is None else expander.fields(loop.items)
        remaining = [name for item in items for name in self._glob(item)][::-1]

        def advance() -> bool | None:
            if not remaining:
                return False
            item = remaining.pop() if remaining[-1].known or len(remaining) > 1 else remaining[-1]
            self.shell.state.set(loop.variable.text, item.assigned(loop.variable.text, item.place))
            return True if item.known or (remaining and remaining[-1] is not item) else None

        self._repeat(advance, loop.body)

    def _glob(self, item: Chars) -> list[Chars]:
        if "*" not in item.text:
            return [item]
        folder, pattern = os.path.split(item.text)
        path = self.shell.state.path(Chars.of(folder or "."))
        names = self.shell.workspace.list_dir(path) if path and self.shell.in_project(path) else []
        found = [name for name in names if not name.startswith(".") and matches(Chars.of(name), pattern)]
        return [Chars.of(os.path.join(folder, name)).seen_at(item.place) for name in found] or [UNKNOWN]

    def _run_counted(self, header: str, body: Block) -> None:
        start, condition, step = (*header.split(";"), "", "")[:3]
        updates = [start]

        def advance() -> bool | None:
            calculate(updates.pop() if updates else step, self.shell.state)
            value = calculate(condition.strip() or "1", self.shell.state)
            return None if value is None else value != 0

        self._repeat(advance, body)

    def run_while(self, loop: While) -> None:
        def advance() -> bool | None:
            self.shell.execute(loop.condition, self.code)
            return self.shell.state.status

        self._repeat(advance, loop.body)

    def _repeat(self, advance: Callable[[], bool | None], body: Block) -> None:
        shell = self.shell
        mark, outcome = len(shell.suspended), advance()
        if outcome is False:
            self._await_arguments(body)
        for _ in range(MAX_ITERATIONS):
            if not outcome or shell.state.flow:
                break
            self._iterate(body)
            outcome = False if shell.state.flow else advance()
        if outcome is not False and not shell.state.flow:
            self._iterate_unknown_times(advance, body, past_limit=outcome is True)
        shell.resume("break", mark)

    def _iterate(self, body: Block) -> None:
        mark = len(self.shell.suspended)
        self.shell.execute(body, self.code)
        self.shell.resume("continue", mark)

    def _iterate_unknown_times(self, advance: Callable[[], bool | None], body: Block, *, past_limit: bool) -> None:
        """A trial pass finds what the body changes; the real one then runs with that unknown."""
        shell = self.shell
        commands = len(shell.commands)
        for is_trial in (True, False):
            skipped, before = shell.state.copy(), dict(shell.state.variables)
            self._iterate(body)
            if not shell.state.flow:
                advance()
            shell.join([skipped, shell.state])
            if is_trial:
                del shell.commands[commands:]
                for name, old in before.items() if past_limit else ():
                    if old.known and not shell.state.variables.get(name, old).known:
                        shell.state.set(name, PAST_ITERATIONS)


def _filled_by(statement: Statement) -> Iterator[str]:
    """The variables that it sets from others, as in `model=$2`. One that only collects flags is not among them."""
    for command in simple_commands(statement):
        for word in command.words:
            if (found := ASSIGNMENT.match(word.text)) and not found[3]:
                sources = {part.name for part in word.parts if part.name}
                if "$" in word.text and found[1] not in sources:
                    yield found[1]
