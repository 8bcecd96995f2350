"""Report commands in place of running them, but for those that libraries need and that can do no harm."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from typing import Any, NamedTuple

from . import files, view
from .notes import PROJECT, SCRATCH, callers, in_project, note, system
from .patching import wrap

_NOTHING = ["/bin/sh", "-c", ":"]
_PLUMBING = ("subprocess", "os", "asyncio", "pty")
_PYTHON = re.compile(r"python[\d.]*t?")
_COMPILER = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|nvcc|hipcc|ptxas|ld|ninja)(-[\w.]+)?")
_QUERY = re.compile(
    r"(cat|cuobjdump|df|file|getconf|grep|head|ldd|lsb_release|lscpu|nproc|nvdisasm|objdump|rocminfo|uname|wc|which)"
    r"( .*)?|hostname( -[fIis])?|ldconfig -p|sysctl( -[an])?( [\w.]+)*"
    r"|nvidia-smi( (-L|-q|topo|-m|--(query|format|id|list)\S*))*"
    r"|git (version|--version|rev-parse|rev-list|describe|log|show|status|diff|ls-files|cat-file)( .*)?"
)


class Skipped(NamedTuple):
    command: str
    file: str | None
    line: int | None


skipped: list[Skipped] = []
_required: dict[str, str] = {}


def _confined(name: str, value: str | None) -> str | None:
    """What a variable must be for a child to be confined too."""
    if name == "PYTHONPATH" and value:
        return value if value.split(os.pathsep)[0] == _required[name] else _required[name] + os.pathsep + value
    return _required.get(name, value)


def _environment(env: Any) -> dict[str, Any] | None:
    if env is None:
        return None
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    return given | {name: _confined(name, given.get(name)) for name in _required}


def _set_variable(original: Any, name: Any, value: Any = None) -> None:
    if (kept := _confined(os.fsdecode(name), value and os.fsdecode(value))) is None:
        system.unsetenv(name)
    else:
        system.putenv(name, kept)


def _harmless(words: list[str]) -> bool:
    name = os.path.basename(words[0])
    if _PYTHON.fullmatch(name):
        return not any(re.fullmatch(r"-[a-zA-Z]*[EIS][a-zA-Z]*", word) for word in words[1:4])
    if _COMPILER.fullmatch(name) or _QUERY.fullmatch(" ".join([name, *words[1:]])):
        return True
    with contextlib.suppress(OSError), open(shutil.which(words[0]) or "", "rb") as script:
        return bool(re.fullmatch(rb"#!.*\bpython[\d.]*\s*", script.readline(500)))
    return False


def _may_run(words: list[str], shell: bool) -> bool:
    """Notes the command if it may not."""
    caller = next(frame for frame in callers() if frame.f_globals.get("__name__", "").split(".")[0] not in _PLUMBING)
    text = words[0] if shell else shlex.join(words)
    with contextlib.suppress(ValueError, IndexError):
        plain = not shell or not re.search(r"[;&<>`$(\n]", re.sub(r"2>&1|\d?> ?/dev/null", "", text))
        pipeline = [shlex.split(part) for part in text.split("|")] if shell else [words]
        if plain and not in_project(caller.f_code.co_filename):
            # A library may be finding out whether a program is installed.
            if all(map(_harmless, pipeline)) or not (shell or shutil.which(words[0])):
                return True
        elif plain and len(pipeline) == 1 and pipeline[0][0] == "mkdir":  # what follows would fail for want of it
            for folder in (word for word in pipeline[0][1:] if not word.startswith("-")):
                with contextlib.suppress(OSError):
                    os.makedirs(os.path.expanduser(folder), exist_ok=True)
    skipped.append(Skipped(text, *note("command", text)))
    return False


def _for_compiler(words: list[str], cwd: Any) -> tuple[list[str], str]:
    """A compiler runs in the scratch twin of its folder, with the paths of its inputs and output resolved."""
    resolved = words[:1]
    for index, word in enumerate(words[1:]):
        path = os.path.join(cwd, word)
        if words[index] == "-o" and word != "-":
            word = view.writable(path, keep=False)
        elif os.path.isfile(path):
            word = view.find(path).content
        resolved.append(word)
    with view.changing():
        return resolved, view.own_folder(view.find(cwd))


def _execute_child(original: Any, process: Any, args: Any, executable: Any, *rest: Any) -> Any:
    preexec_fn, close_fds, pass_fds, cwd, env, startupinfo, creationflags, shell, *others = rest
    words = list(map(os.fsdecode, [args] if isinstance(args, (str, bytes, os.PathLike)) else args))
    program = words if shell or not executable else [os.fsdecode(executable), *words[1:]]
    if not _may_run(program, shell):
        words, executable, shell, cwd = _NOTHING, None, False, None
    elif not shell and _COMPILER.fullmatch(os.path.basename(program[0])):
        words, cwd = _for_compiler(words, os.fsdecode(cwd or "."))
    elif cwd:
        cwd = files.working_folder(cwd)
    options = (preexec_fn, close_fds, pass_fds, cwd, _environment(env), startupinfo, creationflags, shell, *others)
    return original(process, words, executable, *options)


def _system(original: Any, command: Any) -> int:
    return int(original(command)) if _may_run([os.fsdecode(command)], shell=True) else 0


def _spawn(original: Any, path: Any, argv: Any, *env: Any, **options: Any) -> Any:
    if not _may_run([os.fsdecode(word) for word in (path, *argv[1:])], shell=False):
        path, argv = _NOTHING[0], _NOTHING
    return original(path, argv, *map(_environment, env), **options)


def _is_ours(pid: int) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises unless it is a child
        return True
    with contextlib.suppress(OSError):
        if os.getsid(pid) == os.getsid(0):
            return True
        with open(f"/proc/{pid}/environ", "rb") as environment:
            return os.fsencode(SCRATCH) in environment.read()
    return False


def _signal(original: Any, pid: int, number: int) -> None:
    if number == 0 or pid == 0 or _is_ours(abs(pid)):
        original(pid, number)
    else:
        original(pid, 0)  # raises if there is no such process
        note("blocked", f"sending signal {int(number)} to a process outside the job")


def install(startup_folder: str) -> None:
    _required.update(PYTHONPATH=startup_folder, TRAINLINT_SCRATCH=SCRATCH, TRAINLINT_PROJECT=PROJECT)
    _required.update(TMPDIR=f"{SCRATCH}/tmp")
    subprocess._USE_POSIX_SPAWN = False  # type: ignore[misc]  # or a command would be judged twice
    wrap("subprocess", "Popen._execute_child", _execute_child)
    wrap("os", "system", _system)
    wrap("os", "execv execve posix_spawn posix_spawnp", _spawn)
    wrap("os", "putenv unsetenv", _set_variable)
    wrap("os", "kill killpg", _signal)
