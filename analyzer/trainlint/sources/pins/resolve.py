"""The order in which the sources of versions count."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from trainlint.model import Launch, Reason, Version, Versions
from trainlint.sources.discovery import kind_of
from trainlint.sources.ignores import folders_up
from trainlint.sources.pins.declared import agreed, folder_pins
from trainlint.sources.pins.environment import active_versions, installed_versions
from trainlint.sources.pins.installs import inline_pins, installed_in, notebook_pins
from trainlint.sources.pins.ranges import holds
from trainlint.sources.pins.requirement import Pin, pip_pin
from trainlint.sources.workspace import Workspace

_INSTALL_FOR_THEMSELVES = ("config", "dockerfile", "markdown")


def resolve_versions(
    workspace: Workspace,
    start: str,
    root: str,
    targets: Mapping[str, Version] = {},
    python: str | None = None,
    notebook: str | None = None,
    launch: Launch | None = None,
) -> Versions:
    """First match wins: targets, the `python` environment, exact pins, the active environment, declared ranges."""
    declared = _declared(workspace, start, root)
    for library, pin in notebook_pins(workspace, notebook).items() if notebook else ():
        if pin.version.text:
            declared[library] = pin.version
        elif pin.opaque:
            declared.pop(library, None)
    is_isolated = launch is not None and _add_own(declared, launch, workspace)
    if python:
        return Versions({**declared, **installed_versions(workspace, python), **targets})
    active = {} if is_isolated else active_versions(workspace)
    # One library out of range shows that this is not the environment in which the project runs.
    if not all(holds(declared[library], active[library]) for library in declared.keys() & active.keys()):
        active = {}
    pinned = {library: version for library, version in declared.items() if version.exact}
    return Versions({**declared, **active, **pinned, **targets})


def has_own_pins(launch: Launch) -> bool:
    return bool(launch.installs or launch.reads_inline_pins) or kind_of(launch.span.path) in _INSTALL_FOR_THEMSELVES


def _add_own(declared: dict[str, Version], launch: Launch, workspace: Workspace) -> bool:
    """What the launch installs for itself. Returns whether that is all of its environment."""
    inline = inline_pins(workspace, launch.script) if launch.reads_inline_pins and launch.script else None
    if inline is not None:
        declared.clear()
    # A job's file or a README may install the project's requirements too, before or after.
    for pin in (
        installed_in(workspace, launch.span.path) if kind_of(launch.span.path) in _INSTALL_FOR_THEMSELVES else ()
    ):
        if pin.version.text or pin.opaque:
            declared[pin.version.library] = agreed([pin, Pin(declared.get(pin.version.library, pin.version))])
    declared.update((pin.version.library, pin.version) for pin in inline or ())
    for word in launch.installs:
        if (added := pip_pin(word.text or "")) and (added.version.text or added.opaque):
            source = Reason(f"{added.version} is required here", word.span)
            declared[added.version.library] = replace(added.version, source=source)
    return inline is not None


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
