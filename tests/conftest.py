import importlib
import os

import hypothesis
import pytest
import torch

from tests.support import hostgpu
from tests.support.harness import EXECUTORS, Executor
from tracefuse.executors.fusion.executor import is_region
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


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    def is_idle(item):
        return "fusing" in item.fixturenames and item.callspec.params["tracefuse_executor"] == "torch"

    items[:] = [item for item in items if not is_idle(item)]
    for item in filter(_needs_cuda, items):
        item.add_marker("cuda")


def _needs_cuda(item):
    """Whether the test takes the `cuda` fixture, or has the `cuda` executor as a parameter."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    executors = [parameters.get(name) for name in ("tracefuse_executor", "executor")]
    return "cuda" in item.fixturenames or "cuda" in executors


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    if reason := Executor("cuda").unavailable():
        pytest.skip(f"executor cuda: {reason}")
    if hostgpu.is_active() and (mark := item.get_closest_marker("real_gpu")):
        pytest.skip(f"the stand-in for a GPU has no {mark.args[0]}")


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


@pytest.fixture
def cuda():
    """For what only CUDA tensors meet."""
    return Executor("cuda")


@pytest.fixture
def probes(cuda):
    """What the stand-in for a GPU has seen. A real GPU does not tell."""
    if not hostgpu.is_active():
        pytest.skip("needs the stand-in for a GPU")
    return importlib.import_module("tests.support.hostgpu.probes")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _verified(monkeypatch):
    """The verifier runs after every built-in pass."""
    add = Passes.add

    def verified(passes, trace):
        check(trace, nested=not any(map(is_region, trace.ops)))  # a region's children are only a record
        add(passes, trace)

    monkeypatch.setattr(Passes, "add", verified)
