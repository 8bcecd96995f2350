"""Tells a script or module that is certainly not there from one that may come from elsewhere."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from difflib import get_close_matches

from trainlint.launch import TRAINING_FLAG
from trainlint.launch.context import Context
from trainlint.launch.makers import any_writes
from trainlint.launch.paths import MAX_FOLDERS_SEARCHED, files_near, is_projects_own, nearest_file
from trainlint.model import Obstacle, Reason, Remedy, Replace, Word
from trainlint.sources.ignores import Ignores, folders_up

_TRAINING_NAME = re.compile(r"train|fine_?tun|(?<![a-z])(?:sft|dpo|grpo)(?![a-z])")
_NOT_ENTRY_POINTS = ("__init__.py", "conftest.py", "setup.py")


def looks_like_training(words: Sequence[Word]) -> bool:
    """By the name of the script or module, or by the flags."""
    texts = [word.text or word.prefix + word.suffix for word in words]
    names = [os.path.basename(text) for text in texts if text.endswith(".py")] or texts[:1]
    return any(map(_TRAINING_NAME.search, names)) or any(map(TRAINING_FLAG.match, texts))


def misspells_training(context: Context, target: Word) -> bool:
    """Whether it is a training script's name but for a slip, such as `trian.py`."""
    folder, name = os.path.split(context.path(target.text or ""))
    if not name.endswith(".py") or context.workspace.exists(os.path.join(folder, name)):
        return False
    return bool(get_close_matches(name, filter(_TRAINING_NAME.search, context.workspace.list_dir(folder)), cutoff=0.85))


def missing_script(context: Context, target: Word) -> Obstacle | None:
    """None unless the script's folder is the project's own code, and nothing could supply it."""
    spelt, workspace, root = target.text or "", context.workspace, context.root
    path = context.path(spelt)
    folder, name = os.path.split(path)
    if not name.endswith(".py") or os.pardir in spelt.split("/") or not _is_in_plain_view(context, path):
        return None
    beside = [other for other in workspace.list_dir(folder) if other.endswith(".py") and other not in _NOT_ENTRY_POINTS]
    if not beside:
        return None
    searched = list(
        dict.fromkeys((folder, *folders_up(os.path.dirname(context.command.span.path) or root, root), root))
    )
    files = list(files_near(workspace, searched))
    # The path may be right from a folder that the script does not name.
    if any(file.endswith(os.sep + os.path.normpath(spelt)) for file in files):
        return None
    if Ignores().with_file(workspace, folder).inherited_by(workspace, folder, root).covers(path):
        return None
    if name in context.earlier.fetched or any_writes(workspace, list(context.earlier.scripts), name):
        return None
    if f"{name.removesuffix('.py')}.ipynb" in context.earlier.fetched:
        return None
    nearest = nearest_file(
        path, (file for file in files if os.path.dirname(file) == folder or file.endswith(f"/{name}"))
    )
    if nearest is None and len(searched) > MAX_FOLDERS_SEARCHED:
        return None
    context.paths_found.append(0.25)  # Of the folders that it may be run from, one with code is the likelier.
    nearest = nearest and (nearest if os.path.isabs(spelt) else os.path.relpath(nearest, context.command.cwd))
    symptom = f"can't open file '{spelt}': [Errno 2] No such file or directory"
    return _obstacle(f"there is no script at `{spelt}`", symptom, context, target, nearest)


def missing_module(context: Context, target: Word) -> Obstacle | None:
    """An installed package could supply any module, so this is never certain."""
    module, workspace = target.text or "", context.workspace
    package, *inner = module.split(".")
    path = context.path(os.path.join(package, *inner))
    if not inner or not _is_in_plain_view(context, path) or workspace.exists(path) or workspace.exists(f"{path}.py"):
        return None
    files = list(files_near(workspace, [context.command.cwd]))
    if any(file.endswith(os.path.join(os.sep, package, *inner) + ".py") for file in files):
        return None
    if workspace.is_file(context.path(os.path.join(package, "__init__.py"))):
        nearest = nearest_file(f"{path}.py", (file for file in files if file.startswith(context.path(package))))
    else:  # The package has another name now.
        tail = os.path.join(os.sep, *inner) + ".py"
        nearest = next((file for file in files if len(inner) > 1 and file.endswith(tail)), None)
        if nearest is None:
            return None
    nearest = nearest and os.path.relpath(nearest, context.command.cwd).removesuffix(".py").replace(os.sep, ".")
    why, doubt = f"the project has no module `{module}`", "whether an installed package holds it"
    return _obstacle(why, "No module named", context, target, nearest, doubt)


def _is_in_plain_view(context: Context, path: str) -> bool:
    command, earlier = context.command, context.earlier
    in_container = command.slurm is not None and any(name.startswith("container") for name in command.slurm.options)
    is_hidden = in_container or earlier.unseen or path in earlier.tested or command.is_loose
    return command.cwd_known and not is_hidden and is_projects_own(path, context.root)


def _obstacle(why: str, symptom: str, context: Context, target: Word, nearest: str | None, doubt: str = "") -> Obstacle:
    remedy = Remedy(f"start `{nearest}`", (Replace(target.literal, nearest),)) if nearest and target.literal else None
    advice = f"did you mean `{nearest}`?" if nearest else "add the file, or correct the path"
    named = Reason(f"the {'module' if doubt else 'script'} is named here", target.span or context.command.span)
    outcome = f"stop at once: {why}"
    return Obstacle("the launch", outcome, (named, *target.via), advice, symptom, remedy, doubt, topic="target")
