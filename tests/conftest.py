import os

import hypothesis
import pytest
import torch

from tests.support.harness import EXECUTORS, Executor
from tracefuse.pipeline import Passes
from tracefuse.transforms import check

# For the processes that tests run in and start. They share the cores, which idle threads would spin on.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)


def pytest_collectstart():
    hypothesis.settings.load_profile("seeded")  # for each file, since importing torch's OpInfo loads another


def pytest_configure(config):
    """Executors that other packages install are not tested here, unless the option names them."""
    config.option.tracefuse_executors = config.option.tracefuse_executors or [",".join(EXECUTORS)]


def pytest_collection_modifyitems(items):
    def is_idle(item):
        return "fusing" in item.fixturenames and item.callspec.params["tracefuse_executor"] == "torch"

    items[:] = [item for item in items if not is_idle(item)]


@pytest.fixture
def executor(tracefuse_executor):
    """The plugin's, made strict."""
    return Executor(tracefuse_executor.name)


@pytest.fixture
def fusing(tracefuse_executor):
    """Each executor that generates kernels."""
    return Executor(tracefuse_executor.name)


@pytest.fixture
def cpu():
    """For behaviour that does not depend on the executor."""
    executor = Executor("cpu")
    if reason := executor.unavailable():
        pytest.skip(f"executor cpu: {reason}")
    return executor


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _verified(monkeypatch):
    """The verifier runs after every built-in pass."""
    add = Passes.add
    monkeypatch.setattr(Passes, "add", lambda passes, trace: check(trace) or add(passes, trace))
