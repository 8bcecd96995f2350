"""Recognises launch commands, and finds the script, module or framework that each one starts."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from trainlint.launch import grammars
from trainlint.launch.accelerate_launcher import under_accelerate
from trainlint.launch.context import Context
from trainlint.launch.deepspeed_launcher import under_deepspeed
from trainlint.launch.tools import SUBCOMMANDS, TOOLS
from trainlint.launch.torch_launchers import under_python, under_torchrun
from trainlint.model import Launch, Problem, Word
from trainlint.shell.command import program_name
from trainlint.shell.flags import is_flag, split_flags
from trainlint.sources.documents import CONFIG_SUFFIXES

_PYTHON = re.compile(r"python(?:3(?:\.\d+)?)?")
_SCRIPT = r"\.py$|^-m$|^--module$"
_PROGRAMS_BY_MODULE = {
    "accelerate.commands.accelerate_cli": "accelerate",
    "accelerate.commands.launch": "accelerate-launch",
    "axolotl.cli.main": "axolotl",
    "deepspeed.launcher.runner": "deepspeed",
    "llamafactory.cli": "llamafactory-cli",
    "swift.cli.main": "swift",
    "torch.distributed.launch": "torch.distributed.launch",
    "torch.distributed.run": "torchrun",
    "trl.cli": "trl",
}
_TOOL_ENTRY = re.compile(r"(?:^|[./])(?:(axolotl|swift)[./]cli|(trl)[./]scripts)[./](\w+)(?:\.py)?$")


def read_launch(context: Context) -> Launch | None:
    name = program_name(context.command.fields[0])
    if name.endswith(".py"):
        launch = _python(context, context.command.words)
    else:
        launch = _read(context, name, context.command.words[1:] if _is_launcher(name) else ())
    for word in launch.arguments if launch else ():
        if (text := (word.assigned or word).text) and text.endswith(CONFIG_SUFFIXES):
            context.probe(text)
    return launch


def _is_launcher(name: str) -> bool:
    return name in TOOLS or name in _PROGRAMS_BY_MODULE.values() or name == "ds" or bool(_PYTHON.fullmatch(name))


def _read(context: Context, name: str, words: Sequence[Word]) -> Launch | None:
    if not words:
        return None
    if name in TOOLS:
        tool, read = TOOLS[name]
        subcommand = words[0].text
        return (
            replace(read(context, words[1:]), tool=tool, subcommand=subcommand)
            if subcommand in SUBCOMMANDS[tool]
            else None
        )
    if name == "accelerate":
        return _read(context, "accelerate-launch", words[1:]) if words[0].text == "launch" else None
    if name == "accelerate-launch":
        flags = split_flags(words, grammars.ACCELERATE, _SCRIPT)
        launch = under_accelerate(context, flags)
    elif name in ("deepspeed", "ds"):
        flags = split_flags(words, grammars.DEEPSPEED, _SCRIPT)
        launch = under_deepspeed(context, flags)
    elif name in ("torchrun", "torch.distributed.launch"):
        flags = split_flags(words, grammars.TORCHRUN, _SCRIPT)
        launch = under_torchrun(context, flags, "torchrun" if name == "torchrun" else "torch.distributed.launch")
    else:
        return _python(context, words)
    if flags.options.keys() & {"help", "h", "version"}:
        return None
    rest = words[flags.end :]
    if "no_python" in flags.options:
        rest = rest[1:] if rest and _PYTHON.fullmatch(rest[0].text or "") else [Word(None)]
        rest = rest[split_flags(rest, grammars.PYTHON).end :]
    return _with_target(launch, context, rest, is_module="module" in flags.options)


def _python(context: Context, words: Sequence[Word]) -> Launch | None:
    index = 0
    while index < len(words) and is_flag(words[index]):
        flag = words[index].text or ""
        if re.fullmatch(r"-[bBEiIOPqsSu]*c.*|-[hV]|--.*", flag, re.DOTALL):
            return None
        if match := re.fullmatch(r"-[bBEiIOPqsSu]*m(.*)", flag):
            rest = [replace(words[index], text=match[1]), *words[index + 1 :]] if match[1] else words[index + 1 :]
            if rest and rest[0].text in _PROGRAMS_BY_MODULE:
                return _read(context, _PROGRAMS_BY_MODULE[rest[0].text], rest[1:])
            return _with_target(under_python(context), context, rest, is_module=True)
        index += 2 if flag in ("-W", "-X") else 1
    flags = split_flags(words[index:], grammars.PYTHON, _SCRIPT)
    launch = under_python(context)
    if flags.opaque:  # It may hold `-m torch.distributed.run`.
        launch = context.base()
    return _with_target(launch, context, words[index + flags.end :], is_module=False)


def _with_target(launch: Launch, context: Context, words: Sequence[Word], *, is_module: bool) -> Launch | None:
    """Plain `python` runs much besides training, so it counts only where its target is in view."""
    is_plain = launch.launcher in ("python", "mpirun")
    if not words or (words[0].text or "").startswith((" ", "\t", "#")):  # What a misplaced backslash escapes.
        return launch if any(found.lost for found in launch.breaks) else None
    target, launch = words[0], replace(launch, target=words[0], arguments=tuple(words[1:]))
    if entry := _TOOL_ENTRY.search(target.text or target.suffix):
        tool = TOOLS[entry[1] or entry[2]][0]
        if tool != "trl" or is_module or not context.probe(entry.string):
            return replace(launch, tool=tool, subcommand=entry[3]) if entry[3] in SUBCOMMANDS[tool] else None
    if target.text is None:
        unknown = Problem(target.span or launch.span, "the script to launch is only known at run time")
        return None if is_plain else replace(launch, unchecked=(*launch.unchecked, unknown))
    if is_module:
        return replace(launch, module=target.text) if _has_module(context, target.text) or not is_plain else None
    if context.probe(target.text) and context.path(target.text) not in launch.written:
        return replace(launch, script=context.path(target.text))
    if not is_plain:
        context.problems.append(Problem(target.span or launch.span, f"the script {target.text} is not on disk"))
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
