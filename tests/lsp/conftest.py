import pytest


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    """Rule pages are written there."""
    monkeypatch.setenv("TRAINLINT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
