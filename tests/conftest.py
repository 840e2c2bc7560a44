import importlib.util

import hypothesis
import numpy as np
import pytest

from conformance.client import Jvm, has_java
from tests.support import SHARED

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def same_draws(request):
    """What a test draws from its module's `RNG` must not depend on which tests its worker ran before."""
    if hasattr(request.module, "RNG"):
        request.module.RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state


@pytest.fixture(params=["cpu", pytest.param("torch", marks=pytest.mark.thorough)], scope="session")
def backend(request):
    """Runs a test on both backends."""
    if request.param == "torch" and importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    return request.param


@pytest.fixture(scope="session")
def jvm():
    """One DL4J for all tests."""
    if not has_java():
        pytest.skip("Java and Maven are not installed")
    with Jvm() as running:
        yield running


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-skips", action="store_true", help="fail on a skip, unless it is for hardware or ../shared"
    )
    parser.addoption("--thorough", action="store_true", help="also run the slow tests, as CI does")


def pytest_runtest_setup(item):
    is_slow = item.get_closest_marker("thorough") or "jvm" in item.fixturenames  # DL4J must first be built
    if is_slow and not item.config.getoption("--thorough"):
        pytest.skip("slow: give --thorough to run it")


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--forbid-skips"):
        reason = str(report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longrepr)
        if not ("GPU" in reason or "the processor" in reason or ("../shared" in reason and not SHARED.is_dir())):
            report.outcome, report.longrepr = "failed", f"This must not be skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)
