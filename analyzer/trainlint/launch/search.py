"""Follows a file from each folder that it could be run in, and keeps the reading in which most paths resolve."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace

from trainlint.launch import COMMAND_LINE, Found
from trainlint.launch.carriers import Job, jobs_in
from trainlint.launch.commands import read_launch
from trainlint.launch.context import Context
from trainlint.launch.makers import Earlier
from trainlint.model import Cause, Launch, Problem, Span, Word
from trainlint.shell.chars import Chars
from trainlint.shell.interpreter import Interpreter
from trainlint.shell.refusals import stray_characters
from trainlint.sources.ignores import folders_up
from trainlint.sources.shell.lexer import ASSIGNMENT
from trainlint.sources.workspace import Unreadable, Workspace

MAX_LAUNCHES_PER_COMMAND = 32


def search_file(path: str, workspace: Workspace, root: str, arguments: Sequence[str]) -> Found:
    try:
        jobs = jobs_in(path, workspace, root)
    except Unreadable as error:
        return Found(problems=(error.problem,))
    found = [job.sift(_search(job, path, workspace, root, arguments)) for job in jobs]
    problems = dict.fromkeys(problem for each in found for problem in each.problems)
    return Found(tuple(launch for each in found for launch in each.launches), tuple(problems))


def _search(job: Job, path: str, workspace: Workspace, root: str, arguments: Sequence[str]) -> Found:
    def shell_in(folder: str) -> Interpreter:
        shell = Interpreter(workspace, root, folder, Span(path))
        shell.state.arguments = tuple(map(Chars.of, arguments))
        return shell

    readings = []
    for start in dict.fromkeys((*job.folders, *folders_up(os.path.dirname(path), root))):
        shell = shell_in(start)
        result, found = read_job(shell, job)
        if not found and start != root and "OLDPWD" not in shell.state.variables:
            # No path and no `cd` says which folder it is run from.
            return _from_anywhere(result, Found() if job.is_elsewhere else read_job(shell_in(root), job)[0])
        readings.append((sum(found), result))
        if all(share == 1 for share in found):
            break
    return max(readings, key=lambda reading: reading[0])[1]


def _from_anywhere(nearby: Found, at_root: Found) -> Found:
    """A script that finds its own root gives the same paths in both readings. One that uses `$PWD` does not."""
    fixed = set(_absolute_paths(nearby)).intersection(_absolute_paths(at_root))
    best = max(nearby, at_root, key=lambda found: sum(launch.script is not None for launch in found.launches))
    launches = (replace(launch, cwd_known=False, fixed_paths=tuple(sorted(fixed))) for launch in best.launches)
    return Found(tuple(launches), best.problems)


def _absolute_paths(found: Found) -> list[str]:
    words = (word.assigned or word for launch in found.launches for word in launch.arguments)
    return [word.text for word in words if word.text and os.path.isabs(word.text)]


def search_command(words: Sequence[str], cwd: str, workspace: Workspace, root: str) -> Found:
    quoted = []
    for word in words:
        variable = match.group() if (match := ASSIGNMENT.match(word)) else ""
        quoted.append(variable + shlex.quote(word[len(variable) :]))
    code = Chars.of(" ".join(quoted))
    return read_job(Interpreter(workspace, root, cwd, Span(COMMAND_LINE)), Job(lambda shell: shell.run_code(code)))[0]


def read_job(shell: Interpreter, job: Job) -> tuple[Found, list[float]]:
    """The launches, and how well each relative path resolved."""
    with shell.stopping_at_limits():
        job.follow(shell)
    launches: list[Launch] = []
    problems, found = list(shell.problems), list(map(float, shell.paths_found))
    by_command: dict[Span, list[Launch]] = {}
    strays = {found.lost[0].span for command in shell.commands for found in command.breaks if found.lost}
    earlier = Earlier(tested=shell.tested, unseen=shell.sources_unseen or job.is_elsewhere)
    for command in shell.commands:
        if strays and command.words[0].span in strays:
            continue
        context = Context(command, shell.workspace, shell.root, earlier, shell.gpus, job.is_elsewhere)
        siblings = by_command.setdefault(command.span, [])
        if len(siblings) > MAX_LAUNCHES_PER_COMMAND:
            continue
        launch = read_launch(context)
        problems += context.problems
        found += context.paths_found
        if launch and launch not in siblings:
            siblings.append(launch)
            if len(siblings) > MAX_LAUNCHES_PER_COMMAND:
                reason = f"only the first {MAX_LAUNCHES_PER_COMMAND} runs that this command starts are checked"
                problems.append(Problem(command.span, reason, Cause.LIMIT))
            else:
                completed = _completed(launch, context, shell)
                launches.append(replace(completed, cwd_known=False, missing=()) if job.is_elsewhere else completed)
        earlier.add(command, launch)
    reported = {obstacle for launch in launches for obstacle in launch.obstacles}
    for mistake in shell.mistakes:
        if mistake not in reported and (span := mistake.reasons[0].span):
            problems.append(Problem(span, f"{mistake.subject} will {mistake.outcome}; the rest is not checked"))
    return Found(tuple(launches), tuple(dict.fromkeys(problems))), found


def _completed(launch: Launch, context: Context, shell: Interpreter) -> Launch:
    """With what the rest of the script says about it."""
    command, earlier = context.command, context.earlier
    if not command.cwd_known and 1 not in context.paths_found and not (shell.mounts and launch.script):
        launch = replace(launch, cwd=os.path.join(os.sep, "<unknown>"), missing=())
    if command.is_loose:
        names = ("span", "cwd", "launcher", "script", "module", "tool", "subcommand", "target", "obstacles")
        launch = Launch(arguments=(Word(None),), **{name: getattr(launch, name) for name in names})
    elif any(found.kind == "crlf" for found in launch.breaks):  # That names the same cause, and what is lost.
        launch = replace(launch, obstacles=tuple(found for found in launch.obstacles if found != command.obstacle))
    elif not launch.obstacles:
        launch = replace(launch, obstacles=stray_characters(command))
    limits = dict.fromkeys(field.limit for field in command.fields if field.limit)
    cut = (Problem(launch.span, f"a word here is unknown because of {limit}", Cause.LIMIT) for limit in limits)
    return replace(
        launch,
        unchecked=(*launch.unchecked, *cut),
        may_inherit_ranks=shell.may_inherit_ranks or shell.sources_unseen,
        card=shell.card,
        host_limit=shell.host_limit,
        doubt=command.doubt or shell.doubt,
        may_get_more=shell.forwards_arguments,
        before_blanks=tuple(word.span for word in command.words if word.span and word.span in shell.before_blanks),
        fetched=tuple(earlier.fetched),
        folders=tuple(earlier.folders),
        earlier_scripts=tuple(script for script in earlier.scripts if script != launch.script),
    )
