"""Enter the system's own confinement, and become the given command. With no command, make the namespaces and hold them.

These walls only refuse. Redirecting is left to `inside`, so that a job behaves the same with and without them.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import resource
import signal
import socket
import struct
import sys

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 0x1000, 0x4000, 0x80000
_KEPT_OPTIONS = {b"nosuid": 2, b"nodev": 4, b"noexec": 8, b"nosymfollow": 256}
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1

_NO_NEW_PRIVILEGES = 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _MAKE_AND_REMOVE, _MOVE, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000

_SANDBOX_PROFILE = """(version 1) (allow default)
(deny file-write*) (allow file-write* (subpath (param "SCRATCH")) (subpath "/dev"))
(deny network-outbound) (allow network-outbound (remote ip "localhost:*") (subpath (param "SCRATCH")))"""


def _libc(name: str, *arguments: int | str | bytes | None) -> int:
    converted = [
        ctypes.c_long(item) if isinstance(item, int) else os.fsencode(item) if item else None for item in arguments
    ]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _make_namespaces(scratch: str) -> None:
    user, group = os.geteuid(), os.getegid()
    # Root keeps its own user namespace: in a new one it could not read other users' files.
    _libc("unshare", _NEW_MOUNTS | _NEW_NETWORK | (_NEW_USER if user else 0))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _libc("mount", None, "/", None, _RECURSIVE | _SLAVE, None)  # from here on, no change of a mount reaches the host
    with open("/proc/self/mountinfo", "rb") as table:
        mounts = dict(line.split()[4:6] for line in table)
    _libc("mount", scratch, scratch, None, _BIND, None)
    for escaped, options in mounts.items():
        point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
        # CUDA names its threads in /proc. Shared memory is cleared by the keeper.
        if point in (b"/proc", b"/dev/shm") or options.startswith(b"ro"):
            continue
        kept = sum(_KEPT_OPTIONS.get(option, 0) for option in options.split(b","))
        try:
            _libc("mount", None, point, None, _REMOUNT | _BIND | _READ_ONLY | kept, None)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENOENT):  # the job cannot reach it either
                raise
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


def _join_namespaces(holder: str) -> None:
    folder = os.getcwd()
    kinds = ["user", "mnt", "net"] if os.geteuid() else ["mnt", "net"]
    for handle in [os.open(f"/proc/{holder}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
        _libc("setns", handle, 0)
    os.chdir(folder)


def _enter_landlock(scratch: str) -> None:
    version = _libc("syscall", _CREATE_RULESET, None, 0, 1)
    changes = _WRITE_FILE | _MAKE_AND_REMOVE | (_MOVE if version > 1 else 0) | (_TRUNCATE if version > 2 else 0)
    writes = changes & (_WRITE_FILE | _TRUNCATE)
    rules = _libc("syscall", _CREATE_RULESET, struct.pack("Q", changes), 8, 0)
    for folder, allowed in ((scratch, changes), ("/dev/shm", changes), ("/dev", writes), ("/proc", writes)):
        with contextlib.suppress(FileNotFoundError):
            _libc("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", allowed, os.open(folder, os.O_RDONLY)), 0)
    _libc("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _libc("syscall", _RESTRICT_SELF, rules, 0)


def _main(walls: str, scratch: str, holder: str, *argv: str) -> None:
    if not argv:
        _make_namespaces(scratch)
        print("ready", flush=True)
        signal.pause()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would land in the project
    if "namespaces" in walls:
        _join_namespaces(holder)
    if "landlock" in walls:
        _enter_landlock(scratch)
    if "sandbox-exec" in walls:
        argv = ("/usr/bin/sandbox-exec", "-D", f"SCRATCH={scratch}", "-p", _SANDBOX_PROFILE, *argv)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    _main(*sys.argv[1:])
