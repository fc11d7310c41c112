import pytest

from tests.support.toy_task import ToyTask


@pytest.fixture
def task(tmp_path):
    return ToyTask(tmp_path)
