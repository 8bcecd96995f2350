"""One program, run by Python with the real libraries and followed by the evaluator. Each gives its `result`."""

import contextlib
import io
import os
import sys
import warnings
from unittest import mock

from support.projects import write
from trainlint.model import Span, Versions
from trainlint.script.convert import NotPlain, to_plain
from trainlint.script.evaluator import Evaluator, Suspicion
from trainlint.script.library import TableLibrary
from trainlint.script.process import Process
from trainlint.script.stdlib import TABLES
from trainlint.script.stdlib.command_line import Argument
from trainlint.sources.workspace import Workspace
from trainlint.stacks import configs

FAILS, UNKNOWN = "it fails", "it is not known"


def both(folder, files, words=()):
    """What the evaluator makes of `main.py`, and what really happens."""
    write(folder, files)
    return followed(folder, words), executed(folder, words)


def followed(folder, words=()):
    argv = [Argument(word, span=Span("run.sh")) for word in ("main.py", *words)]
    ev = Evaluator(Process(Workspace(), str(folder), str(folder), Versions(), argv, python_path=[str(folder)]))
    ev.libraries = [TableLibrary(ev, [*TABLES, configs.table])]
    scope = ev.importer.run_main(str(folder / "main.py"))
    try:
        return FAILS if ev.trace.of(Suspicion) else to_plain(scope["result"])
    except NotPlain:
        return UNKNOWN


def executed(folder, words=()):
    main, started_in = type(sys)("__main__"), os.getcwd()
    main.__file__ = str(folder / "main.py")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", ["main.py", *words]))
        stack.enter_context(mock.patch.object(sys, "path", [str(folder), *sys.path]))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        stack.callback(os.chdir, started_in)
        warnings.simplefilter("ignore")
        sys.modules["__main__"] = main
        os.chdir(folder)
        try:
            exec(compile((folder / "main.py").read_text(), main.__file__, "exec"), vars(main))
        except (Exception, SystemExit):
            return FAILS
    return main.result
