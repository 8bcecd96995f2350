"""The commands that a document shows. Only a README's plain instruction is a launch; the rest are examples."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trainlint.launch import Found, may_launch
from trainlint.launch.carriers import Job
from trainlint.launch.carriers.embedded import read_source
from trainlint.launch.paths import files_near
from trainlint.launch.targets import looks_like_training
from trainlint.model import Launch
from trainlint.shell.chars import EMPTY, UNKNOWN, Chars
from trainlint.shell.interpreter import Interpreter
from trainlint.sources.discovery import is_readme
from trainlint.sources.workspace import Unreadable, Workspace

_PART = re.compile(
    r"(?P<hidden><!--.*?(?:-->|\Z))"
    r"|^[ \t]*(?:[-*] |\d+\. )?(?P<fence>```+|~~~+)(?P<language>[^`\n]*)\n(?P<fenced>.*?)(?:^[ \t]*(?P=fence)|\Z)"
    r"|^(?P<level>#{1,6}) (?P<heading>[^\n]*)"
    r"|(?<=\n\n)(?P<indented>(?:(?: {4}|\t)[ \t]*(?![\s`~])[^\n]+\n?)+)",
    re.MULTILINE | re.DOTALL,
)
_SHELL = re.compile(r"|(?:ba|z)?sh|shell(?:[- ]\w+)?|console|commandline|python")
_NO_COMMANDS = re.compile(r"diff|ya?ml|json|toml|docker|make|log|bat|cmd|powershell|ps1|ini|mermaid")
_PROMPT = r"(?m)^[ \t]*(?:\([\w-]+\) )?(?:[$>%] |!(?=\w))"
_CD = re.compile(r"^[ \t]*(?:\$ )?cd +([\w./-]+)", re.MULTILINE)

# A blank for the reader to fill in is a value that is not known.
_BLANK = (
    r"<[^\s<>][^<>\n]{0,80}>|(?<![$\w])\{[A-Za-z_][\w -]*\}|\[[^\[\]\n]*\](?<!\[@\])(?=\s|\Z)(?<=[^\d\]]\])|\.{3,}|…"
    r"""|(?<![^\s="'])(?!-)[^\s="']*(?:(?i:path[/_-]to|your|xxx|(?<![a-z])my[/_-])|PATH/|\*\*)[^\s"']*(?![^\s"'])"""
    r"""|(?<=["'])(?i:path (?:to|of)|your) [\w -]*(?=["'])"""
)
_NAMED_VALUE = re.compile(r"""(?<!\S)--?([\w.-]+)(?:=| +)["']?([A-Za-z][A-Za-z_-]*)["']?(?!\S)""")
_NOT_A_COMMAND_AS_IT_STANDS = re.compile(
    r"\[\s*-|\.{3}|…|\s--[A-Z]{2}|(?i:\s--(?:your|my|other|some|more|extra)[_-])"
    r"|\s--(?:arg|option|flag|param|key|foo)\w?(?![\w-])"
    r"|\| *-|[\w'\"]\|(?!\s*tee)[\w'\"]|\s\d+/\d+\s|(?i:true/false|false/true| or -)|\s--[\w-]+/-|\s\([\w-]"
    r"""|(?<!\$)\{[^{}"':\n]*[,|/][^{}"':\n]*\}|(?<!\S)[<\[][\w -]*(?i:arg|option|flag|param)"""
)
_NOT_TODAYS = re.compile(
    r"\b(?:deprecat|legacy|obsolete|outdated|out.of.date|no longer|previous|former|earlier|used to|originally|archiv"
    r"|old(?:er)?\b|before(?:\W*$| v?\d)|prior to|until|v\d+\.\d|versions? \d|releases?\b|migrat|upgrad|change ?log"
    r"|what.s new|news\b|updates\b|histor|renamed|removed|troubleshoot|faq|known (?:issue|problem)|\w*error|fail|crash"
    r"|wrong|incorrect|mistake|do(?:es)? ?n[o']t|won't|never|avoid|checkout|branch|commit\b"
    r"|planned|todo|roadmap|upcoming|coming soon|not yet)",
    re.IGNORECASE | re.MULTILINE,
)
_ASKS_FOR_EDITS = re.compile(
    r"\b(?:edit|modif|uncomment|fill(?:ed)? in|template|placeholder|pseudo|(?:set|change|adjust|update|add|remove)\b"
    r"[^\n]*\.(?:json|ya?ml|py)\b)",
    re.IGNORECASE,
)
_ASIDE = re.compile(r"(?<!\S)#.*|\bgit (?:checkout|clone .*--branch)\b")
_OTHER_SCRIPT = re.compile("[\u0400-\u04ff\u3040-\u9fff\uac00-\ud7af]")
_LINK = re.compile(r"\]\([^()\n]*\)|https?://\S+|`[^`\n]*(?<!\.json)(?<!\.yaml)(?<!\.yml)(?<!\.py)`")


class _Section(NamedTuple):
    headings: dict[int, str]
    prose: list[str]
    blocks: list[tuple[str, Chars]]
    """Each with its language."""


def jobs(path: str, workspace: Workspace, root: str) -> Iterator[Job]:
    entered: list[str] = []
    for section in _sections(Chars.from_source(read_source(workspace, path))):
        code = "\n".join(block.text for _, block in section.blocks)
        if may_launch(code.encode()):
            sift = partial(_sifted, path, _doubt(path, section), workspace, root)
            yield Job(partial(_follow, section), is_elsewhere=True, folders=tuple(entered[-1:]), sift=sift)
        folders = (
            os.path.normpath(os.path.join(at, name)) for name in _CD.findall(code) for at in (root, path + "/..")
        )
        entered += (folder for folder in folders if folder.startswith(root + os.sep) and workspace.is_dir(folder))


def _sections(document: Chars) -> Iterator[_Section]:
    section, position = _Section({}, [], []), 0
    for part in _PART.finditer(document.text):
        section.prose.append(document.text[position : part.start()])
        position = part.end()
        if part["level"]:
            yield section
            above = {level: text for level, text in section.headings.items() if level < len(part["level"])}
            section = _Section({**above, len(part["level"]): part["heading"]}, [], [])
        elif not part["hidden"] and not _NO_COMMANDS.match(language := (part["language"] or "").strip().lower()):
            block = document.slice(*part.span("fenced" if part["fence"] else "indented"))
            section.blocks.append((language, block.replace(_PROMPT, EMPTY)))
    section.prose.append(document.text[position:])
    yield section


def _follow(section: _Section, shell: Interpreter) -> None:
    """The blocks of a section are typed one after another. A script that they start is checked by itself."""
    shell.follows_scripts, shell.forwards_arguments, shell.may_inherit_ranks = False, True, True
    for language, block in section.blocks:
        if _CD.search(block.text):
            shell.state.cwd = shell.start
        shell.state.flow, first = None, len(shell.commands)
        shell.run_code(_with_blanks(block))
        is_template = _NOT_A_COMMAND_AS_IT_STANDS.search(block.text) or not _SHELL.fullmatch(language)
        shell.commands[first:] = (
            replace(command, doubt="it is a template" if is_template or command.breaks else "")
            if command.cwd_known
            else replace(command, doubt="it is run in a folder that the project lacks")
            for command in shell.commands[first:]
        )


def _with_blanks(block: Chars) -> Chars:
    parts, position = [], 0
    for match in _NAMED_VALUE.finditer(block.text):
        flag, value = (set(re.split(r"[._-]", text.lower())) for text in match.groups())
        if (
            match[2].isupper()
            or len(match[2]) == 1
            or flag & value
            or value & {"num", "number", "value", "int", "float"}
        ):
            parts += [block.slice(position, match.start(2)), UNKNOWN]
            position = match.end(2)
    return Chars.join([*parts, block.slice(position)]).replace(_BLANK, UNKNOWN)


def _doubt(path: str, section: _Section) -> str:
    if not is_readme(path):
        return "it stands in a document other than a README"
    headings = (text for level, text in section.headings.items() if level > 1 or not re.search(r"\d\.\d", text))
    comments = (comment for _, block in section.blocks for comment in _ASIDE.findall(block.text))
    prose = "\n".join((*headings, _LINK.sub("", "\n".join(section.prose)), *comments))
    if _NOT_TODAYS.search(prose) or _NOT_TODAYS.search(path.lower().rsplit(os.sep, 2)[-2].replace("_", " ")):
        return "the text around it suggests that it is not today's command"
    if _OTHER_SCRIPT.search(prose):
        return "the text around it is not understood"
    return "the text around it asks for changes first" if _ASKS_FOR_EDITS.search(prose) else ""


def _sifted(path: str, doubt: str, workspace: Workspace, root: str, found: Found) -> Found:
    """A document shows much besides training, and what cannot be followed in it is no gap in a check."""
    launches = [launch for launch in found.launches if launch.span.path == path and _may_train(launch, workspace)]
    return Found(
        tuple(replace(each, doubt=each.doubt or doubt or _namesake(each, workspace, root)) for each in launches)
    )


def _may_train(launch: Launch, workspace: Workspace) -> bool:
    if launch.tool or launch.trainer:
        return True
    if not (launch.target and (launch.script or launch.module)):
        return False
    if looks_like_training([launch.target, *launch.arguments]) or "fit" in (word.text for word in launch.arguments[:1]):
        return True
    try:
        return bool(
            launch.script and re.search(rb"rainer|\.backward\(|\btrain\w*\(", workspace.read_bytes(launch.script))
        )
    except Unreadable:
        return False


def _namesake(launch: Launch, workspace: Workspace, root: str) -> str:
    """The text may say which folder is meant, unless the script lies beside the README."""
    if not (launch.script and launch.target and launch.target.text):
        return ""
    if launch.cwd != root and launch.cwd == os.path.dirname(launch.span.path):
        return ""
    ending = os.sep + os.path.normpath(launch.target.text)
    others = (file for file in files_near(workspace, [root]) if file.endswith(ending) and file != launch.script)
    return f"the project has more than one {launch.target.text}" if any(others) else ""
