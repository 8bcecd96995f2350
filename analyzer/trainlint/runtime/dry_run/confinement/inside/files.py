"""Send each of Python's own file functions through the view."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from . import view
from .notes import refusal, system
from .patching import Around, Replacement, replace_everywhere

_CHANGE_EVENTS = {
    f"os.{name}" for name in ("chmod", "chown", "link", "mkdir", "remove", "rename", "rmdir", "symlink", "utime")
}
_open_folders: dict[tuple[int, int], str] = {}  # by device and inode, for `dir_fd`


def _identity(handle: int) -> tuple[int, int]:
    status = os.fstat(handle)
    return status.st_dev, status.st_ino


def _named(path: Any, dir_fd: int | None = None) -> str:
    if isinstance(path, int):
        path, dir_fd = ".", path
    text = os.fsdecode(path)
    if dir_fd is None or text.startswith("/"):
        return text
    if not stat.S_ISDIR(os.fstat(dir_fd).st_mode):
        raise view.failure(errno.ENOTDIR)
    if (folder := _open_folders.get(_identity(dir_fd))) is None:
        raise refusal(f"reaching {text} through a folder that native code opened")
    return f"{folder}/{text}"


def _like(path: Any, text: str) -> Any:
    return os.fsencode(text) if not isinstance(path, int) and isinstance(os.fspath(path), bytes) else text


def _with_own_names(around: Around, paths: int = 1) -> Around:
    """An error names the paths that the job gave, never those in scratch."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, *args, **kwargs)
        except OSError as error:
            for field, path in zip(("filename", "filename2"), (*args, *kwargs.values())[:paths]):  # noqa: B905
                setattr(error, field, os.fspath(path) if isinstance(path, os.PathLike) else path)
            raise

    return call


