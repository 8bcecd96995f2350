"""Results kept between commands, in the user's cache folder. Any fault of the cache only makes a check slower."""

from __future__ import annotations

import marshal
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import trainlint
from trainlint.engine.caching.stamps import digest, status_stamp

KEPT_SECONDS = 14 * 24 * 3600
MAX_FILES = 400
_SUFFIX = ".trainlint"
_CHECKSUM_BYTES = 16
_PACKAGE = os.path.dirname(trainlint.__file__)
_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE"),
    *("MODELSCOPE_CACHE", "MODELSCOPE_HOME", "XDG_CACHE_HOME", "HOME", "VIRTUAL_ENV", "CONDA_PREFIX", "PATH"),
)


def cache_folder() -> str:
    """A relative base would put the cache in the user's project. With no home either, nothing can be written."""
    bases = (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser(os.path.join("~", ".cache")))
    base = next(filter(os.path.isabs, bases), os.devnull)
    return os.environ.get("TRAINLINT_CACHE_DIR") or os.path.join(base, "trainlint")


class DiskCache:
    """The files for one way of calling trainlint. They hold while its code, plugins and environment are the same."""

    def __init__(self, folder: str, *identity: object) -> None:
        self._folder = folder
        self._name = digest(identity, sys.executable, [os.environ.get(name) for name in _VARIABLES])
        self._installation = digest(sys.version, list(_distributions()), _code_stamp([_PACKAGE]))

    def load(self, part: str) -> Any:
        """None where there is nothing that can be trusted."""
        try:
            with open(self._path(part), "rb") as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != self._checksum(data):
            return None
        plugins, stamp, value = marshal.loads(data)
        return value if stamp == _code_stamp(plugins) else None

    def save(self, part: str, value: Any, plugins: list[str]) -> None:
        """`plugins` are the files and folders that the rules came from."""
        data = marshal.dumps((plugins, _code_stamp(plugins), value))
        # A write that is cut short, or crosses another command's, fails its checksum.
        with suppress(OSError):
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            with open(self._path(part), "wb") as file:
                file.write(self._checksum(data) + data)
            self._prune()

    def _path(self, part: str) -> str:
        return os.path.join(self._folder, f"{self._name}-{part}{_SUFFIX}")

    def _checksum(self, data: bytes) -> bytes:
        return blake2b(data, digest_size=_CHECKSUM_BYTES, key=self._installation.encode()).digest()

    def _prune(self) -> None:
        with os.scandir(self._folder) as entries:
            ours = [(entry.stat().st_mtime, entry.path) for entry in entries if entry.name.endswith(_SUFFIX)]
        for rank, (written, path) in enumerate(sorted(ours, reverse=True)):
            if rank >= MAX_FILES or time.time() - written > KEPT_SECONDS:
                os.unlink(path)


def _distributions() -> Iterator[str]:
    """Names with versions, so that installing a plugin or another parser shows."""
    for folder in filter(None, sys.path):
        with suppress(OSError), os.scandir(folder) as entries:
            yield from sorted(entry.name for entry in entries if entry.name.endswith((".dist-info", ".egg-info")))


def _code_stamp(paths: Iterable[str]) -> str:
    stamps = []
    for path in paths:
        files = [path] if os.path.isfile(path) else []
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            files += [os.path.join(folder, name) for name in sorted(names)]
        for file in files:
            with suppress(OSError):
                stamps.append((file, status_stamp(os.stat(file))))
    return digest(stamps)
