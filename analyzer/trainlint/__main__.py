import os
import sys

# `python -m` searches the working directory first, where a project's own `yaml.py` would be imported and run.
if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    try:
        if sys.path[0] == os.getcwd():
            del sys.path[0]
    except OSError:
        pass  # There is no working directory, which `main` reports.

from trainlint.cli import main

main()
