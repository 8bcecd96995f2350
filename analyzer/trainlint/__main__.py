"""The process around the command line."""

import atexit
import gc
import os
import sys


def run() -> None:
    # Imports and parsing make many objects and few cycles, so the default rate of collection is wasted time.
    gc.set_threshold(400_000)
    statuses: list[object] = []
    atexit.register(_leave, statuses)  # The first to be registered runs last.
    from trainlint.cli import main

    try:
        main()
    except SystemExit as ending:
        statuses.append(ending.code)
        raise


def _leave(statuses: list[object]) -> None:
    """Taking the modules apart would add a tenth to a small check's time, to free what the system takes back."""
    if statuses and isinstance(status := statuses[0], int):
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


if __name__ == "__main__":
    # `python -m` searches the working directory first, where a project's own `yaml.py` would be imported and run.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        try:
            if sys.path[0] == os.getcwd():
                del sys.path[0]
        except OSError:
            pass  # There is no working directory, which `main` reports.
    run()
