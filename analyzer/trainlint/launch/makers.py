"""Looks for signs that a missing file is made, copied or downloaded before it is needed."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from trainlint.model import Launch
from trainlint.shell.command import Command, program_name
from trainlint.sources.ignores import folders_up
from trainlint.sources.python import Definition, read_module
from trainlint.sources.workspace import Unreadable, Workspace

MAX_HELPERS = 10

_FETCHES = re.compile(r"wget|curl|gdown|git|svn|download|unzip|7z|tar|rsync|s?cp|mv|ln|sync|nbconvert|jupytext")
_MAKING_CALL = re.compile(r"download|retrieve|clone|extract|copy|move|system|subprocess|[pP]open|link|rename")
_WRITING_CALL = re.compile(r"dump|write|save")
_OF_AN_EARLIER_RUN = r"version_\d+|lightning_logs|logs|\.hydra|outputs|multirun|hparams\.yaml"
"""Where Lightning and Hydra save a run's config."""
_CREDENTIAL = re.compile(r"-.*(?:token|password|key|header|user).*|-[Hu]")


@dataclass
class Earlier:
    """What a script has done before one of its commands."""

    tested: set[str]
    """The paths whose existence it asks about."""
    unseen: bool
    """Whether it runs something that could put any file anywhere, or change the folder."""
    fetched: dict[str, None] = field(default_factory=dict)
    scripts: dict[str, None] = field(default_factory=dict)
    folders: dict[str, None] = field(default_factory=dict)

    def add(self, command: Command, launch: Launch | None) -> None:
        if launch and launch.script:
            self.scripts[launch.script] = None
        names = [program_name(word) for word in command.fields]
        if names[0] == "mkdir":
            made = (word.text for word in command.words[1:] if word.text and not word.text.startswith("-"))
            self.folders |= dict.fromkeys(os.path.join(command.cwd, name) for name in made)
        if not launch and any(map(_FETCHES.fullmatch, names[:3])):
            operands = (
                word.concealed().text for flag, word in pairwise(command.fields) if not _CREDENTIAL.fullmatch(flag.text)
            )
            for name in (os.path.basename(text.partition("?")[0].rstrip("/")) for text in operands):
                # An archive or a repository becomes a folder of its name.
                self.fetched |= {name: None, name.partition(".")[0]: None, os.path.splitext(name)[0]: None}
            copies_many = any(name in (".", "") or "*" in name for name in names)
            self.unseen |= copies_many or not {"tar", "unzip", "7z", "pull", "checkout", "apply"}.isdisjoint(names[:2])


def has_maker(workspace: Workspace, path: str, root: str, launch: Launch | None, code: Iterable[str]) -> bool:
    """`code` holds the Python files that the run itself reads."""
    places = (path, *folders_up(os.path.dirname(path), root))
    absent = [os.path.basename(place) for place in places if not workspace.exists(place)]
    if launch and not set(absent).isdisjoint(launch.fetched):
        return True
    if any(re.fullmatch(_OF_AN_EARLIER_RUN, name) for name in absent):
        return True
    named = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, absent))})(?![\w-])")
    for file in code:
        calls = (node for node in _nodes(workspace, file, named) if isinstance(node, ast.Call))
        if any(_MAKING_CALL.search(ast.unparse(call.func)) and _names(ast.walk(call), named) for call in calls):
            return True
    return launch is not None and any_writes(workspace, launch.earlier_scripts, os.path.basename(path))


def any_writes(workspace: Workspace, scripts: Sequence[str], name: str) -> bool:
    """Whether one of these Python scripts has the file's name in a string, and writes files."""
    named = re.compile(re.escape(name))
    for script in scripts[-MAX_HELPERS:]:
        nodes = list(_nodes(workspace, script, named))
        callees = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
        if _names(nodes, named) and any(_WRITING_CALL.search(call) or _MAKING_CALL.search(call) for call in callees):
            return True
    return False


def _names(nodes: Iterable[ast.AST], named: re.Pattern[str]) -> bool:
    return any(isinstance(n, ast.Constant) and isinstance(n.value, str) and named.search(n.value) for n in nodes)


def _nodes(workspace: Workspace, path: str, named: re.Pattern[str]) -> Iterator[ast.AST]:
    """All of a file but its docstrings. One that lacks the name altogether is not worth parsing."""
    with suppress(Unreadable):
        module = read_module(workspace, path)
        pending: list[ast.AST] = list(module.statements()) if module.spells(named.pattern) else []
        while pending:
            node = pending.pop()
            node = node.parse() if isinstance(node, Definition) else node
            if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                yield node
                pending += ast.iter_child_nodes(node)
