import pytest


@pytest.fixture(scope="session")
def seqlane(stage):
    return stage / "bin" / "seqlane"
