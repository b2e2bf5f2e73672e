"""Convolutions as kernels: the text that calls convolutions.h, winograd.h or depthwise.h."""

from tracefuse.executors.cpu.codegen.tables import worth_a_table
from tracefuse.executors.fusion.anchors import AnchoredKernel, Operand
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer.expr import Size
from tracefuse.tracer.layout import dense_strides, same_layout
from tracefuse.tracer.trace import Op

from .stages import StageWriter

_MOST_SLIDING_TAPS = 7  # whose weights stay in registers beside a depthwise tile


def render_convolution(kernel: AnchoredKernel) -> Rendered:
    writer, (op,), ((image, weight),) = StageWriter(kernel), kernel.anchors, kernel.operands
    x, w, stride, padding, dilation, groups, margins = op.args
    steps = [0 if size == 1 else step for size, step in zip(x.shape, x.type.strides)]

    def listed(*sizes: Size) -> str:
        return ", ".join(map(writer.index, sizes))

    dims = (
        listed(x.shape[d], steps[d], op.result.shape[d], w.shape[d], *settings, *zeros)
        for d, zeros, *settings in zip((1, 2), margins, stride, dilation, padding)
    )
    has_taps_last = not same_layout(w.shape, w.type.strides, dense_strides(w.shape))
    grouping = listed(groups, w.shape[3], w.shape[0] // groups)
    column, result = kernel.inner[0], kernel.writes[0]
    tables, lines = worth_a_table(kernel, column), []
    if tables:
        tabulate = writer.stage("tabulate", (), (), column, results=tables)
        lines.append(f"alignas(64) f32 tables[{len(tables) * column.extent}];")
        lines.append(f"{tabulate}(slots, {{0, 0, 1, 0, {column.extent}, tables, 0, {column.extent}}});")
    epilogue = writer.stage(
        "epilogue", (), kernel.outer, column, given=kernel.accumulators, stores=kernel.stores, tables=tables
    )
    lines += [
        "const tf::convolution::Problem problem = {",
        f"  {_address(writer, image)}, {listed(x.shape[0], steps[0])}, {{{next(dims)}}}, {{{next(dims)}}},",
        f"  {_address(writer, weight)}, {str(has_taps_last).lower()}, {grouping},",
        f"  {epilogue}, slots, {'tables' if tables else 'nullptr'},",
        f"  {writer.names[result]}, {result.dtype.itemsize}}};",
    ]
    return writer.rendered([*lines, f"return TF_MAIN_LOOP({convolution_loop(op)})(problem, threads);"])


def _address(writer: StageWriter, operand: Operand) -> str:
    start = operand.start_of(operand.node)
    return writer.names[operand.node.attr] + ("" if start == 0 else f" + ({writer.index(start)})")


def convolution_loop(op: Op) -> str:
    return f"tf::convolution::{_main_loop(op)}"


def _main_loop(op: Op) -> str:
    """The special loops look at the sizes of each call, and leave what does not suit them to `direct`."""
    _, weight, stride, _, dilation, groups, _ = op.args
    filters, *taps, channels = weight.shape
    if channels == 1 and filters == groups:
        slides = taps[1] in range(2, _MOST_SLIDING_TAPS + 1) and stride[1] in (1, 2) and dilation[1] == 1
        return f"depthwise<{taps[1]}, {stride[1]}>" if slides else "depthwise<1, 1>"
    return "winograd" if (*taps, *stride, *dilation, groups) == (3, 3, 1, 1, 1, 1, 1) else "direct"
