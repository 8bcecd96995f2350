import shutil
import subprocess
import sys

import pytest

from support.confined import rehearse, script


@pytest.fixture
def library(tmp_path):
    """The environment in which `library.run` starts a command as an installed library would."""
    script(
        tmp_path, "import subprocess\ndef run(*args, **options): return subprocess.run(*args, **options)", "library.py"
    )
    return {"PYTHONPATH": str(tmp_path), "PATH": "/usr/bin:/bin"}


def test_the_projects_commands_are_reported_and_not_run(project, wall):
    _, notes = rehearse(
        project,
        """\
        import asyncio, os, subprocess, sys
        assert os.system("rm -r out") == 0
        subprocess.run(["rm", "out/model.pt"], check=True)
        assert subprocess.check_output([sys.executable, "-V"]) == b""
        assert os.popen("echo > out/model.pt").read() == ""
        os.waitpid(os.posix_spawnp("rm", ["rm", "train.py"], {}), 0)
        os.spawnlp(os.P_WAIT, "rm", "rm", "store")
        async def remove(): await (await asyncio.create_subprocess_shell("rm out/*.log")).wait()
        asyncio.run(remove())
        os.system("mkdir -p out/a/b")
        assert os.path.isdir("out/a/b") and os.path.exists("out/model.pt")
        """,
        wall,
    )
    assert {(note.kind, note.file) for note in notes} == {("command", str(project / "train.py"))}
    assert [note.line for note in notes] == [2, 3, 4, 5, 6, 7, 8, 10]
    assert notes[1].what == "rm out/model.pt"


def test_a_library_may_ask_questions_and_start_python_but_nothing_else(project, library):
    _, notes = rehearse(
        project,
        """
        import library, os, sys
        assert library.run("uname -s | head -1", shell=True, capture_output=True).stdout
        library.run([sys.executable, "-c", "import os; os.remove('model.pt')"], cwd="out", env={}, check=True)
        assert not os.path.exists("out/model.pt")
        library.run(["rm", "-r", "out"])
        library.run("uname > out/train.log", shell=True)
        library.run([sys.executable, "-I", "-c", "open('out/train.log', 'w')"])
        """,
        env=library,
    )
    assert [note.line for note in notes] == [6, 7, 8]


@pytest.mark.skipif(not shutil.which("cc", path="/usr/bin:/bin"), reason="needs a compiler")
def test_a_librarys_compiler_works_in_scratch(project, library, wall):
    code = """
        import ctypes, library
        open("out/kernel.c", "w").write("int answer(void) { return 42; }")
        library.run(["cc", "-shared", "-fPIC", "out/kernel.c", "-o", "out/model.pt"], check=True)
        print(ctypes.CDLL("out/model.pt").answer())
        """
    assert rehearse(project, code, wall, env=library) == ("42\n", [])


@pytest.mark.parametrize(
    ("code", "ours"),
    [
        ("int(subprocess.check_output(['nproc']))", True),
        ("os.system('tar xf data.tar')" + "\n" * 20 + "open('data/train.json')", True),
        ("os.system('nvidia-smi')" + "\n" * 20 + "1 / 0", False),
        ("open('data/train.json')", False),
        ("os.mkdir('new'); open('new/config.json')", False),
    ],
)
def test_a_failure_for_want_of_a_command_is_ours(project, code, ours):
    hook = "sys.excepthook = lambda kind, error, frames: (print(bool(caused(error)), flush=True), os._exit(0))"
    imports = "import os, subprocess, sys\nfrom trainlint_confinement import caused"
    assert rehearse(project, f"{imports}\n{hook}\n{code}")[0] == f"{ours}\n"


def test_a_job_cannot_end_a_process_outside_it(project):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        _, notes = rehearse(project, f"import os; os.kill({other.pid}, 9)")
        other.communicate(b"\n")
    assert (other.returncode, [note.kind for note in notes]) == (0, ["blocked"])
