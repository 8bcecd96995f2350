import pytest

from support.confined import WALLS, make_project


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


@pytest.fixture(params=[None, *WALLS])
def wall(request):
    """Each of the system's confinements by itself, and none."""
    return request.param
