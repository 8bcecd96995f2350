"""The order in which the sources of versions count."""

from __future__ import annotations

from collections.abc import Mapping

from trainlint.model import Version, Versions
from trainlint.sources.ignores import folders_up
from trainlint.sources.pins.declared import agreed, folder_pins
from trainlint.sources.pins.environment import active_versions, installed_versions
from trainlint.sources.pins.installs import notebook_pins
from trainlint.sources.pins.ranges import holds
from trainlint.sources.workspace import Workspace


def resolve_versions(
    workspace: Workspace,
    start: str,
    root: str,
    targets: Mapping[str, Version] = {},
    python: str | None = None,
    notebook: str | None = None,
) -> Versions:
    """First match wins: targets, the `python` environment, exact pins, the active environment, declared ranges."""
    declared = _declared(workspace, start, root)
    for library, pin in notebook_pins(workspace, notebook).items() if notebook else ():
        if pin.version.text:
            declared[library] = pin.version
        elif pin.opaque:
            declared.pop(library, None)
    if python:
        return Versions({**declared, **installed_versions(workspace, python), **targets})
    active = active_versions(workspace)
    # One library out of range shows that this is not the environment in which the project runs.
    if not all(holds(declared[library], active[library]) for library in declared.keys() & active.keys()):
        active = {}
    pinned = {library: version for library, version in declared.items() if version.exact}
    return Versions({**declared, **active, **pinned, **targets})


def _declared(workspace: Workspace, start: str, root: str) -> dict[str, Version]:
    versions: dict[str, Version] = {}
    settled: set[str] = set()
    for folder in folders_up(start, root):
        for library, pins in folder_pins(workspace, folder).items():
            version, nearer = agreed(pins), versions.get(library)
            if library in settled:
                continue
            if nearer is None or not nearer.text or (version.exact and holds(nearer, version)):
                versions[library] = version
            if any(pin.version.exact or pin.opaque for pin in pins):
                settled.add(library)
    return {library: version for library, version in versions.items() if version.text}
