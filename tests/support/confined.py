"""A project with a real checkpoint, and ways to run code in it under confinement."""

import contextlib
import http.server
import os
import stat
import subprocess
import sys
import textwrap
import threading

import pytest

from trainlint.runtime.dry_run.confinement import Confined

WALLS = ["namespaces", "landlock", "sandbox-exec"]


def snapshot(folder):
    """All that a job could change."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        small = stat.S_ISREG(status.st_mode) and status.st_size < 2**20
        found[path] = (status.st_mode, status.st_ctime_ns, status.st_mtime_ns, small and path.read_bytes())
    return found


def make_project(tmp_path):
    root = tmp_path.resolve() / "disk/project"
    (root / "out/checkpoint-500").mkdir(parents=True)
    (root / "out/checkpoint-500/model.safetensors").write_text("a week of training")
    (root / "out/model.pt").write_text("a week of training")
    (root / "out/train.log").write_text("step 500\n")
    (root / "out/latest").symlink_to("checkpoint-500")
    (root.parent / "store").mkdir()
    (root.parent / "store/best.pt").write_text("a week of training")
    (root / "store").symlink_to(root.parent / "store")
    return root


@contextlib.contextmanager
def confined(project, wall=None):
    """Checks that nothing beside or in the project changes, and that scratch goes."""
    before = snapshot(project.parent)
    with Confined(project, [wall] if wall else []) as box:
        if wall and not box.system:
            pytest.skip(f"this system refuses {wall}")
        yield box
    assert snapshot(project.parent) == before
    assert not box.scratch.exists()


def script(project, code, name="train.py"):
    (project / name).write_text(textwrap.dedent(code))


def run(box, *arguments, python=sys.executable, env=os.environ):
    process = box.start(
        [python, *arguments], box.project, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


def rehearse(project, code, wall=None, **options):
    """The script's output, and the notes."""
    script(project, code)
    with confined(project, wall) as box:
        return run(box, "train.py", **options), box.notes()


@contextlib.contextmanager
def server():
    """Yields its URL, and the list of the connections that it has had."""
    connections = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def setup(self):
            connections.append(self.client_address)
            super().setup()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", connections
        finally:
            listener.shutdown()
