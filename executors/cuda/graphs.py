"""The "cuda-graphs" executor: a trace with static shapes becomes one CUDA graph, replayed with one call."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.base import Options
from tracefuse.executors.fusion.executor import Fusion
from tracefuse.executors.torch_executor import TorchExecutor
from tracefuse.tracer import prims
from tracefuse.tracer.analysis import producers, viewed
from tracefuse.tracer.reference import memory_of
from tracefuse.tracer.state.libraries import cuda_settings
from tracefuse.tracer.trace import Kind, Op, Trace, Value, leaves
from tracefuse.tracer.traits import arguments_by_name, draws, is_library_call

from .executor import CudaExecutor, copied

Recording = tuple[Callable[[], Any], Sequence[Tensor]]  # what replays a graph, and where its results appear

_MOST_RECORDINGS = 3  # after that many, no input is trusted to stay where it is


class GraphedCudaExecutor(CudaExecutor):
    name = "cuda-graphs"

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        writes_input = any(
            op.symbol is prims.write and op.args[0] in options.written.values() for op in claimed
        )
        if not options.load or writes_input or not self._can_record(trace, claimed):
            return super().compile(trace, claimed, options)
        # The graph writes to no input, so running it from its own copies is the same as running it in place.
        fused = super().compile(trace, claimed, replace(options, spent=(), targets={}, written={}))
        makers, outputs = producers(fused.ops), list(leaves(fused.outputs, Value))
        results = tuple(base for base in dict.fromkeys(viewed(v, makers) for v in outputs) if base in makers)
        kernels = tuple(kernel for op in fused.ops for kernel in getattr(op.symbol, "kernels", ()))
        if not results or not kernels:
            return fused
        inputs = tuple(dict.fromkeys(v for op in fused.ops for v in op.inputs if v not in makers))
        inner = fused.after(self.name, fused.ops, inputs=inputs, outputs=results, boxed=False)
        run = TorchExecutor().compile(inner, set(), options).python_callable()
        (device,) = _devices_used(trace.ops[-1])
        replay = _Replay(run, self, device)
        symbol = Fusion("cuda_graph", Kind.OPAQUE, replay.call, executor=self, kernels=kernels)
        # Views are taken again of the copied results, so that outputs alias as they did.
        wanted, views = set(outputs), []
        for op in reversed(fused.ops):
            if op.symbol.kind is Kind.VIEW and not wanted.isdisjoint(op.outputs):
                views.append(op)
                wanted.update(op.inputs)
        graph = Op(symbol, inputs, {}, results, fused.ops[-1].line, fused.ops)
        return trace.after(self.name, [graph, *reversed(views)])

    def _can_record(self, trace: Trace, claimed: set[Op]) -> bool:
        """Other operators of torch may wait for the device or draw numbers, which a graph cannot hold."""
        devices = {device for op in trace.ops for device in _devices_used(op)}
        return (
            not trace.scalars
            and len(devices) == 1
            and not any(draws(op) for op in trace.ops)
            and all(op in claimed or op.symbol.kind is Kind.VIEW or is_library_call(op) for op in trace.ops)
        )

    def stream(self, device: torch.device) -> int | None:
        """The current stream, or None while the caller records a graph of its own."""
        with torch.cuda.device(device):
            return (
                None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream().cuda_stream
            )

    def record(self, run: Callable[[], Sequence[Tensor]], device: torch.device) -> Recording:
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(device),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"),
        ):
            results = run()
        return graph.replay, results


def _devices_used(op: Op) -> set[torch.device]:
    """Attention may keep its seeds on the host, but without dropout it never reads them."""
    if is_library_call(op) and arguments_by_name(op).get("dropout_p") == 0:
        return {op.inputs[0].device}
    return {value.device for value in (*op.inputs, *op.outputs)}


class _Replay:
    """The first call runs plainly. An input that is in the same place at the second, such as a parameter,
    is read there for as long as it stays; the others are copied in. Results are always copied out."""

    def __init__(self, run: Callable[..., Any], executor: GraphedCudaExecutor, device: torch.device) -> None:
        self._run, self._executor, self._device = run, executor, device
        self._lock = threading.Lock()
        self._owner: tuple[Any, ...] | None = None  # the thread, stream and settings that the graph is for
        self._addresses: dict[int, int] = {}
        self._copies: dict[int, Tensor] = {}
        self._recording: Recording | None = None
        self._recordings = 0

    def call(self, *inputs: Tensor) -> Sequence[Tensor]:
        stream = self._executor.stream(self._device)
        if stream is None:
            return self._run(*inputs)
        caller = threading.get_ident(), stream, cuda_settings()
        with self._lock:
            is_warm = self._owner == caller
            if self._owner is None:
                self._owner = caller
                self._addresses = {at: x.data_ptr() for at, x in enumerate(inputs)}
        return self._replay(inputs) if is_warm else self._run(*inputs)

    def _replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        moved = [at for at, address in self._addresses.items() if inputs[at].data_ptr() != address]
        if moved or self._recording is None:
            self._recording, self._recordings = None, self._recordings + 1
            with torch.inference_mode(False):
                for at in list(self._addresses) if self._recordings >= _MOST_RECORDINGS else moved:
                    self._copies[at] = copied(inputs[at])
                    del self._addresses[at]
            fixed = [self._copies.get(at, x) for at, x in enumerate(inputs)]
            self._recording = self._executor.record(lambda: self._run(*fixed), self._device)
        for at, copy in self._copies.items():
            memory_of(copy).copy_(memory_of(inputs[at]))
        replay, results = self._recording
        replay()
        return tuple(map(copied, results))
