import shutil
import subprocess
import sys
import venv
from pathlib import Path

from support.confined import confined, rehearse, run, script


def test_a_job_sees_its_own_changes_and_the_real_files_keep_still(project, wall):
    rehearse(
        project,
        """
        import glob, io, os, pathlib, shutil, tarfile, tempfile
        with open("out/train.log", "a") as log:
            log.write("step 1\\n")
            assert log.name == "out/train.log"
        assert open("out/train.log").read() == "step 500\\nstep 1\\n"
        pathlib.Path("out/latest/model.safetensors").write_text("random")
        assert open("out/checkpoint-500/model.safetensors").read() == "random"
        io.FileIO("store/best.pt", "w").write(b"random")
        assert open(os.path.abspath("../store/best.pt")).read() == "random"

        os.link("out/model.pt", "hard")
        os.symlink(os.path.abspath("out/model.pt"), soft := tempfile.mktemp())
        for name in ("hard", soft):
            open(name, "r+").write("x")
        os.chmod("train.py", 0o600)
        os.fchmod(os.open("out", os.O_RDONLY), 0o700)
        os.utime("store", (0, 0))

        shutil.make_archive("copy", "tar", "out")
        shutil.rmtree("out")
        assert not os.path.exists("out/model.pt") and "out" not in os.listdir()
        os.mkdir("out")
        assert os.listdir("out") == []
        with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
            os.replace(file.name, "out/new.pt")
        assert glob.glob("out/*") == ["out/new.pt"]
        tarfile.open("copy.tar").extractall("back")
        assert open("back/latest/model.safetensors").read() == "random"
        shutil.rmtree(os.path.dirname(os.getcwd()))
        """,
        wall,
    )


def test_random_changes_give_what_they_give_on_a_real_disk(project, tmp_path):
    folders = [project / str(seed) for seed in range(25)]
    for folder in folders:
        for name in ("a/a/a", "a/a/b", "a/b", "b/a/c", "b/c"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"real {name}")
        (folder / "c").symlink_to("a/a")
    twin = shutil.copytree(project, tmp_path.resolve() / "twin", symlinks=True)
    changes = Path(__file__).with_name("random_changes.py")
    real = subprocess.check_output([sys.executable, changes, *(twin / folder.name for folder in folders)], text=True)
    with confined(project) as box:
        for seen, expected in zip(run(box, changes, *folders).splitlines(), real.splitlines(), strict=True):
            assert seen == expected


def test_ranks_and_their_children_share_one_view(project, wall):
    script(
        project,
        """
        import fcntl, multiprocessing, os
        def count():
            for _ in range(20):
                os.makedirs("out/checkpoint-500/ranks", exist_ok=True)
                with open("out/train.log", "r+") as log:
                    fcntl.flock(log, fcntl.LOCK_EX)
                    step = int(log.read().split()[1])
                    log.seek(0)
                    log.write(f"step {step + 1}")
        if __name__ == "__main__":
            os.environ.clear()
            os.environ["PYTHONPATH"] = "."
            for method in ("fork", "spawn"):
                child = multiprocessing.get_context(method).Process(target=count)
                child.start()
                count()
                child.join()
        """,
    )
    with confined(project, wall) as box:
        ranks = [box.start([sys.executable, "train.py"], project, {}) for _ in range(2)]
        assert [rank.wait() for rank in ranks] == [0, 0]
        assert run(box, "-c", "print(open('out/train.log').read().split()[1])") == "660\n"


def test_a_job_can_enter_and_import_from_a_folder_that_it_made(project):
    rehearse(
        project,
        """
        import os, sys
        home = os.getcwd()
        os.makedirs("runs/1")
        os.chdir("runs/1")
        assert os.getcwd() == f"{home}/runs/1"
        open("made.py", "w").write("value = 3")
        sys.path.append(os.getcwd())
        import made
        assert (made.value, made.__file__) == (3, f"{home}/runs/1/made.py")
        os.remove("../../out/model.pt")
        assert not os.path.exists(f"{home}/out/model.pt")
        """,
    )


