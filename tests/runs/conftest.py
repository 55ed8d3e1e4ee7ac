import pytest

from tests.support.released_runs import unpack_released_runs
from tests.support.training import train_here, write_babbler


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture
def replay(tmp_path):
    """Trains `model/` into `run/` on the rollouts of `one_rank/`. With no engine to start, that takes a moment."""
    unpack_released_runs(tmp_path)

    def train(*overrides):
        folders = (f"replay={tmp_path / 'one_rank'}", f"output_dir={tmp_path / 'run'}")
        return train_here(tmp_path / "one_rank" / "config.yaml", *folders, "steps=2", *overrides)

    return train
