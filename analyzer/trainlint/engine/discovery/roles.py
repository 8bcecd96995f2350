"""A first, cheap look at each file, to tell what it may be for."""

from __future__ import annotations

import codecs
import os
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from trainlint.launch import may_launch
from trainlint.model import Problem
from trainlint.sites import may_have_sites
from trainlint.sources.config_limits import MAX_CONFIG_BYTES
from trainlint.sources.documents import read_document
from trainlint.sources.job_scripts import holds_launch, may_be_job
from trainlint.sources.notebook import MAX_NOTEBOOK_BYTES
from trainlint.sources.python import read_module
from trainlint.sources.python.mask import FILLER, STRING
from trainlint.sources.text import decode
from trainlint.sources.workspace import MAX_FILE_BYTES, Unreadable, Workspace
from trainlint.stacks.core import recognise

_ENABLES = b".gradient_checkpointing_enable("
_STRING = re.compile(f"{STRING}[{FILLER}]+")
_STARTS_A_COMMAND = re.compile(r"\b(?:os\.(?:system|popen|exec\w+)|run|call|check_call|check_output|Popen)\(")
_LAUNCHER_WORD = re.compile(r"(?:^|\s)(?:torchrun|torch\.distributed\.(?:run|launch))(?:\s+[-{\\]|\s*$)")
_HYDRAS_MARKS = rb"(?m)^# *@package |^defaults:\s*(?:#.*\n\s*)*[-[]|^ *_target_:|: \?\?\?"
MAX_GROUP_DEPTH = 3
_LIMITS = {"notebook": MAX_NOTEBOOK_BYTES, "config": MAX_CONFIG_BYTES}


@dataclass(frozen=True)
class Role:
    launches: bool = False
    trains: bool = False
    sites: bool = False
    enables_checkpointing: bool = False
    config: Literal["trainer", "deepspeed", "accelerate", "arguments"] | None = None
    """"arguments" is any other mapping that the user named."""
    for_trainer: bool = False
    """The mapping holds the arguments of transformers' Trainer."""
    problem: Problem | None = None
    skipped: Problem | None = None
    """A part that is not checked, though the rest is, such as the first cell of a notebook that does not parse."""
    error: str = ""


def role_of(path: str, kind: str, named: bool, workspace: Workspace) -> Role:
    """A named file is read in full, so that the user hears if it does not parse. Raises Unreadable."""
    content = workspace.read_bytes(path, _LIMITS.get(kind, MAX_FILE_BYTES))
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = decode(path, content).readable.encode()
    if kind == "config":
        is_yaml = not path.lower().endswith(".json")
        if is_yaml and may_be_job(content) and (named or b"Job" in content or may_launch(content)):
            return Role(launches=True)
        role = _config_role(path, named, workspace) if named or recognise.may_be_config(content) else Role()
        return replace(role, launches=is_yaml and role.config in (None, "arguments") and holds_launch(content))
    if kind not in ("python", "notebook"):
        return Role(launches=named or may_launch(content))
    problem = read_module(workspace, path).syntax_problem() if named else None
    trains, enables = recognise.may_train(content), _ENABLES in content
    code = code_of(path, workspace) if trains or enables else b""
    return Role(
        launches=may_launch(content) if kind == "notebook" else _starts_launcher(path, content, workspace),
        trains=trains and recognise.may_train(code),
        sites=may_have_sites(content),
        enables_checkpointing=_ENABLES in code,
        problem=problem if kind == "python" else None,
        skipped=problem if kind == "notebook" else None,
    )


def code_of(path: str, workspace: Workspace) -> bytes:
    """Without comments and strings, which must decide nothing. All of a notebook runs, as under a main guard."""
    guard = "if __name__:\n" if path.endswith(".ipynb") else ""
    return (guard + read_module(workspace, path).masked).encode(errors="replace")


def strings_of(path: str, workspace: Workspace) -> list[str]:
    """The string literals of a Python file or notebook."""
    try:
        module = read_module(workspace, path)
    except Unreadable:
        return []
    literals = (module.text.content[slice(*found.span())] for found in _STRING.finditer(module.masked))
    return [literal.lstrip("rRuUfF").strip("\"'") for literal in literals]


def _starts_launcher(path: str, content: bytes, workspace: Workspace) -> bool:
    """Whether it starts commands, and a string or a list of them starts like a launch."""
    if not any(word in content for word in (b"os.system", b"os.popen", b"os.exec", b"subprocess")):
        return False
    if not _STARTS_A_COMMAND.search(read_module(workspace, path).masked):
        return False
    strings = strings_of(path, workspace)
    starts = [" ".join(pair).strip().partition("\n")[0] for pair in pairwise([*strings, ""])]
    return holds_launch("\n".join(starts).encode(errors="replace")) or any(
        _LAUNCHER_WORD.search(string.strip().partition("\n")[0]) for string in strings
    )


def _config_role(path: str, named: bool, workspace: Workspace) -> Role:
    document = read_document(workspace, path)
    if document.root is None:
        return Role(problem=document.problem)
    is_for_trainer = recognise.trainer_framework(document.root) or recognise.is_trainer_arguments(document.root)
    if is_for_trainer and _is_part_of_hydras(path, workspace):
        return Role()
    if recognise.trainer_framework(document.root):
        return Role(config="trainer")
    if recognise.is_accelerate_config(document.root):
        return Role(config="accelerate")
    if recognise.is_deepspeed_config(document.root):
        return Role(config="deepspeed")
    if recognise.is_trainer_arguments(document.root):
        return Role(config="arguments", for_trainer=True)
    keys = document.root.entries.keys()
    if not named or not keys or keys & {"model_type", "architectures"}:
        return Role()
    # Named beside a script, a config with no ZeRO block or batch size is still DeepSpeed's.
    is_deepspeed = any(document.root.get(block, "enabled") for block in ("fp16", "bf16"))
    return Role(config="deepspeed" if is_deepspeed else "arguments")


def _is_part_of_hydras(path: str, workspace: Workspace) -> bool:
    """Whether it has Hydra's marks, or lies in a folder that a defaults list above it names as a group."""
    if not path.endswith(".yaml") or re.search(_HYDRAS_MARKS, workspace.read_bytes(path, MAX_CONFIG_BYTES)):
        return path.endswith(".yaml")
    group = os.path.dirname(path)
    for _ in range(MAX_GROUP_DEPTH):
        group, name = os.path.split(group)
        named = re.compile(rf"(?:^|[ /]){re.escape(name)}(?:[/@]|$)")
        for file in (one for one in workspace.list_dir(group, 200) if one.endswith(".yaml")):
            root = read_document(workspace, os.path.join(group, file)).root
            listed = root.fact("defaults").value if root else None
            entries = (
                (one for item in listed for one in (item if isinstance(item, dict) else [item]))
                if isinstance(listed, list)
                else ()
            )
            if any(named.search(str(entry)) for entry in entries):
                return True
    return False
