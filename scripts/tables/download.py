"""Fetches releases from the index that pip is configured with."""

from __future__ import annotations

import ast
import io
import re
import subprocess
import sys
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from packaging.version import Version

from tables.archive import Archive

PARALLEL_DOWNLOADS = 4
READ_AHEAD = 1 << 19


def fetch(
    distribution: str, oldest: str, cache: Path, ends_of_minors: bool = False, only: Callable[[str], bool] | None = None
) -> list[Archive]:
    """The final releases from `oldest` on, oldest first; only the first and last of each minor if asked.

    Of a huge wheel `only` selects the files to download. The others are left empty.
    """
    from unearth import PackageFinder  # `pip download` would run an sdist's setup.py.

    finder = PackageFinder(index_urls=index_urls(), ignore_compatibility=True)
    found = finder.find_all_packages(distribution, allow_yanked=True)
    ranked = sorted(found, key=lambda one: (one.link.is_wheel, bool(re.search("linux.*x86_64", one.link.filename))))
    links = {Version(one.version): one.link for one in ranked if one.version and "+" not in one.version}
    wanted = [version for version in sorted(links) if version >= Version(oldest) and not version.is_prerelease]

    def download(version: Version) -> Archive:
        path = cache / (f"{distribution}-{version}-excerpt.whl" if only else links[version].filename)
        if not path.exists():
            partial, url = path.with_suffix(".partial"), links[version].url_without_fragment
            if only:
                with zipfile.ZipFile(RemoteFile(finder.session, url)) as wheel, zipfile.ZipFile(partial, "w") as part:
                    for name in wheel.namelist():
                        if name.endswith((".py", ".pyi", ".so")):
                            part.writestr(name, wheel.read(name) if only(name) else b"")
            else:
                with finder.session.get_stream(url) as response:
                    response.raise_for_status()
                    partial.write_bytes(b"".join(response.iter_bytes()))
            partial.rename(path)
        return Archive(version.base_version, path)

    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(download, sample(wanted, ends_of_minors)))


class RemoteFile(io.RawIOBase):
    """A file on the index, of which only the parts that are read are downloaded."""

    def __init__(self, session: Any, url: str) -> None:
        self._session, self._url, self._position = session, url, 0
        self._size = int(self._get("-1").headers["content-range"].rpartition("/")[2])
        self._start, self._block = 0, b""

    def _get(self, extent: str) -> Any:
        return self._session.get(self._url, headers={"Range": f"bytes={extent}"}).raise_for_status()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._size if size < 0 else min(self._position + size, self._size)
        self._position = end
        if start < end and not self._start <= start <= end <= self._start + len(self._block):
            last = min(max(end, start + READ_AHEAD), self._size) - 1
            self._start, self._block = start, bytes(self._get(f"{start}-{last}").content)
        return self._block[start - self._start : end - self._start]


def index_urls() -> list[str]:
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    entries = (line.partition("=") for line in listed.splitlines())
    # The environment's entries come first, and win.
    settings = {key.rpartition(".")[2]: ast.literal_eval(value) for key, _, value in reversed(list(entries))}
    return [settings.get("index-url", "https://pypi.org/simple"), *settings.get("extra-index-url", "").split()]


def sample(versions: list[Version], ends_of_minors: bool) -> list[Version]:
    """One of the sorted `versions` for each x.y.z, which is as finely as trainlint tells releases apart."""
    patches = list({(version.major, version.minor, version.micro): version for version in versions}.values())
    if not ends_of_minors:
        return patches
    last = {version.release[:2]: version for version in patches}
    first = {version.release[:2]: version for version in reversed(patches)}
    return sorted({*first.values(), *last.values()})
