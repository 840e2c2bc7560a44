import pytest

from conformance.client import Jvm, has_java


@pytest.fixture(scope="session")
def jvm():
    """One DL4J for all tests."""
    if not has_java():
        pytest.skip("Java and Maven are not installed")
    with Jvm() as running:
        yield running
