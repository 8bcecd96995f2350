import pytest

from trainlint.registry import ERROR_LOG


@pytest.fixture(autouse=True)
def _no_internal_error(request, tmp_path_factory, monkeypatch):
    """trainlint survives its own exceptions, so a test that expects no finding would pass with a broken analysis.

    The log also catches those of workers, servers and other child processes.
    """
    log = tmp_path_factory.getbasetemp() / "internal-errors.log"
    log.write_text("")
    monkeypatch.setenv(ERROR_LOG, str(log))
    yield
    if not request.node.get_closest_marker("internal_error") and (frames := log.read_text()):
        pytest.fail(f"internal error:\n{frames}", pytrace=False)
