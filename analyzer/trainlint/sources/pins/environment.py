"""Installed versions, read from the names of the metadata folders. No interpreter is started."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import replace

from trainlint.model import Reason, Version
from trainlint.sources.pins.libraries import LIBRARIES, normalise
from trainlint.sources.pins.ranges import spanning
from trainlint.sources.text import decode
from trainlint.sources.workspace import Unreadable, Workspace

_METADATA = re.compile(r"([\w.-]+?)-(\d[\w.+]*?)(?:-py[\d.]+)?\.(?:dist-info|egg-info)")


def site_packages(workspace: Workspace, python: str) -> list[str]:
    """The package folders of an interpreter, or of an environment's folder. Empty if it is neither."""
    if not os.path.dirname(python) and not os.path.exists(python):
        from shutil import which

        python = which(python) or python
    path = os.path.abspath(python)
    if workspace.is_dir(path):
        return [path] if path.endswith("-packages") else _package_folders(workspace, path)
    if not workspace.is_file(path):
        return []
    # The link is not resolved: a virtual environment's interpreter points out of it.
    folder = os.path.dirname(path)
    return _package_folders(workspace, os.path.dirname(folder) if folder.endswith(("bin", "Scripts")) else folder)


def installed_versions(workspace: Workspace, python: str) -> dict[str, Version]:
    versions: dict[str, Version] = {}
    for folder in reversed(site_packages(workspace, python)):
        found: dict[str, list[Version]] = {}
        source = Reason(f"installed in {folder}")
        for name in workspace.list_dir(folder):
            match = _METADATA.fullmatch(name) if name.endswith("-info") else None
            if match and (library := normalise(match[1])) in LIBRARIES:
                found.setdefault(library, []).append(replace(Version.exactly(library, match[2], source), folder=folder))
        versions |= {library: spanning(copies) for library, copies in found.items()}
    return versions


def active_versions(workspace: Workspace) -> dict[str, Version]:
    """From the first environment that can train. trainlint itself may be installed apart from it, as pipx does."""
    active = os.environ.get("VIRTUAL_ENV")
    # pre-commit activates an environment of its own over the user's, which then shows only on PATH.
    on_path = map(os.path.dirname, filter(os.path.isabs, os.get_exec_path())) if active else ()
    beneath = (prefix for prefix in on_path if workspace.is_file(os.path.join(prefix, "pyvenv.cfg")))
    for prefix in filter(None, (active, sys.prefix, *beneath, os.environ.get("CONDA_PREFIX"))):
        versions = installed_versions(workspace, prefix)
        if "torch" in versions:
            return versions
    return {}


def _package_folders(workspace: Workspace, prefix: str) -> list[str]:
    folders = []
    for base in filter(None, (prefix, _inherited_prefix(workspace, prefix))):
        folders.append(os.path.join(base, "Lib", "site-packages"))
        for lib in (os.path.join(base, "local", "lib"), os.path.join(base, "lib"), os.path.join(base, "lib64")):
            pythons = [name for name in workspace.list_dir(lib) if name.startswith(("python", "pypy"))]
            folders += [
                os.path.join(lib, name, kind) for name in pythons for kind in ("site-packages", "dist-packages")
            ]
    return [folder for folder in folders if workspace.is_dir(folder)]


def _inherited_prefix(workspace: Workspace, prefix: str) -> str | None:
    """The base installation of a virtual environment made with `--system-site-packages`."""
    path = os.path.join(prefix, "pyvenv.cfg")
    try:
        settings = decode(path, workspace.read_bytes(path)).content
    except Unreadable:
        return None
    home = re.search(r"^home = ([^\r\n]+)", settings, re.MULTILINE)
    return os.path.dirname(home[1]) if home and "include-system-site-packages = true" in settings else None
