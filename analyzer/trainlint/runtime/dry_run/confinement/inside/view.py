"""The files as the job sees them: the real tree, with the changes in `scratch/files` laid over it.

That folder mirrors the paths that were changed. All state is in it, so every process has the same view. Three kinds of
link, none of which the kernel can follow, record what is not a plain file or folder:

- `_GONE` hides a real entry;
- `_REAL + path` stands for a real entry under another name, so that renames and links copy nothing;
- such a link named `_BELOW`, in a folder, names the real folder whose entries show through it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from .notes import PROJECT, SCRATCH, note, refusal, system, within

FILES = f"{SCRATCH}/files"
LARGE = 2**24  # bytes; what can be done without a copy is, above this size
COPY_LIMIT = 2**30
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_GONE, _REAL, _BELOW = "/dev/null/gone", "/dev/null/real", ".trainlint-below"
_NOWHERE = f"{SCRATCH}/nowhere"
_LOCK = f"{SCRATCH}/lock"  # grows by a byte with each change, which tells every process to forget what it found
_KERNELS = ("/proc", "/dev/fd")  # their links are not paths
_thread = threading.local()


class Place(NamedTuple):
    path: str  # as the job knows it, with links resolved
    slot: str  # where a change to it goes
    content: str  # where it is now, if it exists
    below: str | None = None  # the real folder whose entries show through it
    link: str | None = None
    parent: Any = None

    @property
    def own(self) -> bool:
        return self.content == self.slot

    @property
    def mode(self) -> int:
        """0 if it does not exist."""
        try:
            return int(system.lstat(self.content).st_mode)
        except FileNotFoundError:
            return 0


_ROOT = Place("", FILES, FILES, "/")


def install() -> None:
    with contextlib.suppress(FileExistsError):
        system.symlink(f"{_REAL}/", f"{FILES}/{_BELOW}")


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _target(path: str) -> str | None:
    try:
        return str(system.readlink(path))
    except OSError:
        return None


_real_target = functools.lru_cache(maxsize=2**14)(_target)  # the job cannot change these


def _child(parent: Place, name: str) -> Place:
    path, slot = f"{parent.path}/{name}", f"{parent.slot}/{name}"
    if path in (SCRATCH, FILES):
        return _ROOT if path == FILES else Place(path, path, path, parent=parent)
    if parent.own and system.access(slot, os.F_OK, follow_symlinks=False):
        target = _target(slot)
        if target is None:
            below = _target(f"{slot}/{_BELOW}")
            return Place(path, slot, slot, below and below[len(_REAL) :], None, parent)
        if target == _GONE:
            return Place(path, slot, _NOWHERE, parent=parent)
        if target.startswith(_REAL):
            return Place(path, slot, target[len(_REAL) :], target[len(_REAL) :], None, parent)
        return Place(path, slot, slot, None, target, parent)
    if parent.below is None:
        return Place(path, slot, slot if parent.own else _NOWHERE, parent=parent)
    real = f"{parent.below.rstrip('/')}/{name}"
    return Place(path, slot, real, real, _real_target(real), parent)


def _walk(here: Place, path: str, follow: bool) -> Place:
    names, links = path.split("/")[::-1], 0
    while names:
        name = names.pop()
        if here.slot == _NOWHERE or f"{here.path}/{name}" in _KERNELS:
            here = Place(f"{here.path}/{name}", _NOWHERE, f"{here.path}/{name}", f"{here.path}/{name}")
        elif name == "..":
            system.lstat(here.content)
            here = here.parent or here
        elif name not in ("", "."):
            child = _child(here, name)
            if child.link is None or not (follow or names):
                here = child
                continue
            if (links := links + 1) > 40:
                raise failure(errno.ELOOP)
            names += child.link.split("/")[::-1]
            here = _ROOT if child.link[0] == "/" else here
    return here


@functools.lru_cache(maxsize=2**12)
def _folder(path: str, changes_so_far: int) -> Place:
    return _walk(_ROOT, path, follow=True)


def find(path: Any, follow: bool = True) -> Place:
    """Resolve a path as the kernel would, if the changes were real."""
    text = os.fsdecode(path)
    if not text:
        raise failure(errno.ENOENT)
    text = text if text[0] == "/" else f"{system.getcwd()}/{text}"
    if getattr(_thread, "changing", False):
        return _walk(_ROOT, text, follow)
    folder, _, name = text.rpartition("/")
    return _walk(_folder(folder, system.stat(_LOCK).st_size), name, follow)


def outward(path: str) -> str:
    """The job's name for a path in the scratch folder."""
    return (path[len(FILES) :] or "/") if within(path, FILES) else path


