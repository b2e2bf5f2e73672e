"""Times kernels and torch's operators one by one, on made-up data, so that nothing of the user's is touched."""

import contextlib
import statistics
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.cuda.executor import SimulatedCudaExecutor
from tracefuse.executors.cuda.tuning import gpu_seconds
from tracefuse.executors.fusion.loops import span
from tracefuse.executors.fusion.region import FusionExecutor
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer.errors import KernelFault
from tracefuse.tracer.expr import Expr, hint
from tracefuse.tracer.printing import define
from tracefuse.tracer.trace import Float, Op, Value, leaves, map_leaves

_OURS = ("aten.", "prims.", "indexing.", "composites.")  # other operators may have effects
_ROUNDS, _ENOUGH = range(3, 25), 0.05  # at least, at most, and the seconds after which to stop in between


class Stopwatch:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._known: dict[Hashable, Any] = {}

    def kernel(self, executor: FusionExecutor, kernel: Rendered) -> tuple[float | None, float | None]:
        """The seconds of one launch, and its speed as a share of a copy's."""
        if isinstance(executor, SimulatedCudaExecutor):
            self.notes.append("Simulated kernels are not timed: that would say nothing about a GPU.")
            return None, None
        key = kernel.name, kernel.bytes, kernel.kernel.writes[0].device
        if key not in self._known:
            with _apart(key[2]):
                seconds = _seconds(_launcher(executor, kernel), key[2])
                self._known[key] = seconds, _seconds(_copier(kernel.bytes, key[2]), key[2]) / seconds
            self.notes.append("Each was timed by itself on made-up data, beside a copy of as many bytes.")
        return self._known[key]

    def operator(self, op: Op) -> float | None:
        """None if it might have an effect, or refuses the made-up data."""
        given = op.args, op.kwargs
        if not op.symbol.name.startswith(_OURS) or not op.outputs or any(leaves(given, torch.Generator)):
            return None
        key = op.symbol.name, repr(map_leaves(given, Value, lambda value: value.type))
        if key not in self._known:
            device, self._known[key] = op.outputs[0].device, None
            with _apart(device), contextlib.suppress(RuntimeError, ValueError, IndexError):
                args, kwargs = map_leaves(given, (Value, Expr, Float), _made_up)
                self._known[key] = _seconds(partial(op.symbol.run, *args, **kwargs), device)
        return self._known[key]


@contextlib.contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    rng = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
    with rng, torch.no_grad(), torch._C._DisableAutocast():
        yield


def _made_up(item: Value | Expr | Float, indices: int = 1) -> Any:
    """Floats lie within 0 and 1, which most functions take, and integers below `indices`."""
    if not isinstance(item, Value):
        return 0.5 if isinstance(item, Float) else hint(item)
    memory = torch.empty(max(hint(span(item)), 1), dtype=item.dtype, device=item.device)
    if item.dtype.is_floating_point or item.dtype.is_complex:
        memory.uniform_(0.1, 0.9)
    else:
        memory.random_(2 if item.dtype == torch.bool else min(indices, torch.iinfo(item.dtype).max))
    return memory.as_strided([*map(hint, item.shape)], [*map(hint, item.type.strides)])


def _launcher(executor: FusionExecutor, rendered: Rendered) -> Callable[[], Any]:
    """A kernel clamps a bad index before it reports it, so here the report is left out."""
    kernel = rendered.kernel
    indices = min((hint(node.index) for node in kernel.nodes if node.op == "clamp"), default=2)
    buffers = {f"buffer{at}": _made_up(x, indices) for at, x in enumerate((*kernel.reads, *kernel.writes))}
    numbers = {s.name: 0.5 if isinstance(s, Float) else s.hint for s in kernel.scalars}
    rendered = replace(rendered, body=rendered.body.replace("tf::fault();", ";"))
    (loaded,) = executor.load([rendered], kernel.writes[0].device)
    lines = executor.launch(rendered, list(buffers), list(numbers))
    source = "\n        ".join([f"def trial({', '.join([*buffers, *numbers])}):\n    try:", *lines])
    names = executor.namespace() | {rendered.name: loaded, "KernelFault": KernelFault}
    trial = define(f"{source}\n    except KernelFault:\n        pass\n", "trial", names)
    return partial(trial, *buffers.values(), *numbers.values())


def _copier(moved: int, device: torch.device) -> Callable[[], Tensor]:
    source = torch.ones(max(1, moved // 8), dtype=torch.float32, device=device)
    return partial(torch.zeros_like(source).copy_, source)


def _seconds(run: Callable[[], Any], device: torch.device) -> float:
    if device.type == "cuda":
        return gpu_seconds(run, device)
    run()
    times: list[float] = []
    while len(times) < _ROUNDS.start or (len(times) < _ROUNDS.stop and sum(times) < _ENOUGH):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
