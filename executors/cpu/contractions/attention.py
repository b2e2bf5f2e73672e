"""Writes attention's kernels: their stages, and the call of a main loop in attention.h."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from tracefuse.executors.cpu.codegen.lanes import SmallIntegers, step_along
from tracefuse.executors.fusion.anchors import flattening, position
from tracefuse.executors.fusion.attention import AttentionKernel
from tracefuse.executors.fusion.intervals import Intervals, number
from tracefuse.executors.fusion.loops import (
    Axis,
    Kernel,
    Node,
    Rewriter,
    Store,
    count,
    gathers,
    linear,
    make,
    ordered,
)
from tracefuse.executors.fusion.writer import C_TYPES, Rendered, assignments, literal
from tracefuse.tracer.expr import Size, hint
from tracefuse.tracer.trace import Float, Op, Value
from tracefuse.tracer.traits import arguments_by_name
from tracefuse.transforms.passes.attention.operators import attention_backward, flash_attention_backward

from .attention_rules import FEW_QUERIES, FLASH, TYPES
from .stages import StageWriter

_DOUBTFUL = -1000.0  # as in attention_tiles.h
_FORWARD, _BACKWARD = "tf::attention::forward", "tf::attention::backward"
_FORWARD_WITH_FEW = "tf::attention::forward_with_few_queries"
_MATRICES = ("Q", "K", "V", "OUT", "DQ", "DK", "DV", "PEAK", "SCALE", "COTANGENT")
_LONGEST = 1 << 28  # queries or keys whose number varies; so that stages can count them in 32 bits
_THREADED_PRODUCTS = 1 << 18


def attention_loop(op: Op) -> str:
    if FLASH.get(op.symbol.run, op.symbol) in (attention_backward, flash_attention_backward):
        return _BACKWARD
    return _FORWARD_WITH_FEW if hint(op.outputs[0].shape[-2]) <= FEW_QUERIES else _FORWARD


def render_attention(kernel: AttentionKernel) -> Rendered:
    return _AttentionWriter(kernel).function()


def call_of_torch(kernel: Kernel, tensors: Sequence[str]) -> list[str]:
    """For a kernel that stands for torch's operator, the lines that call that instead; else none."""
    if not isinstance(kernel, AttentionKernel) or kernel.anchor.symbol not in FLASH.values():
        return []
    op, names = kernel.anchor, dict(zip((*kernel.reads, *kernel.writes), tensors))

    def text(x: object) -> str:
        if not isinstance(x, Value):
            return x.name if isinstance(x, Float) else repr(x)
        base, start = names[kernel.origins[x].attr], kernel.origins[x].index
        strides = tuple(1 if size == 1 else stride for size, stride in zip(x.shape, x.type.strides))
        return f"{base}.as_strided({x.shape}, {strides}, {base}.storage_offset() + {start})"

    arguments = ", ".join(f"{name}={text(x)}" for name, x in arguments_by_name(op).items())
    copies = [f"{names[y]}.copy_(results[{at}])" for at, y in enumerate(op.outputs) if y in names]
    return [f"results = torch.ops.{op.symbol.run}({arguments})", *copies]


def _ceiling(node: Node, intervals: Intervals, masks: set[Node]) -> Node:
    """A bound on a score, which is only worked out where something may mask it."""
    if node.op == "where" and not intervals.varies(node.args[0]):
        return make(
            "where", node.dtype, [node.args[0], *(_ceiling(x, intervals, masks) for x in node.args[1:])]
        )
    return number(math.inf) if masks.isdisjoint(ordered([node])) else intervals.of(node)[1]


def _masks(kernel: AttentionKernel) -> set[Node]:
    """The very low numbers in the score, and the floats that it reads for each key, unless learned."""
    column, pointwise = kernel.serial[0], kernel.pointwise
    nodes = [
        n for n in ordered([pointwise.score], {kernel.dots, *pointwise.learned}) if n.dtype.is_floating_point
    ]
    loads = {n for n in nodes if n.op == "load" and column in n.axes and not gathers(n.index)}
    return loads | {n for n in nodes if n.op == "const" and n.attr < _DOUBTFUL}


