"""Python imports this as it starts, so each interpreter of a job is confined before any of the job's code runs."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


if __name__ == "sitecustomize":
    try:
        _inside = os.path.join(os.path.dirname(_HERE), "inside", "__init__.py")
        _run(importlib.util.spec_from_file_location("trainlint_confinement", _inside))
        sys.modules["trainlint_confinement"].install(_HERE)
    except BaseException as error:
        # Python would print the error and go on, unconfined.
        print(f"trainlint cannot confine {sys.executable}: {error!r}", file=sys.stderr, flush=True)
        os._exit(70)
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    _run(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the one that this file hides
