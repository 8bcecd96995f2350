"""Load this folder as a package under a name of its own, and be one rank of the job."""

import importlib
import os
import sys
import types

PACKAGE = "trainlint_rehearsal"

if __name__ == "__main__":
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    sys.modules[PACKAGE].__path__ = [folder]
    importlib.import_module(f"{PACKAGE}.rank").main()