def written(path: Any) -> bool:
    """Whether the job itself wrote this file."""
    try:
        place = find(path)
        return place.own and stat.S_ISREG(place.mode)
    except OSError:
        return False


def is_large(place: Place, limit: int = LARGE) -> bool:
    return not place.own and stat.S_ISREG(place.mode) and system.stat(place.content).st_size > limit


def entries(place: Place) -> dict[str, os.DirEntry[str] | None]:
    """A folder's names, each with its real entry if the job has not changed it."""
    found: dict[str, os.DirEntry[str] | None] = {}
    if place.below or not place.own:
        found = {entry.name: entry for entry in system.scandir(place.below or place.content) if entry.path != SCRATCH}
    for name in system.listdir(place.slot) if place.own else ():
        found[name] = None
        if name.startswith(_BELOW) or _target(f"{place.slot}/{name}") == _GONE:
            del found[name]
    return found


@contextlib.contextmanager
def changing() -> Iterator[None]:
    """One change at a time, over all processes. A finalizer may start another in the midst of one."""
    if getattr(_thread, "changing", False):
        yield
        return
    handle = system.open(_LOCK, os.O_WRONLY | os.O_APPEND)
    _thread.changing = True
    try:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        _thread.changing = False
        try:
            os.write(handle, b".")
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(handle, fcntl.LOCK_UN)  # closing would not do, had another thread forked
            os.close(handle)


def _staging(place: Place) -> str:
    """Readers take no lock, so an entry is made under this name and then renamed."""
    return f"{os.path.dirname(place.slot)}/{_BELOW}-{os.urandom(6).hex()}"


