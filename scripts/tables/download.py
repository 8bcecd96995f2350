"""Fetches releases from the index that pip is configured with."""

from __future__ import annotations

import ast
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.version import Version

from tables.archive import Archive

PARALLEL_DOWNLOADS = 4


def fetch(distribution: str, oldest: str, cache: Path, ends_of_minors: bool = False) -> list[Archive]:
    """The final releases from `oldest` on, oldest first; only the first and last of each minor if asked."""
    from unearth import PackageFinder  # `pip download` would run an sdist's setup.py.

    finder = PackageFinder(index_urls=index_urls(), ignore_compatibility=True)
    found = finder.find_all_packages(distribution, allow_yanked=True)
    links = {Version(one.version): one.link for one in sorted(found, key=lambda one: one.link.is_wheel) if one.version}
    wanted = [version for version in sorted(links) if version >= Version(oldest) and not version.is_prerelease]

    def download(version: Version) -> Archive:
        path = cache / links[version].filename
        if not path.exists():
            partial = path.with_suffix(".partial")
            with finder.session.get_stream(links[version].url_without_fragment) as response:
                response.raise_for_status()
                partial.write_bytes(b"".join(response.iter_bytes()))
            partial.rename(path)
        return Archive(version.base_version, path)

    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(download, sample(wanted, ends_of_minors)))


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
