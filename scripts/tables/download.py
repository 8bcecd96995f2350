"""Fetches releases from the index that pip is configured with."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.version import Version

# `pip download` runs an sdist's setup.py, and takes one release a call. pip's finder and session do neither.
from pip._internal.commands.download import DownloadCommand
from pip._internal.models.link import Link

from tables.archive import Archive

PARALLEL_DOWNLOADS = 4


def fetch(distribution: str, oldest: str, cache: Path, ends_of_minors: bool = False) -> list[Archive]:
    """The final releases from `oldest` on, oldest first; only the first and last of each minor if asked."""
    command = DownloadCommand("download", "")
    options, _ = command.parse_args([])
    with command.main_context():
        session = command.get_default_session(options)
        finder = command._build_package_finder(options, session, ignore_requires_python=True)
        links: dict[Version, Link] = {}
        for candidate in finder.find_all_candidates(distribution):
            version = Version(str(candidate.version))
            wanted = version >= Version(oldest) and not version.is_prerelease
            if wanted and (version not in links or candidate.link.is_wheel):
                links[version] = candidate.link

        def download(version: Version) -> Archive:
            path = cache / links[version].filename
            if not path.exists():
                response = session.get(links[version].url_without_fragment, headers={"Cache-Control": "no-store"})
                response.raise_for_status()
                partial = path.with_suffix(".partial")
                partial.write_bytes(response.content)
                partial.rename(path)
            return Archive(version.base_version, path)

        cache.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(download, sample(sorted(links), ends_of_minors)))


def sample(versions: list[Version], ends_of_minors: bool) -> list[Version]:
    """One of the sorted `versions` for each x.y.z, which is as finely as trainlint tells releases apart."""
    patches = list({(version.major, version.minor, version.micro): version for version in versions}.values())
    if not ends_of_minors:
        return patches
    last = {version.release[:2]: version for version in patches}
    first = {version.release[:2]: version for version in reversed(patches)}
    return sorted({*first.values(), *last.values()})
