"""What runs in the job's own interpreter, as `trainlint_confinement`. It needs only the standard library."""

from . import commands, files, native, network, shared_memory, trackers, view
from .blame import caused
from .view import written

__all__ = ["caused", "install", "written"]


def install(startup_folder: str) -> None:
    view.install()
    files.install()
    native.install()
    shared_memory.install()
    network.install()
    commands.install(startup_folder)
    trackers.install()
