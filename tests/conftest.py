import hypothesis
import pytest
import torch
from harness import EXECUTORS, Executor

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)


def pytest_collectstart():
    hypothesis.settings.load_profile("seeded")  # for each file, since importing torch's OpInfo loads another


def _available(name):
    executor = Executor(name)
    if reason := executor.unavailable():
        pytest.skip(f"executor {name}: {reason}")
    return executor


@pytest.fixture(params=EXECUTORS)
def executor(request):
    return _available(request.param)


@pytest.fixture(params=[name for name in EXECUTORS if name != "torch"])
def fusing(request):
    """Each executor that generates kernels."""
    return _available(request.param)


@pytest.fixture
def cpu():
    """For behaviour that does not depend on the executor."""
    return _available("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
