"""A process that makes the scratch folder and, once its input closes, ends the job and removes all that it left."""

import contextlib
import fnmatch
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

MARK = "TRAINLINT_SCRATCH"
_SHARED_MEMORY = "/dev/shm"


def shared_memory() -> list[str]:
    return os.listdir(_SHARED_MEMORY) if os.path.isdir(_SHARED_MEMORY) else []


def _processes() -> Iterator[tuple[int, int, bytes]]:
    """Each living process, its parent, and its environment with a space after each variable."""
    if sys.platform == "darwin":
        listing = subprocess.run(["/bin/ps", "-axEww", "-o", "pid=,ppid=,command="], capture_output=True).stdout
        for line in listing.splitlines():
            number, parent, rest = line.split(None, 2)
            yield int(number), int(parent), rest + b" "
        return
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with (
            contextlib.suppress(OSError, ValueError),
            open(f"/proc/{pid}/stat", "rb") as status,
            open(f"/proc/{pid}/environ", "rb") as environment,
        ):
            state, parent = status.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                yield int(pid), int(parent), environment.read().replace(b"\0", b" ")


def members(scratch: str) -> set[int]:
    """The processes that carry the mark, and their descendants."""
    processes = list(_processes())
    found = {pid for pid, _, environment in processes if os.fsencode(f"{MARK}={scratch} ") in environment}
    while children := {pid for pid, parent, _ in processes if parent in found} - found:
        found |= children
    return found


def clean_up(scratch: str, spared: set[str]) -> None:
    # A process shows no environment in the midst of an exec, so one empty look proves nothing.
    empty_looks, deadline = 0, time.monotonic() + 30
    while empty_looks < 2 and time.monotonic() < deadline:
        found = members(scratch)
        empty_looks = 0 if found else empty_looks + 1
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    with contextlib.suppress(OSError), open(f"{scratch}/shared-memory") as claims:
        new = set(shared_memory()) - spared
        for name in {name for claim in claims for name in fnmatch.filter(new, claim.strip())}:
            with contextlib.suppress(OSError):
                os.unlink(f"{_SHARED_MEMORY}/{name}")
    for folder, inner, _ in os.walk(scratch):
        for path in (os.path.join(folder, name) for name in inner):
            if not os.path.islink(path):
                os.chmod(path, 0o700)  # the job may have made it read-only
    shutil.rmtree(scratch, ignore_errors=True)


def _keep(parent: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    spared = set(shared_memory())
    scratch = os.path.realpath(tempfile.mkdtemp(prefix="trainlint-", dir=parent))
    try:
        for name in ("files", "tmp", "caches"):
            os.mkdir(f"{scratch}/{name}")
        for name in ("notes", "lock"):
            open(f"{scratch}/{name}", "x").close()
        os.write(1, os.fsencode(scratch) + b"\n")
        sys.stdin.buffer.read()
    finally:
        clean_up(scratch, spared)


if __name__ == "__main__":
    _keep(sys.argv[1])
