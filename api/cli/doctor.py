"""`tracefuse doctor`: what is installed, and which executors really work."""

import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from importlib import metadata
from unittest.mock import patch

import torch
from humanize import naturalsize

from tracefuse import __version__
from tracefuse.compile import jit
from tracefuse.executors import Executor, known
from tracefuse.executors.build import toolchain
from tracefuse.executors.cuda import nvrtc
from tracefuse.inspect.explaining import explain
from tracefuse.testing import assert_matches_eager

from . import cache

_COMPANIONS = ("numpy", "cupy-cuda12x", "cupy-cuda13x", "triton", "transformers", "lightning-thunder")


def examine() -> int:
    """Print the findings. The status is 1 if an executor that has all that it needs fails."""
    for subject, finding in _installation():
        print(f"{subject:13} {finding}")
    print("\nExecutors, each tried on a forward and backward with an empty cache:")
    executors, status = known(), 0
    first_with: dict[str, str] = {}  # each piece of advice is given once
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, TRACEFUSE_CACHE_DIR=empty):
        for name, executor in executors.items():
            print(f"  {name:{max(map(len, executors))}}", end="  ", flush=True)  # in case it crashes
            try:
                if (advice := _advice(executor)) is None:
                    print(_try(executor))
                else:
                    first = first_with.setdefault(advice, name)
                    print("unavailable:", advice if first == name else f"it needs what {first} needs")
            except Exception as error:
                print("FAILS:", "\n      ".join(f"{type(error).__name__}: {error}".splitlines()[:8]))
                status = 1
    return status


def _installation() -> Iterator[tuple[str, str]]:
    yield "tracefuse", __version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", torch.__version__ + (f", for CUDA {torch.version.cuda}" if torch.version.cuda else "")
    found = {f"{name} {d.version}": None for name in _COMPANIONS for d in metadata.distributions(name=name)}
    yield "Packages", ", ".join(found)
    yield "CPU", f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    yield "C++ compiler", _compiler()
    library = nvrtc._library()
    yield "NVRTC", ".".join(map(str, nvrtc._version(library))) if library else "not found"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {naturalsize(gpu.total_memory, True)}"
    if not torch.cuda.is_available():
        yield "GPU", "none that torch can use"
    yield "Cache", cache.status()


def _compiler() -> str:
    if (command := toolchain.compiler()) is None:
        return f"not found (CXX is {os.environ['CXX']!r})" if os.environ.get("CXX") else "not found"
    try:
        said = subprocess.run(
            [*shlex.split(command), "--version"], capture_output=True, text=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{command} does not run: {error}"
    return f"{command}: {(said.stdout.splitlines() or ['no version'])[0]}"


def _advice(executor: Executor) -> str | None:
    """Everything that the executor lacks on this machine, or None."""
    reasons = [executor.unavailable(), executor.missing()]
    if executor.testing_device() == "cuda" and not torch.cuda.is_available():
        software = "its driver" if torch.version.cuda else "a CUDA build of torch"
        reasons[0] = f"it needs an NVIDIA GPU and {software}"
    return "; ".join(dict.fromkeys(filter(None, reasons))) or None


def _try(executor: Executor) -> str:
    def program(x: torch.Tensor) -> torch.Tensor:
        return torch.softmax(x.tanh() * 2, -1)

    x = torch.linspace(-2, 2, 8 * 33, device=executor.testing_device()).view(8, 33).requires_grad_()
    compiled = jit(program, executors=[executor], on_error="raise", fullgraph=True)
    kernels = len(explain(assert_matches_eager(compiled, x)).kernels)
    if kernels or executor.name == "torch":
        return f"works ({kernels} kernels built and run)" if kernels else "works"
    return "loads, but claimed nothing in the trial program"
