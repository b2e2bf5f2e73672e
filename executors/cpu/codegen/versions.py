"""A second version of a kernel whose innermost size may vary and is short, like the 3 of a point in space."""

from dataclasses import replace

from tracefuse.executors.fusion.loops import Axis, Kernel, Rewriter, count
from tracefuse.executors.fusion.schedule import merged
from tracefuse.executors.fusion.writer import NAME, Writer
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Variable, hint

from .lanes import WORTH_UNROLLING

_SHORT = 16  # elements; a loop over fewer is worth unrolling, for which its length must be known


def short_sizes(kernel: Kernel) -> dict[Variable, int]:
    """The sizes that make up a short innermost loop, as they were when the kernel was compiled."""
    if not kernel.inner or hint(count(kernel.axes)) < WORTH_UNROLLING:
        return {}
    extent = kernel.inner[-1].extent
    return {size: size.hint for size in expr.variables(extent)} if hint(extent) < _SHORT else {}


def specialised(kernel: Kernel, sizes: dict[Variable, int]) -> Kernel:
    axes = {axis: Axis(expr.substitute(axis.extent, sizes)) for axis in kernel.axes}
    rewriter = Rewriter({old: new.expr for old, new in axes.items()})
    rewriter.axes.update(sizes)
    outer, serial, inner = (
        tuple(map(axes.__getitem__, a)) for a in (kernel.outer, kernel.serial, kernel.inner)
    )
    limit = kernel.limit and (axes[kernel.limit[0]], rewriter.index(kernel.limit[1]))
    fixed = replace(
        kernel, outer=outer, serial=serial, inner=inner, stores=rewriter.stores(kernel), limit=limit
    )
    return fixed if limit else merged(fixed)


def hand_over(writer: Writer, whole: Kernel, version: Kernel, name: str, sizes: dict[Variable, int]) -> None:
    """Have the function of `whole` call that of its `version` if the sizes are these."""
    slots = {item: at for at, item in enumerate((*whole.reads, *whole.writes, *whole.scalars))}
    own = [*(slots[item] for item in (*version.reads, *version.writes, *version.scalars)), len(slots)]
    with writer.block(f"if ({' && '.join(f'{writer.names[size]} == {n}' for size, n in sizes.items())})"):
        writer.line(f"const u64 own[] = {{{', '.join(f'slots[{at}]' for at in own)}}};")
        writer.line(f"return {NAME}_short::{name}(own);")
