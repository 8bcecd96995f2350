"""From an edit to fresh diagnostics in a 1,500-line modeling file, through the real server.

The goal is a p95 under 100 ms, about a third of what libcst takes to parse and walk the whole file. About half of
the edits leave a line that does not parse and are cheap, so the p95 is the figure to go by.

The text is typed twice, into two servers. In the first, each key follows as soon as diagnostics arrive. In the second
it waits for the whole check, which shows how long the runs take, and whether they corrected what was published first.

python benchmarks/keystroke.py [--rounds N] [--no-wait] [--file MODELING.py [--project FOLDER]]
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import libcst

CASE = Path(__file__).parents[1] / "tests/fixtures/cases/motivating/glm4-lora-zero3/broken"
MODELING = "models/glm-4-9b-chat/modeling_chatglm.py"
LINES = 1_500
WALKS = 7
TYPED = "scale = max(1.0, {number} / 2)"


class Editor:
    """Opens one file. It speaks the protocol by hand, so that little of the measured time is the client's."""

    def __init__(self, folder: Path, file: Path) -> None:
        command = [sys.executable, "-m", "trainlint", "server"]
        self._server: Any = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._uri, self._version = file.as_uri(), 0
        self.corrected = 0
        self._send("initialize", {"capabilities": {}, "rootUri": folder.as_uri()}, id=1)
        self._send("initialized", {})
        document = {"uri": self._uri, "languageId": "python", "version": 0, "text": file.read_text()}
        self._send("textDocument/didOpen", {"textDocument": document})
        self.codes = sorted({diagnostic["code"] for diagnostic in self._diagnostics()})

    def edit(self, text: str) -> None:
        """Returns when the first diagnostics for this very version arrive."""
        self._version += 1
        document = {"uri": self._uri, "version": self._version}
        self._send("textDocument/didChange", {"textDocument": document, "contentChanges": [{"text": text}]})
        self._diagnostics()

    def edit_and_settle(self, text: str) -> None:
        """The server answers a request only once the whole check is published."""
        self.edit(text)
        nowhere = {"textDocument": {"uri": f"{self._uri}.none"}, "position": {"line": 0, "character": 0}}
        self._send("textDocument/hover", nowhere, id=f"hover {self._version}")
        until_answer = takewhile(lambda message: "id" not in message, self._messages())
        self.corrected += self._uri in [message["params"].get("uri") for message in until_answer]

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


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def padded(source: str) -> str:
    """Adds renamed copies of the file's classes, with names of their own inside so that no parse is shared."""
    classes = source[source.index("\nclass ") :]
    names = re.findall(r"^(?:class|def) (\w+)", classes, re.MULTILINE)
    copy = 0
    while source.count("\n") < LINES:
        copy += 1
        source += "\n" + re.sub(rf"\b(?:self|{'|'.join(names)})\b", rf"\g<0>{copy}", classes)
    return source


def keystrokes(source: str, rounds: int) -> Iterator[str]:
    """A new line, typed key by key, in each of several methods from the top of the file to its end."""
    returns = list(re.finditer(r"^( {8,})return\b", source, re.MULTILINE))
    for number in range(rounds):
        at = returns[number * len(returns) // rounds]
        line = TYPED.format(number=number)
        for length in range(len(line) + 1):
            yield f"{source[: at.start()]}{at[1]}{line[:length]}\n{source[at.start() :]}"


def measure(title: str, folder: Path, file: Path, rounds: int, wait: bool) -> None:
    source = file.read_text()
    texts = list(keystrokes(source, rounds))
    print(f"{title}: {len(source.splitlines()):,} lines, {len(texts)} edits")
    for name, edit in [("diagnostics", Editor.edit), ("whole check", Editor.edit_and_settle)][: 1 + wait]:
        editor, times, walks = Editor(folder, file), [], []
        for _ in range(WALKS):
            walks.append(milliseconds(lambda: libcst.parse_module(source).visit(libcst.CSTVisitor())))
        times += (milliseconds(partial(edit, editor, text)) for text in texts)
        editor.close()
        p95, walk = statistics.quantiles(times, n=20)[-1], statistics.median(walks)
        ours = f"median {statistics.median(times):3.0f} ms   p95 {p95:3.0f} ms   slowest {max(times):3.0f} ms"
        print(f"  {name}   {ours}   libcst {walk:3.0f} ms   p95 / libcst {p95 / walk:.2f}")
    corrected = f"; the whole check corrected {editor.corrected} edits" if wait else ""
    print(f"  showing {', '.join(editor.codes) or 'nothing'}{corrected}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10, help="how many lines to type")
    parser.add_argument("--file", type=Path, help="a modeling file to use instead of the bundled one")
    parser.add_argument("--project", type=Path, help="the folder that holds --file; nothing is written to it")
    parser.add_argument("--no-wait", action="store_true", help="leave out the second pass, where the runs take long")
    arguments = parser.parse_args()
    type_into = partial(measure, rounds=arguments.rounds, wait=not arguments.no_wait)

    with tempfile.TemporaryDirectory() as scratch:
        lone = Path(scratch, "lone", "modeling.py")
        lone.parent.mkdir()
        lone.write_text(arguments.file.read_text() if arguments.file else padded((CASE / MODELING).read_text()))
        type_into("a lone file", lone.parent, lone)
        if not arguments.file:
            project = shutil.copytree(CASE, Path(scratch, "run"))
            shutil.copy(lone, project / MODELING)
            type_into("a file that a run reaches", project, project / MODELING)
        elif arguments.project:
            type_into("in its project", arguments.project.resolve(), arguments.file.resolve())


if __name__ == "__main__":
    main()
