"""Saving edited files."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress

from trainlint.model import Problem, Span

_CACHE_LAYOUT = re.compile(
    r"/(?:models--[^/]+/(?:snapshots|blobs)|[^/]+--[^/]+/snapshots|modules/transformers_modules"
    r"|\.cache/(?:huggingface|modelscope)|modelscope/(?:hub|models))/"
)
_CACHE_VARIABLES = (
    "HF_HUB_CACHE",
    "HF_MODULES_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "MODELSCOPE_CACHE",
    "TRANSFORMERS_CACHE",
)


def in_model_cache(path: str) -> bool:
    """Whether a Hugging Face or ModelScope cache owns the file. Other projects share it, and a download resets it."""
    real = os.path.realpath(path)
    if any(_CACHE_LAYOUT.search(spelling.replace(os.sep, "/")) for spelling in (path, real)):
        return True
    caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return any(real.startswith(os.path.join(os.path.realpath(os.path.expanduser(cache)), "")) for cache in caches)


def write_files(contents: Mapping[str, bytes]) -> list[Problem]:
    """Writes all the files or none, since one remedy may span several: each is staged before any is replaced."""
    staged: dict[str, str] = {}
    try:
        for path, content in contents.items():
            staged[path] = _stage(path, content)
        for path in contents:
            os.replace(staged[path], os.path.realpath(path))
            del staged[path]
    except OSError as error:
        return [Problem(Span(path), f"cannot be written: {(error.strerror or str(error)).lower()}")]
    finally:
        for leftover in staged.values():
            with suppress(OSError):
                os.unlink(leftover)
    return []


def _stage(path: str, content: bytes) -> str:
    """A temporary twin beside the file, or beside the target of a link."""
    import tempfile

    if in_model_cache(path):
        raise OSError(errno.EPERM, "it belongs to a model cache")
    status = os.stat(path)
    if not status.st_mode & 0o222 or not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    descriptor, twin = tempfile.mkstemp(prefix=".trainlint-", dir=os.path.dirname(os.path.realpath(path)))
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        with suppress(OSError, AttributeError):  # Only root may give a file away, and Windows has no owners to set.
            os.chown(twin, status.st_uid, status.st_gid)
        os.chmod(twin, stat.S_IMODE(status.st_mode))
    except OSError:
        os.unlink(twin)
        raise
    return twin
