"""The "cuda-graphs" executor: a trace becomes one CUDA graph, replayed with one call.

A graph keeps the memory of its intermediates. A static cache is written in place, inside the graph; a new one
is recorded again at its second token, or later if the last recording was seldom replayed. Other changed
inputs are copied back together afterwards.

A trace runs without a graph if it draws random numbers or leaves more than library calls to torch, if a
forward that trains writes to part of an input, if efficient attention's backward reads a dropout seed on the
host, inside the caller's own capture, and on any thread or stream, or under any library settings, but those
of the first call.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tracefuse.executors.base import Options
from tracefuse.executors.fusion.executor import Fusion, overwritten
from tracefuse.executors.fusion.in_place import note_for_undo
from tracefuse.executors.torch_executor import TorchExecutor
from tracefuse.tracer import expr, prims
from tracefuse.tracer.analysis import producers, viewed
from tracefuse.tracer.trace import Float, Kind, Op, Trace, Value, leaves
from tracefuse.tracer.traits import arguments_by_name, draws, is_library_call

from .executor import CudaExecutor
from .replay import Recordable, Recording, Replayer


class GraphedCudaExecutor(CudaExecutor):
    name = "cuda-graphs"

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        writes_input = any(
            op.symbol is prims.write and op.args[0] in options.written.values() for op in claimed
        )
        # A replay cannot undo its writes, as a forward that trains must if saving for backward fails.
        if not options.load or (writes_input and not options.targets) or not self._can_record(trace, claimed):
            return super().compile(trace, claimed, options)
        # It stores over no input but by a `write`, so it can as well read the others from copies.
        fused = super().compile(trace, claimed, replace(options, spent=(), targets={}, joins_launches=False))
        makers, outputs = producers(fused.ops), list(leaves(fused.outputs, Value))
        results = tuple(base for base in dict.fromkeys(viewed(v, makers) for v in outputs) if base in makers)
        kernels = tuple(kernel for op in fused.ops for kernel in getattr(op.symbol, "kernels", ()))
        if not results or not kernels:
            return fused
        inputs = tuple(dict.fromkeys(v for op in fused.ops for v in op.inputs if v not in makers))
        inner = fused.after(self.name, fused.ops, inputs=inputs, outputs=results, boxed=False)
        unjournaled = inner.after(self.name, (op for op in inner.ops if op.symbol is not note_for_undo))
        plain, recorded = (
            TorchExecutor().compile(t, set(), options).python_callable() for t in (inner, unjournaled)
        )
        changed, new_values = overwritten(fused.ops), {viewed(value, makers) for value in options.targets}
        written = [at for at, x in enumerate(inputs) if x in changed]
        # Tools run a program without a journal, and keep all that it returns.
        transient = {at for at, y in enumerate(results) if y in new_values and options.has_journal}
        (device,) = _devices_used(trace.ops[-1])
        function = Recordable(plain, recorded, len(inputs), written, transient, _most_bytes(inner), device)
        symbol = Fusion(
            "cuda_graph", Kind.OPAQUE, Replayer(function, self).call, executor=self, kernels=kernels
        )
        # Views are taken again of the copied results, so that outputs alias as they did.
        wanted, views = set(outputs), []
        for op in reversed(fused.ops):
            if op.symbol.kind is Kind.VIEW and not wanted.isdisjoint(op.outputs):
                views.append(op)
                wanted.update(op.inputs)
        scalars = (s if isinstance(s, Float) else s.expr for s in trace.scalars)
        graph = Op(symbol, (*inputs, *scalars), {}, results, fused.ops[-1].line, fused.ops)
        return trace.after(self.name, [graph, *reversed(views)])

    def _can_record(self, trace: Trace, claimed: set[Op]) -> bool:
        """Other operators of torch may wait for the device or draw numbers, which a graph cannot hold."""
        devices = {device for op in trace.ops for device in _devices_used(op)}
        return (
            len(devices) == 1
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


def _most_bytes(trace: Trace) -> Callable[..., int]:
    """From the scalars, the bytes of all values that own memory, as if none were freed.

    Inputs of a fixed size are left out: those are mostly parameters, which stay where they are.
    """
    made = [value for op in trace.ops if op.symbol.kind is not Kind.VIEW for value in op.outputs]
    varying = [value for value in trace.inputs if not isinstance(value.numel, int)]
    total = sum(value.numel * value.dtype.itemsize for value in (*made, *varying))
    return lambda *scalars: expr.evaluate(total, dict(zip(trace.scalars, scalars)).__getitem__)
