"""Start confined processes, and see that nothing of them remains."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainlint.runtime.dry_run.confinement import keeper, walls

_STARTUP = Path(__file__).with_name("startup")
_BARE_PYTHON = (sys.executable, "-I", "-S")
# Compilers are not Python, so they must be told where to write.
_CACHES = (
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "CCACHE_DIR",
    "HF_XET_CACHE",
)
_WALL_NAMES = {"namespaces": "Linux namespaces", "landlock": "Landlock", "sandbox-exec": "sandbox-exec"}


@dataclass(frozen=True)
class Note:
    """Something that the job asked for and did not get, and the project's line that asked."""

    kind: Literal["command", "upload", "blocked", "assumed"]
    what: str
    file: str | None
    line: int | None


class Confined:
    """A scratch folder, and processes that share one view of the files in which every change lands there.

    `system` names the system's confinements to try; those that it refuses are left out of `self.system`.
    """

    def __init__(self, project: Path, system: Sequence[str] = tuple(_WALL_NAMES)) -> None:
        self.project = project.resolve()
        self.system = list(system)
        self._started: list[subprocess.Popen[Any]] = []
        self._holder = 0

    def __enter__(self) -> "Confined":
        # In a session of its own, the keeper outlives whatever ends this process, and then sees its input close.
        self._keeper = subprocess.Popen(
            [*_BARE_PYTHON, keeper.__file__, tempfile.gettempdir()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._keeper.stdout
        if not (made := self._keeper.stdout.readline().rstrip(b"\n")):
            self._keeper.communicate()
            raise OSError(f"cannot make a scratch folder in {tempfile.gettempdir()}")
        self.scratch = Path(os.fsdecode(made))
        try:
            self.system = [wall for wall in self.system if self._works(wall)]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._keeper.communicate()
        if self._keeper.returncode:
            keeper.clean_up(str(self.scratch), spared=set(keeper.shared_memory()))
        for process in self._started:
            process.kill()
            process.wait()

    @property
    def guarantee(self) -> str:
        redirected = "Writes go to a scratch folder."
        if not self.system:
            return f"{redirected} This system confines nothing, so native code unknown to trainlint could still write."
        names = " and ".join(_WALL_NAMES[wall] for wall in self.system)
        network = "" if self.system == ["landlock"] else ", and the network"
        return f"{redirected} The system ({names}) refuses any other write{network}."

    def start(
        self, argv: Sequence[str | Path], cwd: str | Path, env: Mapping[str, str], **options: Any
    ) -> "subprocess.Popen[Any]":
        """Start a Python program, without -E, -I or -S. `options` are those of `Popen`."""
        return self._start(self.system, argv, cwd=cwd, env=self._environment(env), **options)

    def notes(self) -> list[Note]:
        lines = (self.scratch / "notes").read_text().split("\n")[:-1]
        return [Note(*json.loads(line)) for line in dict.fromkeys(lines)]

    def _environment(self, env: Mapping[str, str]) -> dict[str, str]:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return {
            # A proxy on this machine would carry a request out of it.
            **{name: value for name, value in env.items() if not name.lower().endswith("_proxy")},
            **{name: str(self.scratch / "caches" / name.lower()) for name in _CACHES},
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.scratch / "tmp")),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), env.get("PYTHONPATH")])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "SPT_NOENV": "1",  # or setproctitle overwrites the mark that the keeper looks for
            "TRAINLINT_PROJECT": str(self.project),
            keeper.MARK: str(self.scratch),
        }

    def _start(self, system: Sequence[str], argv: Sequence[str | Path], **options: Any) -> "subprocess.Popen[Any]":
        entry = [*_BARE_PYTHON, walls.__file__, ",".join(system), str(self.scratch), str(self._holder)]
        options = {"stdin": subprocess.DEVNULL, **options, "start_new_session": True}
        self._started.append(subprocess.Popen([*entry, *argv], **options))
        return self._started[-1]

    def _works(self, wall: str) -> bool:
        if (wall == "sandbox-exec") != (sys.platform == "darwin"):
            return False
        quiet = {"env": {**os.environ, keeper.MARK: str(self.scratch)}, "stderr": subprocess.DEVNULL}
        if wall == "namespaces":
            holder = self._start([wall], [], stdout=subprocess.PIPE, **quiet)
            assert holder.stdout
            with holder.stdout:
                if not holder.stdout.readline():
                    return False
            self._holder = holder.pid
        return self._start([wall], ["/bin/sh", "-c", ":"], **quiet).wait() == 0
