"""Kernels as CUDA C++: picks each one's schedule, and wraps one body or several in a launch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tracefuse.executors.fusion.loops import Kernel
from tracefuse.executors.fusion.writer import NAME, Rendered, Writer, bytes_moved
from tracefuse.tracer.expr import Size
from tracefuse.tracer.trace import Value

from .axes import flatten_odd_rows, share_between_rows, split_at_seams, unroll_short_axis
from .choices import Choices
from .columns import columns
from .pointwise import pointwise
from .rows import rows
from .vectors import VectorWriter

_MOST_ARGUMENTS = 480  # parameters end at 4 KB
_MOST_SHARED_BYTES = 44 * 1024
_MOST_BODIES = 24  # different ones in a launch, which compile on one core


@dataclass(frozen=True)
class CudaKernel(Rendered):
    blocks: Size
    threads: int
    shared_bytes: int  # dynamic
    aligned: tuple[Value, ...]  # the buffers that must start on a 16-byte boundary
    features: frozenset[str]  # of its schedule, such as "online" or "tiled"


@dataclass(frozen=True, eq=False)
class Packed(Kernel):
    """Independent kernels in one launch, each with its own range of blocks."""

    parts: tuple[VectorWriter, ...] = ()

    @staticmethod
    def of(parts: Sequence[VectorWriter]) -> "Packed":
        axes = tuple(axis for part in parts for axis in part.kernel.axes)
        stores = tuple(store for part in parts for store in part.kernel.stores)
        return Packed(axes, (), (), stores, parts=tuple(parts))

    @cached_property
    def indices(self) -> list[Size]:
        return [index for part in self.parts for index in part.kernel.indices]

    @property
    def family(self) -> str:
        return "packed"

    def __str__(self) -> str:
        return "\n\n".join(str(part.kernel) for part in self.parts)


def written(kernel: Kernel, choices: Choices) -> list[VectorWriter]:
    """The bodies that do the work of `kernel`. They fit in one launch."""
    parts = [_scheduled(piece, choices) for piece in split_at_seams(kernel, choices)]
    return parts if len(parts) == 1 or fit_together(parts) else [_scheduled(kernel, choices)]


def fit_together(parts: Sequence[VectorWriter]) -> bool:
    arguments = sum(len(p.kernel.reads) + len(p.kernel.writes) + len(p.kernel.scalars) for p in parts)
    return (
        all(part.threads == parts[0].threads and not part.dynamic_bytes for part in parts)
        and arguments <= _MOST_ARGUMENTS
        and sum(part.static_bytes for part in parts) <= _MOST_SHARED_BYTES
        and len({tuple(part.lines) for part in parts}) <= _MOST_BODIES
    )


def _scheduled(kernel: Kernel, choices: Choices) -> VectorWriter:
    whole, unrolled = kernel, unroll_short_axis(kernel, choices)
    flat = flatten_odd_rows(unrolled, choices)
    kernel = share_between_rows(flat, choices)
    if kernel is not flat:  # with so many sums, adding them up across more threads would outweigh the loop
        choices = replace(choices, row_threads=min(choices.row_threads, choices.threads // 2))
    writer = (rows if kernel.rows else columns if kernel.columns else pointwise)(kernel, choices)
    writer.write()
    if unrolled is not whole:
        writer.features.append("points")
        writer.streams = True
    if flat is not unrolled:
        writer.features.append("flattened")
    if kernel is not flat:
        writer.features.append("sharing")
        writer.streams = True
    return writer


def render(kernel: Kernel, choices: Choices) -> CudaKernel:
    parts = kernel.parts if isinstance(kernel, Packed) else written(kernel, choices)
    if len(parts) > 1:
        writer = Writer(Packed.of(parts))
        functions = _dispatch(writer, parts)
    else:
        writer, functions = parts[0], ""
        writer.lines.insert(0, f"  const {writer.index_type} block = blockIdx.x, thread = threadIdx.x;")
    threads = parts[0].threads
    # Left to itself, the assembler would sooner spill a few registers than fit fewer blocks.
    bounds = f"{threads}, 1" if any(part.streams for part in parts) else threads
    name, body = writer.finish(
        f'{functions}extern "C" __global__ void __launch_bounds__({bounds}) {NAME}({_parameters(writer)})'
    )
    return CudaKernel(
        writer.kernel,
        name,
        body,
        sum(bytes_moved(part.kernel, part.passes) for part in parts),
        sum(part.blocks for part in parts),
        threads,
        max(part.dynamic_bytes for part in parts),
        tuple(dict.fromkeys(buffer for part in parts for buffer in part.aligned)),
        frozenset(feature for part in parts for feature in part.features),
    )


def _parameters(writer: Writer) -> str:
    return ", ".join(f"{type.replace('*', '* __restrict__')} {name}" for type, name in writer.parameters())


def _dispatch(writer: Writer, parts: Sequence[VectorWriter]) -> str:
    """Send each block to its part, and return the parts' functions. Equal parts share one."""
    alike: dict[str, list[VectorWriter]] = {}
    for part in parts:
        head = f"(const {part.index_type} block, const {part.index_type} thread, {_parameters(part)}) {{"
        alike.setdefault("\n".join([head, *part.lines, "}\n\n"]), []).append(part)
    writer.line("const i64 block = blockIdx.x;")
    end: Size = 0
    for number, members in enumerate(alike.values()):
        starts = []
        for part in members:
            starts.append(end)
            end = end + part.blocks
        parameters = [("i64", "start"), *((type, f"own_{name}") for type, name in members[0].parameters())]
        with writer.block(f"if (block < {writer.index(end)})"):
            for part, start in zip(members, starts):
                own = (*part.kernel.reads, *part.kernel.writes, *part.kernel.scalars)
                values = [writer.index(start), *(writer.names[item] for item in own)]
                if part is members[0]:
                    writer.line(" ".join(f"{t} {name} = {v};" for (t, name), v in zip(parameters, values)))
                else:
                    settings = ", ".join(f"{name} = {v}" for (_, name), v in zip(parameters, values))
                    writer.line(f"if (block >= {values[0]}) {settings};")
            passed = ", ".join(name for _, name in parameters[1:])
            writer.line(f"{NAME}_{number}(block - start, threadIdx.x, {passed});")
            writer.line("return;")
    return "".join(f"TF_FN void {NAME}_{number}{text}" for number, text in enumerate(alike))
