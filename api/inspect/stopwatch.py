"""Times kernels and torch's operators one by one, on made-up data, so the user's is never touched."""

import re
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.cuda.executor import SimulatedCudaExecutor
from tracefuse.executors.cuda.tuning import gpu_seconds
from tracefuse.executors.fusion.executor import FusionExecutor
from tracefuse.executors.fusion.loops import span
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer.errors import KernelFault
from tracefuse.tracer.expr import Expr, hint
from tracefuse.tracer.printing import define
from tracefuse.tracer.torch_private import _DisableAutocast
from tracefuse.tracer.trace import Float, Op, Value, leaves, map_leaves

_OURS = ("aten.", "prims.", "indexing.", "composites.")  # other operators may have effects
# Zero is a valid index for these. To others, an integer may be a pivot or a length that they do not check.
_TAKES_ZEROS = re.compile(r"prims\.|index|gather|scatter|embedding|pool|attention|sort|topk|nll_loss")
_ROUNDS, _ENOUGH = range(3, 25), 0.05  # at least, at most, and the seconds after which to stop in between


class Stopwatch:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._known: dict[Hashable, float] = {}

    def kernel(self, region: Op, kernel: Any) -> tuple[float | None, float | None]:
        """The seconds of one launch, and its speed as a share of a copy's."""
        executor, device = region.symbol.executor, region.outputs[0].device  # type: ignore[attr-defined]
        if isinstance(executor, SimulatedCudaExecutor):
            self.notes.append("Simulated kernels are not timed: that would say nothing about a GPU.")
            return None, None
        seconds: float | None
        if isinstance(kernel, Rendered):
            seconds = self._time((kernel.name, kernel.bytes), device, partial(_launcher, executor, kernel))
        else:  # a user's function, which is all of its region
            seconds = self._call(region)
        copy = seconds and self._time(kernel.bytes, device, partial(_copier, kernel.bytes, device))
        self.notes.append('"Of copy" is the speed of a kernel beside that of a plain copy of as many bytes.')
        return seconds, copy / seconds if copy and seconds else None

    def operator(self, op: Op) -> float | None:
        integers = any(x.dtype in (torch.int32, torch.int64) for x in op.inputs)
        is_safe = op.symbol.name.startswith(_OURS) and (not integers or _TAKES_ZEROS.search(op.symbol.name))
        return self._call(op) if is_safe and op.outputs else None

    def _call(self, op: Op) -> float | None:
        """None if the op refuses the made-up data, or would draw from a generator of the user's."""
        given = op.args, op.kwargs

        def prepare() -> Callable[[], Any]:
            args, kwargs = map_leaves(given, (Value, Expr, Float), _made_up)
            return partial(op.symbol.run, *args, **kwargs)

        key = op.symbol.name, repr(map_leaves(given, Value, lambda value: value.type))
        try:
            if not any(leaves(given, torch.Generator)):
                return self._time(key, op.outputs[0].device, prepare)
        except Exception as error:
            self.notes.append(f"{op.symbol.name} is not timed: made-up data gave a {type(error).__name__}.")
        return None

    def _time(self, key: Hashable, device: torch.device, prepare: Callable[[], Any]) -> float:
        if (key, device) not in self._known:
            rng = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
            with rng, torch.no_grad(), _DisableAutocast():
                self._known[key, device] = _seconds(prepare(), device)
            self.notes.append(
                "Each call was timed by itself on made-up data; a whole step takes longer than their sum."
            )
        return self._known[key, device]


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
    source = "\n        ".join([f"def trial({', '.join(buffers)}):\n    try:", *lines])
    names = executor.namespace() | numbers | {rendered.name: loaded, "KernelFault": KernelFault}
    trial = define(f"{source}\n    except KernelFault:\n        pass\n", "trial", names)
    return partial(trial, *buffers.values())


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
    return min(times)  # whatever else the machine does only ever adds time
