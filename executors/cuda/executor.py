"""The "cuda" executor."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from tracefuse.executors.base import Options
from tracefuse.executors.fusion.executor import FusionExecutor, Launcher, pointers
from tracefuse.executors.fusion.loops import Kernel
from tracefuse.executors.fusion.partition import Region
from tracefuse.executors.fusion.runs import join_runs
from tracefuse.tracer import prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.trace import Op, Trace, Value

from . import launch, nvrtc
from .arithmetic import cheaper_arithmetic
from .codegen.choices import MACHINE, Choices
from .codegen.render import CudaKernel, render
from .dropout import masks_from_seeds
from .packing import pack
from .passes import compact_scatters, sum_rows_first, unroll_short_sums
from .runs import CudaRun

_LONGEST_THREAD_SCAN = 64  # of few columns, which take one thread each
_LONGEST_BLOCK_SCAN = 2**15  # of few rows, which take one block each
_STATIC_SHARED_BYTES = 3 * 1024  # left for the reductions of a kernel that holds its rows in shared memory


def _scans_in_parallel(x: Value, dim: int) -> bool:
    """Whether our schedules find enough parallel work. Torch scans a few long lines with many blocks."""
    length = hint(x.shape[dim])
    lines = hint(x.numel) // max(1, length)
    if dim == next((d for d in reversed(x.type.order) if x.shape[d] != 1), dim):
        return length <= _LONGEST_BLOCK_SCAN or lines * 8 >= MACHINE.tasks
    return length <= max(_LONGEST_THREAD_SCAN, lines)


def _is_order_sensitive(op: Op) -> bool:
    return op.result.dtype.is_floating_point and op.args[-1] in ("sum", "prod")


class CudaExecutor(FusionExecutor[CudaKernel]):
    name = "cuda"
    machine = MACHINE
    choices = Choices()
    prelude = nvrtc.PRELUDE
    has_driver = True

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def missing(self) -> str | None:
        return launch.missing()

    def claims(self, op: Op) -> bool:
        if not super().claims(op) or len({value.device for value in (*op.inputs, *op.outputs)}) > 1:
            return False
        if op.symbol is prims.scan:
            return _scans_in_parallel(*op.args[:2])
        uses_atomics = op.symbol is prims.put and _is_order_sensitive(op)
        return not (uses_atomics and torch.are_deterministic_algorithms_enabled())

    def redraw(self, trace: Trace, masks: set[Value]) -> Trace:
        return masks_from_seeds(trace, masks, self.choices.least_seeded)

    def optimize(self, trace: Trace, claimed: set[Op]) -> Trace:
        return cheaper_arithmetic(trace, claimed)

    def prepare(self, trace: Trace) -> Trace:
        trace = compact_scatters(super().prepare(trace), self.claims, self.choices.least_split_bytes)
        return sum_rows_first(unroll_short_sums(trace, self.claims), self.claims)

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        fused = super().compile(trace, claimed, options)
        joins = self.has_driver and options.load and options.joins_launches
        return join_runs(fused, self, CudaRun) if joins else fused

    def arrange(self, steps: list[Op | Region], trace: Trace) -> list[Op | Region]:
        return pack(steps, trace, self.choices)

    def render(self, kernel: Kernel) -> CudaKernel:
        return render(kernel, self.choices_on(kernel.writes[0].device))

    def choices_on(self, device: torch.device) -> Choices:
        if device.type != "cuda" or not torch.cuda.is_available():
            return self.choices
        room = launch.shared_limit(launch.ordinal(device)) // 2 - _STATIC_SHARED_BYTES
        return replace(
            self.choices,
            shared_bytes=min(self.choices.shared_bytes, room),
            vector_atomics=torch.cuda.get_device_capability(device) >= (9, 0),
        )

    def load(self, kernels: Sequence[CudaKernel], device: torch.device) -> Sequence[Launcher]:
        return launch.load([(kernel.name, kernel.body) for kernel in kernels], launch.ordinal(device))

    def launch(self, kernel: CudaKernel, tensors: Sequence[str], scalars: Sequence[str]) -> list[str]:
        arguments = [*pointers(kernel, tensors), *scalars]
        lines = [f"args = ({', '.join(arguments)}, )"]
        if strict := [at for at, buffer in enumerate(kernel.kernel.reads) if buffer in kernel.aligned]:
            lines += [
                f"if ({' | '.join(f'args[{at}]' for at in strict)}) % 16:",
                *(f"    {tensors[at]} = aligned({tensors[at]})" for at in strict),
                f"    {lines[0]}",
            ]
        shape = f"{kernel.blocks}, {kernel.threads}, {kernel.shared_bytes}"
        return [*lines, f"{kernel.name}({shape}, args{self._more_arguments(tensors)})"]

    def _more_arguments(self, tensors: Sequence[str]) -> str:
        return ""

    def namespace(self) -> dict[str, object]:
        return super().namespace() | {"aligned": launch.aligned, "reuse": launch.aligned}
