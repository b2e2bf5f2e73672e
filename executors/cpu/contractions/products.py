"""Matrix products as kernels: which of them beat the library, and the text that calls products.h."""

import platform
from functools import cache

import torch

from tracefuse.executors.fusion import loops
from tracefuse.executors.fusion.anchors import AnchoredKernel, Operand
from tracefuse.executors.fusion.loops import Node, axes_of, ordered
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer import expr, ops, prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Op, Trace, Value
from tracefuse.tracer.traits import arguments_by_name, has_empty, is_matmul

from .quantized import quantized
from .stages import StageWriter

FEW_ROWS, _MOST_TOUCHED = 8, 4  # as in products.h
_BEYOND_CACHE = 1 << 17  # bytes
_TILED = "tf::multiply_tiles"
_FLOATS = {torch.float32: "f32", torch.bfloat16: "tf::Bf16", torch.float16: "tf::F16"}
_NARROWEST = 8  # columns; with fewer, an epilogue cannot fill a vector
_FEWEST_SUMS = 1 << 10  # a weight's gradient with fewer has too few tasks; the library splits its long depth
_LONG = 1 << 12
_DEPTH_FOR_A_ROW = 48  # a shorter dot product spends its time on adding up its lanes
_LARGE = 1 << 10  # if all three sides are, the library is a few per cent faster, and an epilogue saves less


