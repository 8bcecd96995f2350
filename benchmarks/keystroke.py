"""From a keystroke to its diagnostics in a 1,500-line modeling file that a run trains, through the real server.

Lines are typed key by key into functions from the top of the file to its end, each key as soon as the last one's
diagnostics arrive. A key's cost is the server's CPU time, so this needs Linux. Half of the keys leave a line that does
not parse and are cheap, so the p95 is the figure to go by. For its memory, a second server gets edits that all parse
and move most of the file. Exits with 1 if a target is missed.

python benchmarks/keystroke.py [--only time|memory] [--lines N] [--file MODELING.py --project FOLDER]
"""

import argparse
import ast
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import libcst
from speed import Row

CASE = Path(__file__).parents[1] / "tests/fixtures/cases/motivating/glm4-lora-zero3/broken"
MODELING = "models/glm-4-9b-chat/modeling_chatglm.py"
LINES = 1_500
EDITS = 300
TYPED_LINES = 13
TYPED = "scale = max(1.0, {number} / 2)"


class Editor:
    """Opens one file. It speaks the protocol by hand, so that little of the measured time is the client's."""

    def __init__(self, folder: Path, file: Path) -> None:
        command = [sys.executable, "-m", "trainlint", "server"]
        self._server: Any = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._uri, self._version = file.as_uri(), 0
        self._send("initialize", {"capabilities": {}, "rootUri": folder.as_uri()}, id=1)
        self._send("initialized", {})
        document = {"uri": self._uri, "languageId": "python", "version": 0, "text": file.read_text()}
        self._send("textDocument/didOpen", {"textDocument": document})
        self.codes = sorted({diagnostic["code"] for diagnostic in self._diagnostics()})

    def edit(self, text: str) -> None:
        """Returns when the diagnostics for this very version arrive."""
        self._version += 1
        document = {"uri": self._uri, "version": self._version}
        self._send("textDocument/didChange", {"textDocument": document, "contentChanges": [{"text": text}]})
        self._diagnostics()

    def cpu_time(self) -> float:
        """Of all the server's threads. The clock's number is what `clock_getcpuclockid` gives."""
        return time.clock_gettime(~self._server.pid << 3 | 2)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self._server.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def close(self) -> None:
        self._server.communicate()

    def _send(self, method: str, params: object, **more: object) -> None:
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more}).encode()
        self._server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._server.stdin.flush()

    def _diagnostics(self) -> Any:
        sent = (message.get("params", {}) for message in self._messages())
        fresh = (params for params in sent if (params.get("uri"), params.get("version")) == (self._uri, self._version))
        return next(fresh)["diagnostics"]

    def _messages(self) -> Iterator[Any]:
        length = 0
        for line in self._server.stdout:
            if line.startswith(b"Content-Length:"):
                length = int(line.split()[1])
            elif not line.strip():
                message = json.loads(self._server.stdout.read(length))
                if complaint := message.get("params", {}).get("message"):
                    sys.exit(complaint)
                yield message
        sys.exit("the server stopped")


def milliseconds(clock: Callable[[], float], work: Callable[..., object], *arguments: object) -> float:
    started = clock()
    work(*arguments)
    return 1000 * (clock() - started)


def padded(source: str) -> str:
    """Adds renamed copies of the file's classes, with names of their own inside so that no parse is shared."""
    classes = source[source.index("\nclass ") :]
    names = re.findall(r"^(?:class|def) (\w+)", classes, re.MULTILINE)
    copy = 0
    while source.count("\n") < LINES:
        copy += 1
        source += "\n" + re.sub(rf"\b(?:self|{'|'.join(names)})\b", rf"\g<0>{copy}", classes)
    return source


def places(source: str, count: int) -> list[tuple[str, ast.stmt]]:
    """Statements of functions, drawn by lot, each with its function's name."""
    found = []
    for outer in ast.parse(source).body:
        owner, members = (f"{outer.name}.", outer.body) if isinstance(outer, ast.ClassDef) else ("", [outer])
        for function in (member for member in members if isinstance(member, ast.FunctionDef)):
            body = function.body[ast.get_docstring(function) is not None :]
            found += ((owner + function.name, statement) for statement in body)
    return sorted(random.Random(0).sample(found, count), key=lambda place: place[1].lineno)


def keystrokes(source: str, below: ast.stmt, line: str) -> Iterator[str]:
    lines, at = source.splitlines(keepends=True), below.lineno - 1
    for length in range(len(line) + 1):
        yield "".join([*lines[:at], f"{' ' * below.col_offset}{line[:length]}\n", *lines[at:]])


def time_keys(folder: Path, file: Path, lines: int) -> Row:
    source, editor = file.read_text(), Editor(folder, file)
    print(f"{file.name}: {len(source.splitlines()):,} lines, showing {', '.join(editor.codes) or 'nothing'}")
    keys: list[float] = []
    parses, walks = [], []
    for number, (name, below) in enumerate(places(source, lines)):
        # The two sides take turns, so that a change in the machine's load touches both.
        parses.append(milliseconds(time.process_time, libcst.parse_module, source))
        walks.append(milliseconds(time.process_time, libcst.parse_module(source).visit, libcst.CSTVisitor()))
        texts = keystrokes(source, below, TYPED.format(number=number))
        own = [milliseconds(editor.cpu_time, editor.edit, text) for text in texts]
        # The first key also takes back the line before, and the second to sixth spell a name.
        print(f"  new line {own[0]:5.0f} ms   letter {statistics.median(own[1:6]):5.0f} ms   in {name}")
        keys += own
    editor.close()
    p95, parse = statistics.quantiles(keys, n=20)[-1], statistics.median(parses)
    whole = parse + statistics.median(walks)
    detail = f"{p95:.0f} ms / {parse:.0f} ms; median {statistics.median(keys):.0f} ms; {p95 / whole:.2f} with its walk"
    return Row("a keystroke, p95 / libcst's parse of the file", p95 / parse, 0.25, detail)


def weigh_server(folder: Path, file: Path) -> Row:
    source, editor = file.read_text(), Editor(folder, file)
    _, below = places(source, TYPED_LINES)[0]
    lines, at = source.splitlines(keepends=True), below.lineno - 1
    for number in range(EDITS):
        line = f"{' ' * below.col_offset}{TYPED.format(number=number)}\n"
        editor.edit("".join([*lines[:at], line, "\n" * number, *lines[at:]]))
    peak = editor.peak_megabytes()
    editor.close()
    return Row(f"peak MB of the server over {EDITS} edits with no pause", peak, 200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("time", "memory"))
    parser.add_argument("--lines", type=int, default=TYPED_LINES, help="how many lines to type, of about 24 keys each")
    parser.add_argument("--file", type=Path, help="a modeling file to use instead of the bundled one")
    parser.add_argument("--project", type=Path, help="the folder that holds --file; nothing is written to it")
    arguments = parser.parse_args()
    if bool(arguments.file) != bool(arguments.project):
        parser.error("--file and --project go together")

    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.file:
            arguments.project = shutil.copytree(CASE, Path(scratch, "run"))
            arguments.file = arguments.project / MODELING
            arguments.file.write_text(padded(arguments.file.read_text()))
        folder, file = arguments.project.resolve(), arguments.file.resolve()
        rows = []
        for name, measure in {"time": partial(time_keys, lines=arguments.lines), "memory": weigh_server}.items():
            if arguments.only in (None, name):
                rows.append(measure(folder, file))
                print(rows[-1], flush=True)
    sys.exit(not all(row.holds for row in rows))


if __name__ == "__main__":
    main()