def _inspect(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> Any:
    if not isinstance(path, int):
        follow = options.get("follow_symlinks", original not in (system.lstat, system.readlink))
        path = _like(path, view.find(_named(path, dir_fd), follow).content)
    return original(path, *args, **options)


def _access(original: Any, path: Any, mode: int, **options: Any) -> bool:
    try:
        return bool(_inspect(original, path, mode & ~os.W_OK, **options))
    except OSError:
        return False


def _open_descriptor(original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    handle = view.open_file(path := _named(os.fspath(path), dir_fd), flags, mode)
    if stat.S_ISDIR(os.fstat(handle).st_mode):
        _open_folders[_identity(handle)] = view.find(path).path
    return handle


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _open(original: Any, file: Any, *args: Any, **options: Any) -> Any:
    if len(args) < 7 and not options.get("opener"):  # the job's own opener calls os.open
        options["opener"] = _opener
    return original(file, *args[:6], **({"opener": args[6] or _opener} if args[6:] else {}), **options)


class _AnyRawFile(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return (
            isinstance(instance, cls.__base__)
            if cls is FileIO and cls.__base__
            else super().__instancecheck__(instance)
        )


class FileIO(io.FileIO, metaclass=_AnyRawFile):  # type: ignore[metaclass]
    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


class _Entry:
    """An `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, folder: Any, name: str, full_path: str, real: os.DirEntry[str] | None) -> None:
        self.name = _like(folder, name)
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)
        self._full_path, self._real = full_path, real

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return self._real.is_symlink() if self._real else os.path.islink(self._full_path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if self.is_symlink():
            return follow_symlinks and os.path.isdir(self._full_path)
        return self._real.is_dir() if self._real else os.path.isdir(self._full_path)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self.is_symlink():
            return follow_symlinks and os.path.isfile(self._full_path)
        return self._real.is_file() if self._real else os.path.isfile(self._full_path)


class _Scan(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, original: Any, path: Any = None) -> None:
        path = "." if path is None else path
        place = view.find(_named(path))
        self._entries = (_Entry(path, name, f"{place.path}/{name}", real) for name, real in view.entries(place).items())

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries.close()

    __exit__ = close


def _list(original: Any, path: Any = None) -> list[Any]:
    path = "." if path is None else path
    names = list(view.entries(view.find(_named(path))))
    return list(map(os.fsencode, names)) if isinstance(_like(path, ""), bytes) else names


def working_folder(path: Any) -> str:
    """The real folder where there is one, so that native code still finds what a relative path names."""
    with view.changing():
        place = view.find(_named(path))
        return place.path if place.below == place.path and place.mode else view.own_folder(place)


def _create(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
    original(view.create(_named(path, dir_fd)).slot, *args, **options)


def _symlink(original: Any, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
    original(src, view.create(_named(dst, dir_fd)).slot)


def _link(original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **options: Any) -> None:
    old = view.find(_named(src, src_dir_fd), options.get("follow_symlinks", True))
    system.lstat(old.content)
    view.link(old, view.create(_named(dst, dst_dir_fd)))


def _rename(original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
    view.rename(_named(src, src_dir_fd), _named(dst, dst_dir_fd))


def _remove(original: Any, path: Any, *, dir_fd: int | None = None) -> None:
    view.remove(_named(path, dir_fd), folder=original is system.rmdir)


def _truncate(original: Any, path: Any, length: int) -> None:
    if not isinstance(path, int):
        os.stat(path)
        path = view.writable(path, keep=length > 0)
    original(path, length)


def _set_attribute(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
    """Modes, owners and times. They are not worth the copy of a large file."""
    if isinstance(path, int):
        if stat.S_ISREG(os.fstat(path).st_mode) and fcntl.fcntl(path, fcntl.F_GETFL) & os.O_ACCMODE:
            original(path, *args, **options)  # what is open for writing is in scratch
        return
    place = view.find(_named(path, dir_fd), options.get("follow_symlinks", not original.__name__.startswith("l")))
    mode = system.lstat(place.content).st_mode
    if stat.S_ISREG(mode) and not place.own and not view.is_large(place):
        original(view.writable(place.path, keep=True), *args, **options)
    elif place.own and not place.link and not place.below:
        original(place.slot, *args, **options)


def _copy_file(original: Any, src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
    with contextlib.suppress(OSError), view.changing():  # the original words any error
        old, new = view.find(src, follow_symlinks), view.find(dst)
        if view.is_large(old) and old.path != new.path and (not new.mode or stat.S_ISREG(new.mode)):
            view.link(old, view.vacancy(dst, follow=True))
            return dst
    return original(src, dst, follow_symlinks=follow_symlinks)


def _one_at_a_time(around: Around) -> Around:
    def call(*args: Any, **kwargs: Any) -> Any:
        with view.changing():
            return around(*args, **kwargs)

    return call


def _open_code(original: Any, path: str) -> Any:
    return open(path, "rb")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Refuse a change made through an original function that someone has kept, or dug out."""
    if event in _CHANGE_EVENTS or (event == "open" and args[2] & view.WRITING and not isinstance(args[0], int)):
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__package__") != __package__:
            raise refusal(f"changing {args[0]} in a way that cannot be redirected")


def install() -> None:
    changes: dict[str, Callable[..., Any]] = {
        "mkdir mkfifo mknod": _create,
        "remove unlink rmdir": _remove,
        "chmod lchmod fchmod chown lchown fchown utime chflags lchflags setxattr removexattr": _set_attribute,
    }
    with_two_paths: dict[str, Around] = {"rename replace": _rename, "link": _link, "symlink": _symlink}
    table: dict[str, Around] = {
        "stat lstat readlink statvfs pathconf getxattr listxattr": _with_own_names(_inspect),
        "access": _access,
        "open": _with_own_names(_open_descriptor),
        "truncate": _with_own_names(_truncate),
        "scandir": _with_own_names(_Scan),
        "listdir": _with_own_names(_list),
        "chdir": _with_own_names(lambda original, path: original(working_folder(path))),
        "getcwd getcwdb": lambda original: _like(original(), view.outward(system.getcwd())),
        **{names: _with_own_names(_one_at_a_time(around)) for names, around in changes.items()},
        **{names: _with_own_names(_one_at_a_time(around), paths=2) for names, around in with_two_paths.items()},
    }
    arounds = {getattr(os, name, None): around for names, around in table.items() for name in names.split()}
    arounds |= {open: _open, io.open_code: _open_code, shutil.copyfile: _copy_file}
    replacements: dict[Any, Any] = {old: Replacement(old, around) for old, around in arounds.items() if old}
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        abilities.update([replacements[function] for function in abilities if function in replacements])
    replace_everywhere({**replacements, io.FileIO: FileIO})
    sys.addaudithook(_audit)
