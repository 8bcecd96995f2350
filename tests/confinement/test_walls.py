"""What the system refuses, of code that goes round Python's functions."""

import pytest

from support.confined import WALLS, rehearse, server
from trainlint.runtime.dry_run.confinement import Confined


@pytest.mark.parametrize("wall", WALLS)
def test_an_unknown_native_writer_is_refused_and_the_failure_is_ours(project, wall):
    output, _ = rehearse(
        project,
        """
        import ctypes, os, trainlint_confinement
        libc = ctypes.CDLL(None, use_errno=True)
        os.mkdir("new")
        for function, *arguments in [
            (libc.creat, b"out/model.pt", 0o644),
            (libc.creat, b"store/new.pt", 0o644),
            (libc.creat, b"new/model.pt", 0o644),
            (libc.unlink, b"out/model.pt"),
            (libc.rename, b"out", b"old"),
        ]:
            assert function(*arguments) == -1
            number = ctypes.get_errno()
            print(bool(trainlint_confinement.caused(OSError(number, os.strerror(number), arguments[0].decode()))))
        """,
        wall,
    )
    assert output.split() == ["True"] * 5


@pytest.mark.parametrize(("wall", "reached"), [(None, True), ("namespaces", False)])
def test_namespaces_give_a_job_a_loopback_of_its_own(project, wall, reached):
    with server() as (url, _):
        output, _ = rehearse(
            project,
            f"""
            import socket
            own = socket.create_server(("127.0.0.1", 0))
            socket.create_connection(own.getsockname())
            print(socket.socket().connect_ex(("127.0.0.1", {url.rpartition(":")[2]})) == 0)
            """,
            wall,
        )
    assert output == f"{reached}\n"


def test_the_guarantee_admits_that_nothing_is_enforced(project):
    with Confined(project, []) as box:
        assert "could still write" in box.guarantee
