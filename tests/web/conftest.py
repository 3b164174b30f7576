import pytest

from tests.web.rig import running_web


@pytest.fixture(scope="module")
def web():
    with running_web() as rig:
        yield rig
