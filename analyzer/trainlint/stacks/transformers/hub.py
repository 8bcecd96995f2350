"""Finds a model's folder: a local path, or a snapshot in the Hugging Face or ModelScope cache. Never the network."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from trainlint.script.values import Call, Const, constant
from trainlint.sources.workspace import Unreadable
from trainlint.stacks.core.state import RunState

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SAME_PUBLISHER = ("THUDM", "zai-org", "ZhipuAI")


def model_folder(state: RunState, name: str, call: Call) -> str | None:
    """The folder that holds the config.json of the model that `call` loads. `name` is empty where it is not known."""
    process, revision = state.ev.process, call.get(None, "revision")
    local = process.resolve(os.path.expanduser(name)) if name else None
    cache_dir = constant(call.get(None, "cache_dir"))
    cached = _cached(state, name, cache_dir, revision.value) if isinstance(revision, Const) else ()
    folders = filter(None, (_mapped(state, name), local, *cached))
    return next((folder for folder in folders if process.workspace.is_file(os.path.join(folder, "config.json"))), None)


def _mapped(state: RunState, name: str) -> str | None:
    """The folder that the user gives for this name, for a folder above it, or for every model."""
    models = state.plan.models
    above = max((key for key in models if f"{name}/".startswith(f"{key.rstrip('/')}/")), key=len, default=None)
    return os.path.normpath(f"{models[above]}/{name.removeprefix(above)}") if above else models.get("*")


def code_folder(state: RunState, repository: str) -> str | None:
    """The cached folder of a repository that an `auto_map` entry names for its code."""
    return next(
        filter(
            state.ev.process.workspace.is_dir,
            (*filter(None, [_mapped(state, repository)]), *_cached(state, repository)),
        ),
        None,
    )


def _variable(state: RunState, name: str) -> str | None:
    value = constant(state.ev.environment[name]) or os.environ.get(name)
    return state.ev.process.resolve(os.path.expanduser(str(value))) if value else None


def _cached(state: RunState, name: str, cache_dir: object = None, revision: object = None) -> Iterator[str]:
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
            yield from _snapshots(state, os.path.join(hub, f"models--{dashed}"), revision)
        yield from _snapshots(state, os.path.join(modelscope, "models", dashed), revision)
        for layout in ("", "hub", "models", "hub/models"):
            for spelling in dict.fromkeys((candidate, candidate.replace(".", "___"))):
                yield os.path.normpath(os.path.join(modelscope, layout, spelling))


def _snapshots(state: RunState, repository: str, revision: object) -> Iterator[str]:
    """Only the one for `revision`, if it is given. Otherwise any may stand in for the default branch's."""
    workspace, snapshots = state.ev.process.workspace, os.path.join(repository, "snapshots")
    if not workspace.is_dir(snapshots):
        return
    try:
        reference = os.path.normpath(os.path.join(repository, "refs", str(revision or "main")))
        wanted = workspace.read_bytes(reference, 200).decode("ascii", "replace").strip()
    except Unreadable:
        wanted = str(revision or "master")
    saved = sorted(workspace.list_dir(snapshots, 100), key=lambda name: name != wanted)
    yield from (os.path.join(snapshots, name) for name in saved if name == wanted or not revision)
