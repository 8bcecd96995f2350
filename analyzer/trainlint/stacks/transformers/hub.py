"""Finds a model's folder: a local path, or a snapshot in the Hugging Face or ModelScope cache. Never the network."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from trainlint.script.values import Value, constant
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.core.state import RunState

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SAME_PUBLISHER = ("THUDM", "zai-org", "ZhipuAI")


def model_folder(state: RunState, name: str, cache_dir: Value) -> str | None:
    """The folder that holds the model's config.json."""
    workspace = state.ev.process.workspace
    local = state.ev.process.resolve(os.path.expanduser(name))
    for folder in filter(None, (local, *_cached(state, name, constant(cache_dir)))):
        if workspace.is_file(os.path.join(folder, "config.json")):
            return folder
    return None


def code_folder(state: RunState, repository: str) -> str | None:
    """The cached folder of a repository that an `auto_map` entry names for its code."""
    return next(filter(state.ev.process.workspace.is_dir, _cached(state, repository, None)), None)


def _variable(state: RunState, name: str) -> str | None:
    value = constant(state.ev.environment[name]) or os.environ.get(name)
    return state.ev.process.resolve(os.path.expanduser(str(value))) if value else None


def _cached(state: RunState, name: str, cache_dir: object) -> Iterator[str]:
    if not _HUB_ID.fullmatch(name):
        return
    owner, _, model = name.rpartition("/")
    names = [name, *(f"{other}/{model}" for other in _SAME_PUBLISHER if owner in _SAME_PUBLISHER and other != owner)]
    user_cache = _variable(state, "XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = _variable(state, "HF_HOME") or os.path.join(user_cache, "huggingface")
    hubs = [
        state.ev.process.resolve(cache_dir) if isinstance(cache_dir, str) else None,
        _variable(state, "TRANSFORMERS_CACHE"),
        _variable(state, "HF_HUB_CACHE") or _variable(state, "HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub"),
    ]
    modelscope = _variable(state, "MODELSCOPE_CACHE") or os.path.expanduser("~/.cache/modelscope")
    for candidate in names:
        dashed = candidate.replace("/", "--")
        for hub in filter(None, hubs):
            yield from _snapshots(state, os.path.join(hub, f"models--{dashed}"))
        yield from _snapshots(state, os.path.join(modelscope, "models", dashed))
        for layout in ("", "hub", "models", "hub/models"):
            for spelling in dict.fromkeys((candidate, candidate.replace(".", "___"))):
                yield os.path.normpath(os.path.join(modelscope, layout, spelling))


def _snapshots(state: RunState, repository: str) -> Iterator[str]:
    workspace, snapshots = state.ev.process.workspace, os.path.join(repository, "snapshots")
    if not workspace.is_dir(snapshots):
        return
    revisions = workspace.list_dir(snapshots, 100)
    try:
        main = workspace.read_bytes(os.path.join(repository, "refs", "main"), 200).decode("ascii", "replace").strip()
    except Unreadable:
        main = "master"
    yield from (os.path.join(snapshots, revision) for revision in sorted(revisions, key=lambda name: name != main))
