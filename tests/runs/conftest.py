import pytest

from tests.support.training import write_babbler


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"))