def test_a_missing_folder_is_assumed_only_outside_the_project(project):
    cluster = project.parent / "cluster/runs"
    output, notes = rehearse(
        project,
        f"""
        import trainlint_confinement
        open("{cluster}/log", "w").write("kept")
        print(open("{cluster}/log").read())
        try:
            open("missing/log", "w")
        except FileNotFoundError as error:
            print(error.filename, trainlint_confinement.caused(error))
        """,
    )
    assert output == "kept\nmissing/log None\n"
    assert [(note.kind, note.what, note.line) for note in notes] == [("assumed", str(cluster), 3)]


def test_large_files_are_not_copied(project):
    with open(project / "out/large.bin", "wb") as file:
        file.truncate(2**31)
    script(
        project,
        """
        import os, pathlib, shutil, trainlint_confinement
        pathlib.Path("out/large.bin").touch()
        shutil.copytree("out", "backup")
        os.rename("out", "old")
        os.link("old/large.bin", "second")
        shutil.move("old/large.bin", "third")
        assert {os.path.getsize(name) for name in ("backup/large.bin", "second", "third")} == {2**31}
        open("second", "w").close()
        try:
            open("third", "a")
        except OSError as error:
            print(trainlint_confinement.caused(error))
        """,
    )
    with confined(project) as box:
        assert "too large to copy" in run(box, "train.py")
        assert sum(path.lstat().st_size for path in box.scratch.rglob("*")) < 2**20


def test_sqlite(project, wall):
    create = "import sqlite3; sqlite3.connect('runs.db').executescript('create table t(x); insert into t values (1)')"
    subprocess.run([sys.executable, "-c", create], cwd=project, check=True)
    rehearse(
        project,
        """
        import os, sqlite3, trainlint_confinement
        sqlite3.connect("runs.db").executescript("pragma journal_mode=wal; insert into t values (2); vacuum")
        reader = sqlite3.connect("file:runs.db?mode=ro", uri=True)
        assert isinstance(reader, sqlite3.Connection) and reader.execute("select * from t").fetchall() == [(1,), (2,)]
        sqlite3.Connection("out/new.db").execute("create table t(x)")
        assert os.path.getsize("out/new.db")
        for sql, values in (("vacuum into 'out/copy.db'", []), ("attach ? as other", ["out/other.db"])):
            try:
                sqlite3.connect(":memory:").execute(sql, values)
            except sqlite3.Error as error:
                assert trainlint_confinement.caused(error), error
        """,
        wall,
    )


def test_the_environments_own_sitecustomize_still_runs(project):
    script(project, "print('customized')", "sitecustomize.py")
    assert rehearse(project, "", env={"PYTHONPATH": str(project)})[0] == "customized\n"


def test_a_function_that_was_kept_before_confinement_began_changes_nothing(project, tmp_path):
    # A .pth file is run before sitecustomize.
    venv.create(tmp_path / "env", symlinks=True)
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    script(packages, "import early", "early.pth")
    script(packages, "import os\nkept = [os.remove, open]\ndef remove(path, how=os.remove): how(path)", "early.py")
    _, notes = rehearse(
        project,
        """
        import contextlib, early, os
        early.remove("out/model.pt")
        assert not os.path.exists("out/model.pt")
        with contextlib.suppress(PermissionError):
            early.kept[0]("out/train.log")
        with contextlib.suppress(PermissionError):
            early.kept[1]("out/train.log", "w")
        """,
        python=tmp_path / "env/bin/python",
    )
    assert [(note.kind, note.line) for note in notes] == [("blocked", 6), ("blocked", 8)]


def test_devices_and_the_jobs_own_streams_are_real(project, wall):
    code = """
        open("/dev/null", "w").write("lost")
        assert open("/dev/zero", "rb").read(1) == bytes(1)
        with open("/dev/stdout", "w") as output:
            output.write("seen")
        """
    assert rehearse(project, code, wall)[0] == "seen"
