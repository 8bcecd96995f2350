"""Recognises launch commands, and finds the script, module or framework that each one starts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TypeAlias

from trainlint.knowledge.tables import load
from trainlint.knowledge.trainers import trainer_started_by
from trainlint.launch import grammars
from trainlint.launch.accelerate_launcher import under_accelerate
from trainlint.launch.context import Context
from trainlint.launch.deepspeed_launcher import under_deepspeed
from trainlint.launch.targets import looks_like_training, missing_module, missing_script, misspells_training
from trainlint.launch.tools import READERS
from trainlint.launch.torch_launchers import under_python, under_torchrun
from trainlint.model import Cause, Launch, Launcher, Problem, Tool, Word
from trainlint.shell.command import program_name
from trainlint.shell.flags import Flags, is_flag, split_flags
from trainlint.shell.wrappers import PYTHON, TOOLS, is_launcher
from trainlint.sources.documents import CONFIG_SUFFIXES

Reader: TypeAlias = Callable[[Context, Sequence[Word]], Launch | None]
"""From the words after a program's name to what it launches."""

_SCRIPT = r"\.py$|^-m$|^--module$"
_PROGRAMS_BY_MODULE: dict[str, str] = load("commands")["programs by module"]
_SUBCOMMANDS: dict[Tool, list[str]] = load("commands")["subcommands"]
_ONLY_NAME_COMMANDS = ("git", "pgrep", "pkill", "sed")
_NO_TRAINING = re.compile(r"generat|eval|quantize")
_LLAMAFACTORY_ENTRY = re.compile(r"(?:^|/)llamafactory[./]launcher(?:\.py)?$")
_TOOL_ENTRY = re.compile(r"(?:^|[./])(?:(axolotl|swift)[./]cli|(trl)[./]scripts)[./](\w+)(?:\.py)?$")


def read_launch(context: Context) -> Launch | None:
    name = program_name(context.command.fields[0])
    if name.endswith(".py"):
        launch = _python(context, context.command.words)
    elif is_launcher(name):
        launch = _READERS.get(name, _python)(context, context.command.words[1:])
    else:
        _note_unknown_program(context)
        return None
    for word in launch.arguments if launch else ():
        if (text := (word.assigned or word).text) and text.endswith(CONFIG_SUFFIXES):
            context.probe(text)
    return launch


def _note_unknown_program(context: Context) -> None:
    """A program that is not known, or is not followed, may start a run."""
    command, program = context.command, context.command.fields[0]
    # One word may hold a whole command, as in `ssh node "torchrun train.py"`.
    parts = [part for field in command.fields[1:] for part in field.find_all(r"""[^\s;&|()"']+""")]
    names = [program_name(part) for part in parts]
    has_target = any(name.endswith(".py") or name == "-m" for name in names)
    has_tool = any(name in TOOLS and after in _SUBCOMMANDS[TOOLS[name]] for name, after in pairwise(names))
    may_train = has_target and (not program.known or any(map(is_launcher, names)))
    if program_name(program) in _ONLY_NAME_COMMANDS:
        return
    if program.limit:
        reason = f"what this command starts is unknown because of {program.limit}"
        context.problems.append(Problem(command.span, reason, Cause.LIMIT))
    elif has_tool or (may_train and looks_like_training([part.word() for part in (program, *parts)])):
        unknown = "the program that this command starts is only known at run time"
        reason = f"what `{program_name(program)}` starts is not followed" if program.known else unknown
        context.problems.append(Problem(command.span, reason))


def _tool(tool: Tool, context: Context, words: Sequence[Word]) -> Launch | None:
    if not words or (subcommand := words[0].text) not in _SUBCOMMANDS[tool]:
        return None
    return replace(READERS[tool](context, words[1:]), tool=tool, subcommand=subcommand)


def _subcommand(name: str, reader: Reader, context: Context, words: Sequence[Word]) -> Launch | None:
    return reader(context, words[1:]) if words and words[0].text == name else None


def _launcher(
    name: Launcher, under: Callable[[Context, Flags], Launch], context: Context, words: Sequence[Word]
) -> Launch | None:
    """A program with flags of its own, and then the script or module that each of its processes runs."""
    flags = split_flags(words, grammars.grammar_of(name), _SCRIPT)
    if not words or flags.options.keys() & {"help", "h", "version"}:
        return None
    launch, rest = replace(under(context, flags), flags=flags.spelt), words[flags.end :]
    if "no_python" in flags.options:
        rest = rest[1:] if rest and PYTHON.fullmatch(rest[0].text or "") else [Word(None)]
        rest = rest[split_flags(rest, grammars.PYTHON).end :]
    return _with_target(launch, context, rest, is_module="module" in flags.options)


def _tune_run(context: Context, words: Sequence[Word]) -> Launch | None:
    """_cli/run.py of torchtune 0.6.1: torchrun if any flag precedes the recipe, which is its own or else a module."""
    flags = split_flags(words, grammars.TORCHRUN, r"_distributed$|_single_device$|\.py$")
    if flags.end == len(words) or not (recipe := words[flags.end].text):
        return None
    launch = under_torchrun(context, flags) if flags.end else under_python(context)
    module = recipe.removesuffix(".py").replace("/", ".")
    is_own = "." in recipe.replace("/", ".") and context.probe(module.replace(".", "/") + ".py")
    launch = replace(launch, target=words[flags.end], arguments=tuple(words[flags.end + 1 :]), trainer="torchtune")
    return None if _NO_TRAINING.search(recipe) else replace(launch, module=module if is_own else f"torchtune:{recipe}")


