import os
import socket
import tempfile

import pytest

from support.confined import rehearse, server


@pytest.mark.parametrize(
    ("host", "verdict"),
    [("127.0.0.1", "allowed"), ("::1", "allowed"), ("LocalHost", "allowed"), ("", "allowed")]
    + [(host, f"a rehearsal does not allow reaching {host}") for host in ("192.0.2.1", "2001:db8::1", "a.invalid")],
)
def test_only_loopback_passes_the_check(project, host, verdict):
    # The check is asked directly: no socket is made.
    code = f"""
        from trainlint_confinement import caused, network
        try:
            network.on_loopback({host!r})
            print("allowed")
        except OSError as error:
            print(caused(RuntimeError(f"Caught in a worker: {{error}}")))
        """
    assert rehearse(project, code)[0] == f"{verdict}\n"


def test_every_way_to_connect_asks_the_check(project):
    with server() as (url, connections):
        output, _ = rehearse(
            project,
            f"""
            import asyncio, socket, urllib.request
            from trainlint_confinement import network, notes
            def refuse(host):
                raise notes.refusal("reaching the test's server")
            network.on_loopback = refuse
            address = ("127.0.0.1", {url.rpartition(":")[2]})
            assert socket.socket().connect_ex(address)
            for attempt in (
                lambda: urllib.request.urlopen("{url}"),
                lambda: socket.socket().connect(address),
                lambda: socket.socket().sendto(b"", address),
                lambda: socket.socket().sendmsg([b""], [], 0, address),
                lambda: socket.gethostbyname(address[0]),
                lambda: asyncio.run(asyncio.open_connection(*address)),
            ):
                try:
                    attempt()
                except OSError as error:
                    print("does not allow" in str(error))
            """,
        )
    assert (output.split(), connections) == (["True"] * 6, [])


def test_a_local_daemon_and_a_proxy_are_out_of_reach(project):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as daemon, server() as (url, _):
        daemon.bind(f"{folder}/socket")
        daemon.listen()
        _, notes = rehearse(
            project,
            f"""
            import socket, urllib.request
            assert socket.socket(socket.AF_UNIX).connect_ex("{folder}/socket")
            assert not urllib.request.getproxies_environment()
            """,
            env={**os.environ, "https_proxy": url},
        )
    assert [(note.kind, note.what) for note in notes] == [("blocked", f"using the socket {folder}/socket")]
