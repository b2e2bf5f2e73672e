"""What the CUDA kernels of the memory-bound workloads move at full size. Needs NVRTC and g++, but no GPU.

    python benchmarks/traffic.py [WORKLOAD or PROGRAM ...]

"Least" is each input read once and each output written once in each phase. Sector use comes from running
the first blocks of each full-size kernel in the simulator. A second table has the upper bound of `bound.py`,
for which nvidia-cuda-nvdisasm must be installed.
"""

import re
import sys
from dataclasses import dataclass

import bound
import instructions
import numpy
import torch
import workloads
from torch.utils._pytree import tree_leaves

import tracefuse
from tracefuse.executors.cuda import nvrtc
from tracefuse.executors.cuda.simulator import simulator
from tracefuse.executors.cuda.simulator.executor import SimulatedCudaExecutor
from tracefuse.executors.fusion.loops import axes_of, count, span

# The arrays as large as the first argument that a backward must read or write.
BACKWARD_ARRAYS = {
    **dict.fromkeys(("loss_phi3", "loss_qwen2", "loss_mistral_nemo"), ("logits", "their gradient")),
    "rope_backward": (),
    "layer_norm_backward": (),
    "layer_norm_backward_large": (),
    "rms_norm": ("x", "residual", "cotangent", "the gradient of both"),
    "layer_norm": ("x", "residual", "cotangent", "the gradient of both"),
    "swiglu": ("gate", "up", "cotangent", "gate's gradient", "up's gradient"),
    "bias_gelu": ("x", "cotangent", "x's gradient"),
    "scaled_softmax": ("scores", "result", "cotangent", "scores' gradient", "mask's gradient"),
}
ARCHITECTURES = ("sm_80", "sm_90")
SAMPLED_BYTES = 2**19


@dataclass(frozen=True)
class Figures:
    kernels: int
    moved: dict[str, int]  # for each phase
    least: dict[str, int]
    registers: int
    spilled: int  # bytes of spills and stack frames
    wide: bool  # whether all large buffers go through 128-bit accesses
    sector_use: float


class _Keeping(SimulatedCudaExecutor):
    def __init__(self):
        self.kernels = []

    def render(self, kernel):
        self.kernels.append(super().render(kernel))
        return self.kernels[-1]


def planned(name):
    """The workload on the meta device, its kernels, and the phase of each."""
    work, executor = workloads.WORKLOADS[name]("meta", "full"), _Keeping()
    report = tracefuse.explain(tracefuse.jit(work.fn, executors=[executor], on_error="raise"), *work.args)
    assert not report.fallbacks, report
    assert [k.name for k in report.kernels] == [k.name for k in executor.kernels]
    return work, executor.kernels, [k.phase for k in report.kernels]


def least_bytes(name, work):
    with torch.no_grad():
        tensors = [*work.args, *tree_leaves(work.fn(*work.args))]
    storages = {x.untyped_storage()._cdata: x.untyped_storage().nbytes() for x in tensors}
    return {"forward": sum(storages.values()), "backward": len(BACKWARD_ARRAYS[name]) * work.args[0].nbytes}


def is_wide(kernel, ptx, large):
    """Large buffers are moved in whole vectors, and the vectors are of 128 bits."""

    def bulk(accesses):
        return [x for x, index in accesses if count(axes_of(index)) * x.dtype.itemsize >= large]

    loads = bulk((node.attr, node.index) for node in kernel.kernel.nodes if node.op == "load")
    stores = bulk((store.buffer, store.offset) for store in kernel.kernel.stores)
    return all(
        set(buffers) <= set(kernel.aligned) and len(re.findall(pattern, ptx)) >= len(set(buffers))
        for buffers, pattern in (
            (loads, r"ld\.global(\.nc)?\.v4\.[ubf]32"),
            (stores, r"st\.global\.v4\.[ubf]32"),
        )
    )


def sectors(kernel):
    """The bytes that the whole grid fetches in 32-byte sectors, and those of them that it uses."""
    buffers = [*kernel.kernel.reads, *kernel.kernel.writes]
    # Pages that the sampled blocks leave alone take no memory.
    memory = [numpy.zeros(span(x) * x.dtype.itemsize + 512, numpy.uint8) for x in buffers]
    ranges = [(m.ctypes.data + -m.ctypes.data % 512, m.size - 512) for m in memory]
    blocks = min(kernel.blocks, max(1, kernel.blocks * SAMPLED_BYTES // kernel.bytes))
    (function,) = simulator.load([(kernel.name, kernel.body)])
    shape, pointers = (blocks, kernel.threads, kernel.shared_bytes), tuple(start for start, _ in ranges)
    counted = function(*shape, pointers, (), ranges, any_order=True, count_sectors=True)
    return numpy.array([32 * counted.sectors, counted.sector_bytes_used]) * kernel.blocks / blocks


def figures(name):
    work, kernels, phases = planned(name)
    sources, least = [nvrtc.PRELUDE + kernel.body for kernel in kernels], least_bytes(name, work)
    cubins = [pair for arch in ARCHITECTURES for pair in zip(kernels, nvrtc.compile_all(sources, arch))]
    fetched, used = sum(map(sectors, kernels))
    return Figures(
        kernels=len(kernels),
        moved={phase: sum(k.bytes for k, own in zip(kernels, phases) if own == phase) for phase in least},
        least=least,
        registers=max(cubin.registers for _, cubin in cubins),
        spilled=sum(cubin.spill_bytes + cubin.stack_bytes for _, cubin in cubins),
        wide=all(is_wide(kernel, cubin.ptx, sum(least.values()) // 50) for kernel, cubin in cubins),
        sector_use=used / fetched,
    )


def print_traffic(names):
    phases = "Forward, MB | Over least | Backward, MB | Over least"
    print(f"| Workload | Kernels | {phases} | Registers | Spills | 128-bit | Sector use |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|--:|")
    for name in names:
        f = figures(name)
        cells = [f"`{name}`", f.kernels]
        for phase, moved in f.moved.items():
            cells += [f"{moved / 1e6:.1f}", f"{moved / f.least[phase]:.3f}"] if moved else ["", ""]
        cells += [f.registers, f.spilled, "yes" if f.wide else "no", f"{f.sector_use:.1%}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_bounds(names):
    print("| Program | Bound, share of a copy's speed | Bytes over least | Longest kernel bound by |")
    print("|---|--:|--:|---|")
    for name in names:
        if name in BACKWARD_ARRAYS:
            work, _, phases = planned(name)
            least = least_bytes(name, work)
            found = bound.bound(work.fn, work.args, sum(least[phase] for phase in set(phases)))
        else:
            found = bound.bound(*bound.PROGRAMS[name])
        print(f"| `{name}` | {found.share:.0%} | {found.bytes_over_least:.2f} | {found.limit} |", flush=True)


def main():
    known = [*BACKWARD_ARRAYS, *bound.PROGRAMS]
    names = sys.argv[1:] or known
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"{unknown[0]} is none of {', '.join(known)}")
    if tuned := [name for name in names if name in BACKWARD_ARRAYS]:
        print_traffic(tuned)
        print()
    if instructions.disassembler() is None:
        sys.exit("The bound needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    print_bounds(names)


if __name__ == "__main__":
    main()
