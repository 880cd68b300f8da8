import pytest

from tests.trainers.on_cpu import Trainers
from tracemill.errors import FatalError


@pytest.fixture
def trainers(tmp_path):
    try:
        return Trainers(tmp_path)
    except FatalError as error:
        pytest.skip(str(error))