def _clear(slot: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(system.lstat(slot).st_mode):
            system.unlink(slot)
            return
        for name in system.listdir(slot):
            _clear(f"{slot}/{name}")
        system.rmdir(slot)


def _put(source: str, slot: str) -> None:
    try:
        system.rename(source, slot)
    except OSError as error:
        if error.errno not in (errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST, errno.EXDEV):
            raise
        _clear(slot)
        # Before Linux 5.19, Landlock lets nothing move to another folder.
        (_copy if error.errno == errno.EXDEV else system.rename)(source, slot)
        _clear(source)


def _put_link(target: str, place: Place) -> None:
    system.symlink(target, staged := _staging(place))
    _put(staged, place.slot)


def _copy(source: str, slot: str) -> None:
    status = system.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        system.symlink(system.readlink(source), slot)
    elif stat.S_ISDIR(status.st_mode):
        system.mkdir(slot)
        for name in system.listdir(source):
            _copy(f"{source}/{name}", f"{slot}/{name}")
    else:
        with open(source, "rb", opener=system.open) as old, open(slot, "xb", opener=system.open) as new:
            shutil.copyfileobj(old, new)
        system.chmod(slot, stat.S_IMODE(status.st_mode) | 0o600)
        system.utime(slot, ns=(status.st_atime_ns, status.st_mtime_ns))


def own_folder(place: Place) -> str:
    """Give a folder its place in scratch, where changes to its entries go."""
    if not stat.S_ISDIR(system.lstat(place.content).st_mode):
        raise failure(errno.ENOTDIR)
    if not place.own and (_target(place.slot) or not system.access(place.slot, os.F_OK)):
        _own_parent(place)
        system.mkdir(staged := _staging(place))
        system.symlink(_REAL + place.content, f"{staged}/{_BELOW}")
        _put(staged, place.slot)
    return place.slot


def _own_parent(place: Place) -> None:
    if place.parent is None or place.path == SCRATCH:
        raise refusal(f"changing {place.path or '/'}")
    own_folder(place.parent)


def vacancy(path: Any, follow: bool = False) -> Place:
    """Where to create `path`. A missing folder outside the project may well exist where the job will run."""
    place = find(path, follow)
    missing, folder = [], place.parent
    while folder and not folder.mode:
        missing.append(folder)
        folder = folder.parent
    if missing and missing[-1].below and not within(place.path, PROJECT):
        note("assumed", missing[0].path)
        own_folder(folder)
        for absent in reversed(missing):
            system.mkdir(absent.slot)
            system.symlink(_REAL + absent.content, f"{absent.slot}/{_BELOW}")
        place = find(path, follow)
    _own_parent(place)
    return place


def create(path: Any) -> Place:
    """An empty slot for something that must not exist yet."""
    if find(path, follow=False).mode:
        raise failure(errno.EEXIST)
    place = vacancy(path)
    _clear(place.slot)
    return place


def open_file(path: Any, flags: int, mode: int = 0o777) -> int:
    exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    follow = not (exclusive or flags & os.O_NOFOLLOW)
    place = find(path, follow)
    if not flags & WRITING:
        return int(system.open(place.content, flags, mode))
    if place.slot == _NOWHERE:
        number = place.path.rpartition("/fd/")[2]
        writable = number.isdigit() and fcntl.fcntl(int(number), fcntl.F_GETFL) & os.O_ACCMODE
        return int(system.open(place.content if writable else os.devnull, flags))
    if stat.S_ISCHR(kind := place.mode) or (place.own and stat.S_ISFIFO(kind)):
        return int(system.open(place.content, flags))
    with changing():
        place = find(path, follow)
        if not (kind := place.mode):
            if not flags & os.O_CREAT:
                raise failure(errno.ENOENT)
            place = vacancy(path, follow)
            _clear(place.slot)
        elif exclusive or place.link:
            raise failure(errno.EEXIST if exclusive else errno.ELOOP)
        elif stat.S_ISDIR(kind):
            own_folder(place)  # the kernel refuses, unless this asks for a nameless file in it
        elif not place.own:
            _own_file(place, keep=stat.S_ISREG(kind) and not flags & os.O_TRUNC)
        return int(system.open(place.slot, flags, mode))


def _own_file(place: Place, keep: bool) -> None:
    if keep and is_large(place, COPY_LIMIT):
        raise refusal(f"changing part of {place.path}, which is too large to copy")
    _own_parent(place)
    staged = _staging(place)
    if keep:
        _copy(place.content, staged)
    else:
        os.close(system.open(staged, os.O_CREAT | os.O_WRONLY, 0o666))
    _put(staged, place.slot)


def writable(path: Any, keep: bool) -> str:
    """A file that native code may write in place of `path`."""
    os.close(open_file(path, os.O_WRONLY | os.O_CREAT | (0 if keep else os.O_TRUNC), 0o666))
    place = find(path)
    return place.content if place.own else os.devnull


def _vacate(place: Place) -> None:
    _own_parent(place)
    below = place.parent.below
    if below and system.access(f"{below}/{os.path.basename(place.path)}", os.F_OK, follow_symlinks=False):
        _put_link(_GONE, place)
    else:
        _clear(place.slot)


def _check_removable(place: Place, folder: bool) -> None:
    if stat.S_ISDIR(system.lstat(place.content).st_mode) != folder:
        raise failure(errno.ENOTDIR if folder else errno.EISDIR)
    if folder and entries(place):
        raise failure(errno.ENOTEMPTY)


def remove(path: Any, folder: bool) -> None:
    place = find(path, follow=False)
    _check_removable(place, folder)
    _vacate(place)


def rename(source: str, destination: str) -> None:
    old = find(source.rstrip("/"), follow=False)
    folder = stat.S_ISDIR(system.lstat(old.content).st_mode)
    new = vacancy(destination)
    if old.path == new.path:
        return
    if within(new.path, old.path):
        raise failure(errno.EINVAL)
    if new.mode:
        _check_removable(new, folder)
    _own_parent(old)
    if old.own:
        _put(old.slot, new.slot)
    else:
        _put_link(old.link or _REAL + old.content, new)
    _vacate(old)


def link(old: Place, new: Place) -> None:
    """Give a file a second name."""
    if stat.S_ISDIR(system.lstat(old.content).st_mode):
        raise failure(errno.EPERM)
    if old.link or not old.own:
        _put_link(old.link or _REAL + old.content, new)
        return
    try:
        system.link(old.slot, new.slot)
    except OSError:
        _copy(old.slot, new.slot)
