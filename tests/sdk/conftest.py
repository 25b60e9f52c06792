import pytest
from harness import scripted


@pytest.fixture(scope="module")
def server():
    with scripted() as running:
        yield running