class _AttentionWriter(StageWriter):
    def __init__(self, kernel: AttentionKernel) -> None:
        super().__init__(kernel)  # type: ignore[arg-type]
        self.attention, self.pointwise = kernel, kernel.pointwise
        self.batch = [*kernel.shared, *kernel.members]
        self.row, (self.column, self.depth), self.width = kernel.outer[-1], kernel.serial, kernel.inner[0]
        self.is_flash = kernel.anchor.symbol in FLASH.values()
        halves = {node.attr for node in kernel.nodes if node.op == "to_half"}
        self.bound = 2.0 ** (15 if torch.float16 in halves else 24)  # on dot products, for `_survey`

    def function(self) -> Rendered:
        kernel, pointwise, index = self.attention, self.pointwise, self.index
        if pointwise.slope is None:
            score = self._stage("score", self.batch, [pointwise.score])
            weighed = pointwise.factor and make("mul", torch.float32, (kernel.dots, pointwise.factor))
            factor = self._stage("factor", self.batch, [weighed]) if weighed else "nullptr"
        else:
            score, factor = self._backward(pointwise.slope), "nullptr"
        # That loop adds up dot products in another order, and backward must find the very same scores.
        is_few = "PEAK" not in kernel.matrices and hint(self.row.extent) <= FEW_QUERIES
        survey, masks = ("nullptr", []) if is_few and isinstance(self.row.extent, int) else self._survey()
        axes = (self.row, self.column, self.depth, self.width)
        sizes = [count(kernel.shared), count(kernel.members), *(axis.extent for axis in axes)]
        fields = [
            f"slots, {index(kernel.multiplications)} < {_THREADED_PRODUCTS} ? 1 : threads",
            ", ".join(map(index, sizes)),
            f"{index(kernel.chain)}, {index(count(masks))}, {literal(self.bound, torch.float32)}",
            f"{str(kernel.safe).lower()}, {str(self.is_flash).lower()}",
            f"{self._locate(masks)}, {score}, {factor}, {survey}",
        ]
        lines = ["namespace at = tf::attention;", "const at::Problem problem = {"]
        lines += [*(f"  {text}," for text in fields), "  {", *map(self._matrix, _MATRICES), "}};"]
        lines += [
            f"if ({index(a.extent)} > {_LONGEST}) return 1;"
            for a in axes[:2]
            if not isinstance(a.extent, int)
        ]
        for store in pointwise.gradients:
            size = index(store.buffer.numel * store.buffer.dtype.itemsize)
            lines.append(f"__builtin_memset({self.names[store.buffer]}, 0, {size});")
        call = f"TF_MAIN_LOOP({_FORWARD if pointwise.slope is None else _BACKWARD})(problem)"
        if is_few:
            few = f"TF_MAIN_LOOP({_FORWARD_WITH_FEW})(problem)"
            call = few if isinstance(self.row.extent, int) else f"problem.queries <= at::FEW ? {few} : {call}"
        return self.rendered([*lines, f"return {call};"])

    def _matrix(self, name: str) -> str:
        x = self.attention.matrices.get(name)
        if x is None:
            return "    {},"
        strides = f"{self.index(x.row)}, {self.index(x.column)}"
        return f"    {{{self.names[x.buffer]}, at::{TYPES[x.buffer.dtype]}, {strides}}},  // {name}"

    # Stages

    @contextmanager
    def _lambda(self, name: str, parameters: str, result: str) -> Iterator[None]:
        start = len(self.lines)
        with self.block(f"auto {name} = [](const u64* slots, {parameters}) -> {result}"):
            yield
            self._unpack(start + 1)
        self.lines[-1] += ";"

    def _locate(self, masks: Sequence[Axis]) -> str:
        entry = Axis(count(self.batch))
        flat = Rewriter(flattening(self.batch, entry))
        starts: dict[str, Size] = {name: x.start for name, x in self.attention.matrices.items()}
        with self._lambda("locate", "i64 entry, i64* offsets", "void"):
            self.names[entry] = "entry"
            for name in (*_MATRICES, "MASK"):
                start = linear(masks) if name == "MASK" else starts.get(name, 0)
                self.line(f"offsets[tf::attention::{name}] = {self.index(flat.index(start))};")
        return "locate"

    def _expression(self, node: Node, args: list[str]) -> str:
        if node.op == "plane":
            return f"plane{node.attr}[column - left]"
        if node.op == "fact":
            return "tile.floor" if node.attr is None else f"tile.rows[(row - tile.top) * 3 + {node.attr}]"
        return super()._expression(node, args)

    def _plane_node(self, plane: int) -> Node:
        return make("plane", torch.float32, index=self.column.expr, attr=plane)

    def _stage(
        self,
        name: str,
        batch: Sequence[Axis],
        results: Sequence[Node],
        sums: Sequence[Store] = (),
        known: dict[Node, Node] | None = None,
    ) -> str:
        """A stage that leaves `results` in the tile's planes, and adds `sums` to their buffers."""
        entry = Axis(count(batch))
        row, column = (
            Axis(a.extent if isinstance(a.extent, int) else _LONGEST) for a in (self.row, self.column)
        )
        known = {self.attention.dots: self._plane_node(0), **(known or {})}
        filled, narrow = Rewriter({}, known), SmallIntegers()
        flat = Rewriter(flattening(batch, entry) | {self.row: row.expr, self.column: column.expr})
        results = [narrow.node(flat.node(filled.node(node))) for node in results]
        sums = [narrow.store(flat.store(filled.store(store))) for store in sums]
        varies = name != "survey" or row in results[0].axes
        with self._lambda(name, "const tf::attention::Tile& tile", "int"):
            self.names.update({entry: "entry", row: "row", column: "column"})
            self.vector = column
            self.line("const i64 entry = tile.batch, left = tile.left, right = tile.right;")
            self.line("int fault = 0;")
            with self.block(
                f"for (i64 row = tile.top; row < {'tile.bottom' if varies else 'tile.top + 1'}; ++row)"
            ):
                places = {}
                self.line("f32* const plane0 = tile.data + (row - tile.top) * tile.stride;")
                if len(results) > 1:
                    self.line("f32* const plane1 = plane0 + tile.plane;")
                for at, store in enumerate(sums):
                    self.line(f"alignas(64) {C_TYPES[store.value.dtype]} part{at}[tf::attention::SPAN];")
                    places[store] = f"part{at}"
                others = [
                    a for s, part in places.items() for a in assignments({s.value: f"{part}[column - left]"})
                ]
                for plane, node in enumerate(results):
                    others += assignments({node: f"plane{plane}[column - left]"})
                self.simd("left", "right", (), others)
                for store, part in places.items():
                    self._add(store, part, column)
            self.line("return fault;")
        return name

    def _add(self, store: Store, part: str, column: Axis) -> None:
        """Add a row, which is in the array `part`, to the places that `store` names."""
        step, buffer = step_along(store.offset, column), self.names[store.buffer]
        self.hoist(gathers(store.offset), [column])
        if step == 0:
            self.line(f"{buffer}[{self.index(store.offset)}] += tf::tile_sum({part}, right - left);")
            return
        if isinstance(step, int):
            self.line("#pragma omp simd")
        with self.block("for (i64 column = left; column < right; ++column)"):
            self.line(f"{buffer}[{self.index(store.offset)}] += {part}[column - left];")

    def _backward(self, slope: Node) -> str:
        def apply(op: str, *args: Node) -> Node:
            return make(op, torch.float32, args)

        pointwise = self.pointwise
        peak, scale, mean, floor = (
            make("fact", torch.float32, index=position(self.row), attr=at) for at in (0, 1, 2, None)
        )
        score = Rewriter({}, {self.attention.dots: self._plane_node(0)}).node(pointwise.score)
        weight = apply("exp_above", apply("sub", score, peak), floor)
        weight = weight if self.is_flash else apply("mul", weight, scale)
        weighed, arriving = weight, self._plane_node(1)
        if pointwise.factor is not None:
            weighed, arriving = (apply("mul", x, pointwise.factor) for x in (weighed, arriving))
        known = {self.attention.cotangent: apply("mul", weight, apply("sub", arriving, mean))}
        return self._stage("gradients", self.batch, [weighed, slope], pointwise.gradients, known)

    def _survey(self) -> tuple[str, list[Axis]]:
        """The stage that finds which keys may be skipped, and the axes of the batch that decide it."""
        kernel, pointwise, infinity = self.attention, self.pointwise, number(math.inf)
        zero = number(0)
        given = {kernel.dots: (number(-self.bound), number(self.bound)), kernel.cotangent: (zero, zero)}
        intervals = Intervals(given)
        ceiling = _ceiling(pointwise.score, intervals, _masks(kernel))
        # A key without weight must add nothing to any result.
        silent = [pointwise.slope, *(_unconverted(store.value) for store in pointwise.gradients)]
        conditions = [intervals.is_zero(node) for node in silent if node is not None]
        if pointwise.factor is not None:
            conditions.append(
                intervals.is_zero(make("mul", torch.float32, (kernel.cotangent, pointwise.factor)))
            )
        for condition in conditions:
            ceiling = make("where", torch.float32, (condition, ceiling, infinity))
        if ceiling.op == "const":
            return "nullptr", []
        # A bad index is a fault wherever it is.
        for check in (node for node in kernel.nodes if node.op == "check" and pointwise.slope is None):
            if intervals.varies(check):
                return "nullptr", []
            ceiling = make("check", torch.float32, (ceiling, check.args[1]))
        highest = self._plane_node(0)
        ceiling = make(
            "where", torch.float32, (make("eq", torch.bool, (ceiling, ceiling)), ceiling, infinity)
        )
        raised = make("where", torch.float32, (make("lt", torch.bool, (highest, ceiling)), ceiling, highest))
        masks = [axis for axis in self.batch if axis in ceiling.axes]
        return self._stage("survey", masks, [raised]), masks


def _unconverted(node: Node) -> Node:
    return node.args[0] if node.op == "convert" and node.dtype == torch.float64 else node
