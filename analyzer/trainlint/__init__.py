"""Tells you, before you queue a GPU job, that it will crash, why, and which line to change."""

from importlib import import_module

# Not from `typing`: under `python -m trainlint`, an import here would find the linted project's modules first.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from trainlint.api import check
    from trainlint.runtime.guard import GuardCallback, guard

__version__ = "0.1.0"
__all__ = ["GuardCallback", "__version__", "check", "guard"]

# Imported on first use: linting must not load torch, and a training job must not load the parsers.
_HOMES = {"check": "trainlint.api", "guard": "trainlint.runtime.guard", "GuardCallback": "trainlint.runtime.guard"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainlint' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
