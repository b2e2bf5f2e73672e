"""The innermost loop of a C++ kernel, written so that the compiler vectorises it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tracefuse.executors.fusion.loops import Axis, Kernel, Node, Store, axes_of, gathers, ordered, span
from tracefuse.executors.fusion.writer import C_TYPES, Assignment, Texts, Writer, combined, is_small, roots_of
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Size
from tracefuse.tracer.trace import Value

from .lanes import for_vectors, step_along

_SHUFFLED_STEPS = (-1, 0, 1, 2, 3, 4, 8)
_PASS_NANS_ON = frozenset("const add sub mul div neg abs sqrt rsqrt where maximum minimum exp reduce".split())


class SimdWriter(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.slots = [*self.parameters(), ("i64", "threads")]
        self.kernel = kernel = self.vectorized(kernel)
        self.names.update({axis: self.fresh("i") for axis in kernel.axes})
        self.vector = kernel.inner[-1] if kernel.inner else None
        self.checks = " reduction(|:fault)" if any(node.op == "check" for node in kernel.nodes) else ""
        self._bfloats = {n for n in kernel.nodes if n.op == "to_half" and n.attr == torch.bfloat16}
        self._unfused = _alternating_products(kernel)
        self._places: dict[Node | Store, str] = {}  # elements that the open loop reaches in a special way
        self._staged: dict[Store, str] = {}
        self._pairs: dict[Any, Any] = {}  # its loads and stores that share a word, and the first of each two

    def vectorized(self, kernel: Kernel) -> Kernel:
        return for_vectors(kernel)

    # Expressions

    def fault_unless(self, condition: str) -> None:
        self.line(f"fault |= tf::select({condition}, 0, 1);")

    def _expression(self, node: Node, args: list[str]) -> str:
        if node in self._pairs:
            first = self._pairs[node]
            return f"tf::{'first' if node is first else 'second'}_bf16({self.load(first)})"
        if node in self._unfused:
            return f"tf::unfused({super()._expression(node, args)})"
        if node.op in ("maximum", "minimum") and _is_number(node.args[1]):  # a NaN then fails the test
            (x, bound), beyond = args, "<" if node.op == "maximum" else ">"
            return f"tf::select({x} {beyond} {bound}, {bound}, {x})"
        index = _range_checked(node)
        if index is not None and index in self.names:  # the comparison that also clamps it
            return f"u64({self.names[index]}) < u64({node.args[1].args[1].attr})"
        if not _is_small_position(node):
            return super()._expression(node, args)
        position = self._places.get(node) or f"i32({self.index(node.index)})"
        return f"{position} >= 0" if node.op == "holds" else position

    def rounding(self, verb: str, node: Node, dtype: torch.dtype) -> str:
        if dtype == torch.bfloat16 and all(map(_keeps_nans_short, ordered([node], self._bfloats))):
            return f"tf::{verb}_short_bf16({self.value(node)})"
        return super().rounding(verb, node, dtype)

    def load(self, node: Node) -> str:
        return self._places.get(node) or super().load(node)

    def element(self, node: Node) -> str:
        axes = [axis for axis in self.kernel.axes if axis in node.axes]
        step = step_along(node.index, axes[-1]) if node.args and axes else None
        text = super().element(node)
        return text if step in (None, -1, 0, 1) else f"tf::masked_strided({text})"

    def body(self, stores: Sequence[Store], others: Sequence[Assignment] = ()) -> None:
        for make, node in others:
            self.line(make(self.value(node)))
        # Every load comes before the first store, which may be over one of the inputs.
        values = {store: self._stored(store) for store in stores}
        seconds = {first: store for store, first in self._pairs.items() if store is not first}
        for store, value in values.items():
            place = self._places.get(store) or f"{self.names[store.buffer]}[{self.index(store.offset)}]"
            if store.combine and store.combine != "set":
                value = combined(store.combine, C_TYPES[store.value.dtype], place, value)
            if store in seconds:
                self.line(f"tf::store_pair({place}, {value}, {values[seconds[store]]});")
            elif store not in self._pairs:
                self.line(f"{place} = {value};")

    def _stored(self, store: Store) -> str:
        node, dtype = store.value, store.buffer.dtype
        if dtype == torch.float16 and store in self._staged:
            return self.value(node.args[0] if node.op == "to_half" and node.attr == dtype else node)
        return self.to_memory(node, dtype)

    # Loops

    def loop(
        self,
        axis: Axis,
        first: str,
        end: str,
        stores: Sequence[Store],
        others: Sequence[Assignment],
        kept: Texts,
        staged: dict[Store, str] | None = None,
    ) -> None:
        """One vector loop. The `staged` stores go to these places in arrays, which hold float16 unrounded."""
        pending, name = ordered(roots_of(stores, others), {*self.names, *kept}), self.names[axis]
        places: dict[Any, Any] = {
            n: self._place(axis, n.attr, n.index, *n.args) for n in pending if n.op == "load"
        }
        self._staged = staged or {}
        places |= {store: self._place(axis, store.buffer, store.offset) for store in stores} | self._staged
        whole = [n for n in pending if n.op == "load" and (not n.args or places[n])]
        self._pairs = _paired(axis, {(n.attr, n.args, n.index): n for n in whole})
        self._pairs |= _paired(axis, {(s.buffer, (), s.offset): s for s in stores if not s.combine})
        lane = self.fresh("lane")  # counts in 32 bits, so that positions need not be narrowed lane by lane
        positions = {
            n: f"i32({self.index(n.index - step * axis.expr)}) + {lane} * {step}"
            for n in filter(_is_small_position, pending)
            if isinstance(step := step_along(n.index, axis), int)
        }
        self._places, flags = places | positions, self._flags(pending)
        clauses = self.checks if any(node.op == "check" for node in pending) else ""
        if positions:
            self.line(f"i32 {lane} = {first};")
            clauses += f" linear({lane})"
        self.line(f"#pragma omp simd{clauses}")
        with self.block(f"for (i64 {name} = {first}; {name} < {end}; ++{name})"):
            self.names.update(kept | flags)
            self.body(stores, others)
            if positions:
                self.line(f"++{lane};")
        self._places, self._pairs, self._staged = {}, {}, {}

    def _place(self, axis: Axis, buffer: Value, index: Size, mask: Node | None = None) -> str | None:
        """The text of an element, where the plain one would keep GCC from vectorising; else None."""
        step = step_along(index, axis)
        if mask is None and (not isinstance(step, int) or step in _SHUFFLED_STEPS):
            return None
        along, rest = expr.partition(index, lambda monomial, _: axis in monomial)
        is_safe = mask is None or (mask in self.names and expr.is_within(along, span(buffer)))
        if axis in axes_of(rest) or not is_safe:
            return None
        within = self.index(along)
        if isinstance(step, int) and step not in _SHUFFLED_STEPS:  # GCC gathers only with an unknown step
            name = self.fresh("step")
            self.line(f"const i64 {name} = tf::opaque<i64>({step});")
            within = f"{self.names[axis]} * {name}"
        start = self.index(rest)
        if mask is not None:  # it is one for the whole loop, so read the buffer's start and do not branch
            name = self.fresh("from")
            self.line(f"const i64 {name} = tf::select<i64>({self.names[mask]}, {start}, 0);")
            start = name
        return f"{self.names[buffer]}[{start} + {within}]"

    def _flags(self, pending: list[Node]) -> Texts:
        """GCC vectorises a choice on a condition from outside the loop only if it is a comparison."""
        flags = {}
        for arg in (arg for node in pending if node.op != "load" for arg in node.args):
            if arg.dtype == torch.bool and arg.op != "const" and arg in self.names and arg not in flags:
                name = self.fresh("flag")
                self.line(f"const i32 {name} = tf::opaque<i32>({self.names[arg]});")
                flags[arg] = f"({name} != 0)"
        return flags


def _paired(axis: Axis, accesses: dict[tuple[Value, Any, Size], Any]) -> dict[Any, Any]:
    """Of accesses by buffer, mask and index, those to neighbouring bfloat16s, and the first of each two."""
    pairs: dict[Any, Any] = {}
    for (buffer, mask, index), first in accesses.items():
        second = accesses.get((buffer, mask, index + 1))
        fits = buffer.dtype == torch.bfloat16 and step_along(index, axis) == 2 and not gathers(index)
        if fits and second is not None and first not in pairs and second not in pairs:
            pairs |= {first: first, second: first}
    return pairs


def _alternating_products(kernel: Kernel) -> set[Node]:
    """The products in sums and differences, if neighbouring stores may put these side by side in a vector."""
    if len(kernel.stores) == len(kernel.writes):
        return set()
    sums = (node for node in kernel.nodes if node.op in ("add", "sub") and node.dtype.is_floating_point)
    return {term for node in sums for term in node.args if term.op == "mul"}


def _is_number(node: Node) -> bool:
    return node.op == "const" and node.dtype.is_floating_point and not math.isnan(node.attr)


def _range_checked(node: Node) -> Node | None:
    """The int64 `x` in `0 <= x & x < size`, after `SmallIntegers` has narrowed both comparisons."""
    if node.op != "bitwise_and" or [arg.op for arg in node.args] != ["le", "lt"]:
        return None
    (low, x), (same, size) = (arg.args for arg in node.args)
    is_range = low.op == size.op == "const" and low.attr == 0 <= size.attr
    return x.args[0] if is_range and x is same and x.op == "saturate" else None


def _is_small_position(node: Node) -> bool:
    return (node.op == "holds" or (node.op == "size" and node.dtype == torch.int32)) and is_small(node.index)


def _keeps_nans_short(node: Node) -> bool:
    """Whether a NaN from `node` fits bfloat16 if its operands' do. Rounding then need not test for it."""
    if node.op == "load":
        return node.attr.dtype == torch.bfloat16 or not node.dtype.is_floating_point
    return node.op in _PASS_NANS_ON or not node.dtype.is_floating_point
