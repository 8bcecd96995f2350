"""Saving edited files."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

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
    """Creates or replaces all the files, or none: a full disk leaves each as it was.

    A file keeps its mode and owner, and a link stays a link.
    """
    real = {path: os.path.realpath(path) for path in contents}
    with ExitStack() as twins, ExitStack() as undo:
        try:
            new, old = {}, {}
            for path, content in contents.items():
                new[path] = twins.enter_context(_twin(path, content))
                if len(contents) > 1 and os.path.exists(path):
                    old[path] = twins.enter_context(_twin(path, Path(path).read_bytes()))
            for path in contents:
                os.replace(new[path], real[path])
                if path in old:
                    undo.callback(os.replace, old[path], real[path])
        except OSError as error:
            return [Problem(Span(path), f"cannot be written: {(error.strerror or str(error)).lower()}")]
        undo.pop_all()
    return []


@contextmanager
def _twin(path: str, content: bytes) -> Iterator[Path]:
    """A temporary file beside this one, or beside the target of a link."""
    status = os.stat(path) if os.path.exists(path) else None
    if in_model_cache(path):
        raise OSError(errno.EPERM, "it belongs to a model cache")
    if status and not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a plain file")
    if status and not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "it is read-only")
    twin = Path(os.path.realpath(path)).with_name(f".trainlint-{os.urandom(6).hex()}")
    twin.touch(0o600 if status else 0o666, exist_ok=False)
    try:
        with twin.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        if status:
            with suppress(OSError, AttributeError):  # Only root may give a file away, and Windows has no owners.
                os.chown(twin, status.st_uid, status.st_gid)
            twin.chmod(stat.S_IMODE(status.st_mode))
        yield twin
    finally:
        twin.unlink(missing_ok=True)