def _python(context: Context, words: Sequence[Word]) -> Launch | None:
    index = 0
    while index < len(words) and is_flag(words[index]):
        flag = words[index].text or ""
        if re.fullmatch(r"-[bBEiIOPqsSu]*c.*|-[hV]|--.*", flag, re.DOTALL):
            return None
        if match := re.fullmatch(r"-[bBEiIOPqsSu]*m(.*)", flag):
            rest = [replace(words[index], text=match[1]), *words[index + 1 :]] if match[1] else words[index + 1 :]
            if rest and rest[0].text in _PROGRAMS_BY_MODULE:
                return _READERS[_PROGRAMS_BY_MODULE[rest[0].text]](context, rest[1:])
            return _with_target(under_python(context), context, rest, is_module=True)
        index += 2 if flag in ("-W", "-X") else 1
    flags = split_flags(words[index:], grammars.PYTHON, _SCRIPT)
    launch = under_python(context)
    if flags.opaque:  # It may hold `-m torch.distributed.run`.
        launch = context.base()
    return _with_target(launch, context, words[index + flags.end :], is_module=False)


def _with_target(launch: Launch, context: Context, words: Sequence[Word], *, is_module: bool) -> Launch | None:
    """Plain `python` runs much besides training, so its target has to be in view, or look like training."""
    is_plain = launch.launcher in ("python", "mpirun")
    if not words or (words[0].text or "").startswith((" ", "\t", "#")):  # What a misplaced backslash escapes.
        return launch if any(found.lost for found in launch.breaks) else None
    target, launch = words[0], replace(launch, target=words[0], arguments=tuple(words[1:]))
    if entry := _TOOL_ENTRY.search(target.text or target.suffix):
        tool = TOOLS[entry[1] or entry[2]]
        if tool != "trl" or is_module or not context.probe(entry.string):
            return replace(launch, tool=tool, subcommand=entry[3]) if entry[3] in _SUBCOMMANDS[tool] else None
    if _LLAMAFACTORY_ENTRY.search(target.text or target.suffix):
        return replace(launch, tool="llamafactory", subcommand="train")
    if trainer := trainer_started_by(target.text or "", [word.text or word.prefix for word in launch.arguments]):
        launch = replace(launch, trainer=trainer)
        if is_module:
            _has_module(context, target.text or "")
            return replace(launch, module=target.text)
    is_other = is_plain and not looks_like_training(words) and not misspells_training(context, target)
    if target.text is None:
        unknown = Problem(target.span or launch.span, "the script to launch is only known at run time")
        context.problems += [unknown] if is_plain and not is_other else []
        return None if is_plain else replace(launch, unchecked=(*launch.unchecked, unknown))
    if is_module:
        is_in_view = _has_module(context, target.text)
        if not is_other and (obstacle := missing_module(context, target)):
            return replace(launch, module=target.text, obstacles=(*launch.obstacles, obstacle))
        return replace(launch, module=target.text) if is_in_view or not is_plain else None
    is_written = context.path(target.text) in launch.written
    if context.probe(target.text) and not is_written:
        return replace(launch, script=context.path(target.text))
    if is_other:
        return None
    if not is_written and (obstacle := missing_script(context, target)):
        return replace(launch, obstacles=(*launch.obstacles, obstacle))
    if context.is_elsewhere and not (is_plain or is_written):
        return launch
    state = "written by an earlier command" if is_written else "not on disk"
    context.problems.append(Problem(target.span or launch.span, f"the script {target.text} is {state}"))
    return None


def _has_module(context: Context, module: str) -> bool:
    """Whether the module's package is in the working directory, on PYTHONPATH, or where an install would find it."""
    package = module.partition(".")[0]
    search = context.command.environment.get("PYTHONPATH")
    folders = [".", *(search.text.split(":") if search else ()), "src", context.root, os.path.join(context.root, "src")]
    for folder in folders:
        path = context.path(os.path.join(folder, package))
        if context.workspace.is_dir(path) or context.workspace.is_file(path + ".py"):
            context.paths_found.append(1 if folder == "." else 0.5)
            return True
    context.paths_found.append(0)
    return False


_accelerate_launch = partial(_launcher, "accelerate", under_accelerate)
_READERS: dict[str, Reader] = {
    "accelerate": partial(_subcommand, "launch", _accelerate_launch),
    "accelerate-launch": _accelerate_launch,
    **dict.fromkeys(("deepspeed", "ds"), partial(_launcher, "deepspeed", under_deepspeed)),
    "torch.distributed.launch": partial(
        _launcher, "torch.distributed.launch", partial(under_torchrun, launcher="torch.distributed.launch")
    ),
    "torchrun": partial(_launcher, "torchrun", under_torchrun),
    "tune": partial(_subcommand, "run", _tune_run),
    **{name: partial(_tool, tool) for name, tool in TOOLS.items()},
}
"""Each program that starts training, apart from Python itself."""
