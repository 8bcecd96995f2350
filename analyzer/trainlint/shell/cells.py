"""The shell commands of a notebook: `!command`, `%%bash` cells, and the magics that they depend on."""

from __future__ import annotations

import re

from trainlint.shell.builtins import change_folder
from trainlint.shell.chars import UNKNOWN, Chars, Source
from trainlint.shell.interpreter import Interpreter
from trainlint.sources.notebook import Notebook

_SHELL_CELL = re.compile(r"\s*%%(?:bash|sh|script (?:ba)?sh)\b[^\n]*")
_STATEMENT = re.compile(
    r"""^[ \t]*(?:
        !(?P<command>(?:[^\n\\]+|\\.)*)
      | %cd[ ]+(?P<folder>[^\n]+)
      | os\.chdir\((?:["'](?P<literal_folder>[^"'\n]*)["']\))?
      | %env[ ]+(?P<magic_name>\w+)[ =]+(?P<magic_value>[^\n]*)
      | os\.environ\[["'](?P<name>\w+)["']\][ ]*=[ ]*(?:["'](?P<value>[^"'\n]*)["'][ ]*$)?
      | %%writefile[ ]+(?P<file>[^\s-]\S*)[ ]*\n(?P<content>.*)
    )""",
    re.MULTILINE | re.DOTALL | re.VERBOSE,
)
# IPython fills these in from Python's variables.
_INTERPOLATION = r"""(?<![{$])\{[A-Za-z_][^{}\n]*\}"""


def run_cells(shell: Interpreter, notebook: Notebook) -> None:
    for cell in notebook.cells:
        if cell.kind != "code":
            continue
        code = Chars.from_source(Source(cell.text, cell.number))
        if magic := _SHELL_CELL.match(code.text):
            with shell.subshell():
                shell.run_code(code.slice(magic.end()))
            continue
        for match in _STATEMENT.finditer(code.text):
            groups = {
                name: code.slice(*match.span(name)) for name, text in match.groupdict().items() if text is not None
            }
            _run_statement(shell, groups)


def _run_statement(shell: Interpreter, groups: dict[str, Chars]) -> None:
    if command := groups.get("command"):
        with shell.subshell():
            shell.run_code(command.replace(_INTERPOLATION, UNKNOWN))
    elif name := groups.get("name") or groups.get("magic_name"):
        value = groups.get("value") or groups.get("magic_value", UNKNOWN).replace(_INTERPOLATION, UNKNOWN)
        shell.state.set(name.text, value.assigned(name.text, name.place), export=True)
    elif file := groups.get("file"):
        shell.state.written[shell.state.path(file) or ""] = groups["content"]
    else:
        change_folder(shell, [(groups.get("folder") or groups.get("literal_folder", UNKNOWN)).strip(" \"'")])
