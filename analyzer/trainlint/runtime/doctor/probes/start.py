"""Load this folder as a package under a name of its own, and serve requests."""

import importlib
import os
import sys
import types

PACKAGE = "trainlint_probes"

if __name__ == "__main__":
    folder = os.path.dirname(os.path.realpath(__file__))
    # Left on the path, these modules could shadow the ones that a training library imports.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    sys.modules[PACKAGE].__path__ = [folder]
    importlib.import_module(f"{PACKAGE}.server").serve()