@cache
def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether the library multiplies this type with instructions that float32 vectors cannot match."""
    if dtype == torch.float32:
        return platform.system() == "Darwin"
    if dtype == torch.int8:
        return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    check = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, check)()


def _gains(op: Op) -> bool:
    if not is_matmul(op) or has_empty(op) or op.result.device.type != "cpu":
        return False
    dtype = op.result.dtype
    if dtype not in (torch.float32, *ops.HALVES) or any(x.dtype != dtype for x in op.inputs):
        return False  # eager raises on mixed types
    rows, columns, depth = map(hint, (*op.result.shape[-2:], op.inputs[-1].shape[-2]))
    if has_matrix_unit(dtype) and rows > FEW_ROWS:
        return False
    if dtype in ops.HALVES:
        return True
    results = hint(op.result.numel)
    is_narrow = columns < _NARROWEST < results
    is_starved = results < _FEWEST_SUMS and depth >= _LONG and op.inputs[-2].type.strides[-1] != 1
    return not (is_narrow or is_starved or min(rows, columns, depth) > _LARGE)


def generate_products(trace: Trace) -> Trace:
    """Turn the products that our main loops win into `prims.product`, with their bias as ordinary ops."""
    return rewrite(trace, "products", _as_primitives)


def _as_primitives(op: Op) -> Value | None:
    if not _gains(op):
        return None
    given = arguments_by_name(op)
    alpha, beta = given.get("alpha", 1), given.get("beta", 1)
    if not all(isinstance(factor, int | float) and factor != 0 for factor in (alpha, beta)):
        return None  # a zero hides the NaNs of its term
    *bias, a, b = op.inputs
    total = ops.widen(a) * ops.widen(b) + 0.0 if a.shape[-1] == 1 else prims.product(a, b)
    total = total if alpha == 1 else total * alpha
    for term in map(ops.widen, bias):
        total = total + (term if beta == 1 else term * beta)
    return ops.convert(total, op.result.dtype)


def product_loop(op: Op) -> str | None:
    """The main loop of a product that will be generated, unless it depends on how the operands are made."""
    is_generated = op.symbol is prims.product or _gains(op)
    return _TILED if is_generated and hint(op.result.shape[-2]) > FEW_ROWS else None


def render_product(kernel: AnchoredKernel) -> Rendered:
    writer = StageWriter(kernel)
    left, rights = kernel.operands[0][0], [operands[1] for operands in kernel.operands]
    *batch, rows, depth = left.value.shape
    along = {_runs_along(right, -2) for right in rights}
    types = {_stored_type(right) for right in rights}
    streams = hint(rows) <= FEW_ROWS and (not any(along) or hint(depth) >= _DEPTH_FOR_A_ROW * hint(rows))
    # Streaming needs one kind of right side. Stages can make any side that kind.
    along_depth, stored = max(along), types.pop() if len(types) == len(along) == 1 else "f32"
    factors = [_factor(writer, left, -1, streams or _runs_along(left, -1))]
    for right in rights:
        is_along = along_depth if streams else _runs_along(right, -2)
        factors.append(_factor(writer, right, -2, is_along, stored if streams else "f32"))
    sizes = ", ".join(map(writer.index, (*(batch or [1]), rows, rights[0].value.shape[-1], depth)))
    head = f"slots, {sizes}, {writer.epilogue(len(batch))}, {factors[0]}, {len(rights)}"
    streaming = f"tf::multiply_streaming<{stored}, {str(along_depth).lower()}>"
    streaming, tiled = (f"TF_MAIN_LOOP({loop})(product, threads)" for loop in (streaming, _TILED))
    call = streaming if streams else tiled
    if streams and not isinstance(rows, int):
        call = f"product.rows <= tf::FEW_ROWS ? {streaming} : {tiled}"
    lines = [f"const tf::Product product = {{{head}, {{", *(f"  {x}," for x in factors[1:])]
    lines += ["}, {", *(f"  {x}," for x in _touched(writer, kernel)), "}};"]
    return writer.rendered([*lines, f"return {call};"])


def _touched(writer: StageWriter, kernel: AnchoredKernel) -> list[str]:
    """A `tf::Touched` for each of the first few large matrices that the epilogue writes or reads."""
    loads = [n for n in ordered(store.value for store in kernel.stores) if n.op == "load"]
    found: dict[str, None] = {}
    for node in (*(loops.load(store.buffer, store.offset) for store in kernel.stores), *loads):
        matrix, size = Operand(node.attr, kernel.axes, node), node.attr.dtype.itemsize
        strides = matrix.strides_of(node)
        if strides and strides[-1] == 1 and strides[-2] != 0 and node.attr.type.nbytes >= _BEYOND_CACHE:
            steps = (strides[0] if len(strides) == 3 else 0, strides[-2], 1)
            fields = [_address(writer, matrix, node), *(writer.index(step * size) for step in steps)]
            found[f"{{{', '.join(fields)}}}"] = None
    return list(found)[:_MOST_TOUCHED]


def _address(writer: StageWriter, operand: Operand, node: Node) -> str:
    start = writer.index(operand.start_of(node))
    return writer.names[node.attr] + ("" if start == "0" else f" + ({start})")


def _runs_along(operand: Operand, dim: int) -> bool:
    """Whether memory is better read along `dim`, one of the last two, than along the other."""
    own, other = operand.axes[dim], operand.axes[-3 - dim]
    if operand.largest_load is None or own.extent == 1 or other.extent == 1:
        return own.extent != 1
    index = operand.largest_load.index
    steps = [
        hint(expr.substitute(index, {a: 2 * (a is axis) for a in axes_of(index)})) for axis in (own, other)
    ]
    return steps[0] <= steps[1]


def _stored_type(operand: Operand) -> str:
    """The type in which a streaming loop can read a right side by itself; float32 if it needs a stage."""
    weight = quantized(operand)
    load = weight.load if weight else operand.node
    along = -2 if _runs_along(operand, -2) else -1
    if not operand.runs_of(load, along):
        return "f32"
    if weight and weight.groups:
        return f"tf::Grouped<{_FLOATS[weight.rounding]}>" if along == -2 else "f32"
    return "i8" if weight else _FLOATS.get(load.attr.dtype, "f32")


def _factor(
    writer: StageWriter,
    operand: Operand,
    depth_dim: int,
    along_depth: bool,
    stored: str = "f32",
) -> str:
    """A `tf::Factor`, whose data are there if they are runs of the `stored` type."""
    fast = depth_dim if along_depth else -3 - depth_dim
    slow, batch = -3 - fast, operand.axes[:-2]
    weight = None if stored in _FLOATS.values() else quantized(operand)
    load = weight.load if weight else operand.node
    strides = operand.runs_of(load, fast)
    fields = [str(along_depth).lower(), "nullptr", "0", "0"]
    if strides and (weight or _FLOATS.get(load.attr.dtype) == stored):
        data = _address(writer, operand, load)
        fields[1:] = data, writer.index(strides[0] if batch else 0), writer.index(strides[slow])
    if fields[1] == "nullptr" or stored != "f32":
        rows, column = [operand.axes[slow]], operand.axes[fast]
        fields.append(writer.stage("prologue", batch, rows, column, results=[operand.node]))
    if weight and weight.groups:
        results = [weight.scale, weight.zero]
        fields.append(writer.stage("scales", batch, [], weight.groups, results=results))
        fields.append(str(weight.length.bit_length() - 1))
    elif weight:
        fields.append(writer.stage("scales", batch, [], operand.axes[-1], results=[weight.scale]))
    return f"{{{', '.join(fields)}}}"
