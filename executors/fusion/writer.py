"""Writes the loop IR's expressions as C++. The CPU and CUDA renderers add the loops around them."""

import hashlib
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from tracefuse.tracer import expr
from tracefuse.tracer.expr import Atom, Quotient, Size, hint
from tracefuse.tracer.ops import FLOAT8
from tracefuse.tracer.trace import Float, Value

from .loops import Axis, Gathered, Kernel, Node, Store, axes_of, count, ordered
from .realize import COSTLY

C_TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float32: "f32",
    torch.float64: "f64",
    **dict.fromkeys(FLOAT8, "u8"),
}
_HALVES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_UNSIGNED = {torch.int32: "u32", torch.int64: "u64"}
NAME = "KERNEL_NAME"

Texts = dict[Node, str]
Assignment = tuple[Callable[[str], str], Node]  # makes a statement from the text of a value


@dataclass(frozen=True)
class Rendered:
    """A kernel as text. It takes the kernel's `reads`, `writes` and `scalars`, in this order."""

    kernel: Kernel
    name: str
    body: str
    bytes: int  # distinct bytes read and written; a second pass over memory counts again


def stored_type(dtype: torch.dtype) -> str:
    return "u8" if dtype == torch.bool else "u16" if dtype in _HALVES else C_TYPES[dtype]


def assignments(places: Texts) -> list[Assignment]:
    return [(f"{place} = {{}};".format, node) for node, place in places.items()]


def roots_of(stores: Sequence[Store], others: Sequence[Assignment]) -> list[Node]:
    return [*(root for store in stores for root in store.roots), *(node for _, node in others)]


def totals_in(entries: Texts) -> Texts:
    """The value of each reduction, from the text of its accumulator, which may be wider."""
    return {node: f"{C_TYPES[node.dtype]}({entry})" for node, entry in entries.items()}


def literal(number: float, dtype: torch.dtype) -> str:
    type = C_TYPES[dtype]
    if dtype == torch.bool:
        return "true" if number else "false"
    if dtype in FLOAT8:
        return f"tf::{_format(dtype)}::encode({literal(number, torch.float32)})"
    if not dtype.is_floating_point:
        return f"{type}({int(number)}{'ULL' if number == -(2**63) else ''})"
    if math.isnan(number):
        return f"tf::nan<{type}>()"
    if math.isinf(number):
        return f"({'-' if number < 0 else ''}tf::inf<{type}>())"
    text = f"{numpy.float32(number)!s}f" if dtype == torch.float32 else repr(float(number))
    return f"({text})" if text.startswith("-") else text


def identity(combine: str, dtype: torch.dtype) -> str:
    if combine in ("sum", "prod") or dtype == torch.bool:
        return literal(int(combine in ("prod", "amin")), dtype)
    if dtype.is_floating_point:
        return literal(-math.inf if combine == "amax" else math.inf, dtype)
    return literal(torch.iinfo(dtype).min if combine == "amax" else torch.iinfo(dtype).max, dtype)


def combined(combine: str, type: str, a: str, b: str) -> str:
    if combine in ("sum", "prod"):
        return f"{a} {'+' if combine == 'sum' else '*'} {b}"
    return f"tf::{'maximum' if combine == 'amax' else 'minimum'}<{type}>({a}, {b})"


def from_memory(text: str, dtype: torch.dtype) -> str:
    return f"tf::from_{_HALVES[dtype]}({text})" if dtype in _HALVES else text


class Writer:
    """Names each node once in the innermost open block, when it is first asked for."""

    index_type = "i64"

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.names: ChainMap[Any, str] = ChainMap()
        self._counts: dict[str, int] = {}
        self.names.update({buffer: self.fresh("in") for buffer in kernel.reads})
        self.names.update({buffer: self.fresh("out") for buffer in kernel.writes})
        self.names.update({s.reuses: self.names[s.buffer] for s in kernel.stores if s.reuses})
        self.names.update({s: self.fresh("f" if isinstance(s, Float) else "n") for s in kernel.scalars})

    def fresh(self, stem: str) -> str:
        self._counts[stem] = self._counts.get(stem, -1) + 1
        return f"{stem}{self._counts[stem]}"

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self.names.maps) + text)

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
        self.line("}")

    def parameters(self) -> list[tuple[str, str]]:
        """The type and name of each parameter."""
        kernel = self.kernel
        return [
            *((f"const {stored_type(buffer.dtype)}*", self.names[buffer]) for buffer in kernel.reads),
            *((f"{stored_type(buffer.dtype)}*", self.names[buffer]) for buffer in kernel.writes),
            *(("f64" if isinstance(s, Float) else "i64", self.names[s]) for s in kernel.scalars),
        ]

    def finish(self, signature: str) -> tuple[str, str]:
        """The kernel's name, which says what it does and is unique to its text, and that text."""
        text = "\n".join([f"{signature} {{", *self.lines, "}", ""])
        telling = [n.attr.combine if n.op in ("reduce", "scan") else n.op for n in self.kernel.nodes]
        rare = [op for op in telling if op in {*COSTLY, "sum", "prod", "amax", "amin", "sqrt", "rsqrt"}]
        common = [op for op in telling if op in ("add", "sub", "mul", "div", "where")]
        words = list(dict.fromkeys([*rare, *common]))[:3] or ["copy" if self.kernel.reads else "fill"]
        name = "_".join([self.kernel.family, *words, hashlib.sha256(text.encode()).hexdigest()[:10]])
        return name, text.replace(NAME, name)

    # Expressions

    def index(self, index: Size) -> str:
        return expr.render(index, self._atom)

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Quotient):
            return self.value(atom.node) if isinstance(atom, Gathered) else self.names[atom]
        dividend, divisor = self.index(atom.dividend), self.index(atom.divisor)
        if expr.is_nonnegative(atom.dividend):
            return f"({grouped(dividend)} / {grouped(divisor)})"
        return f"tf::floor_div<{self.index_type}>({dividend}, {divisor})"

    def value(self, root: Node) -> str:
        for node in ordered([root], self.names):
            self._define(node)
        return self.names[root]

    def hoist(self, roots: Iterable[Node], inside: Collection[Axis], later: Collection[Node] = ()) -> None:
        """Compute now all that `roots` need which does not vary with the axes `inside`.

        The nodes in `later` will be at hand inside the loop, so nothing is computed for them.
        """
        for node in ordered(roots, {*self.names, *later}):
            is_ready = all(operand in self.names for operand in node.operands)
            if is_ready and node.axes.isdisjoint(inside) and not node.is_fold:
                self._define(node)

    def _define(self, node: Node) -> None:
        if node.op == "const":
            self.names[node] = literal(node.attr, node.dtype)
        elif node.op == "check":
            self.fault_unless(self.names[node.args[1]])
            self.names[node] = self.names[node.args[0]]
        else:
            text = self._expression(node, [self.names[arg] for arg in node.args])
            self.names[node] = self.fresh("t")
            type = self.index_type if node.op == "clamp" else C_TYPES[node.dtype]
            self.line(f"const {type} {self.names[node]} = {text};")

    def _expression(self, node: Node, args: list[str]) -> str:
        op, type = node.op, C_TYPES[node.dtype]
        if op == "load":
            return from_memory(self.load(node), node.attr.dtype)
        if op == "float":
            return self.names[node.attr]
        if op in ("size", "holds"):
            return self.index(node.index) + (" >= 0" if op == "holds" else "")
        if op == "clamp":
            return f"tf::select<i64>(u64({args[0]}) < u64({self.index(node.index)}), {args[0]}, 0)"
        if op == "to_half":
            return self.rounding("round", node.args[0], node.attr)
        if op == "convert":
            return _conversion(args[0], node.args[0], node.dtype)
        if op in ("add", "sub", "mul", "neg") and node.dtype in _UNSIGNED:  # signed overflow must wrap
            args = [f"{_UNSIGNED[node.dtype]}({arg})" for arg in args]
        if op in _INFIX:
            symbol = {"+": "|", "*": "&"}.get(_INFIX[op], _INFIX[op]) if type == "bool" else _INFIX[op]
            return f"{args[0]} {symbol} {args[1]}"
        if op in ("neg", "bitwise_not"):
            return ("-" if op == "neg" else "!" if type == "bool" else "~") + args[0]
        return f"tf::{'select' if op == 'where' else op}({', '.join(args)})"

    def element(self, node: Node) -> str:
        return f"{self.names[node.attr]}[{self.index(node.index)}]"

    def load(self, node: Node) -> str:
        element, zero = self.element(node), f"{stored_type(node.attr.dtype)}(0)"
        return f"{self.names[node.args[0]]} ? {element} : {zero}" if node.args else element

    def to_memory(self, node: Node, dtype: torch.dtype) -> str:
        """The text of `node` as a buffer of `dtype` holds it."""
        if dtype not in _HALVES:
            return self.value(node)
        rounds = node.op == "to_half" and node.attr == dtype
        return self.rounding("to", node.args[0] if rounds and node not in self.names else node, dtype)

    def rounding(self, verb: str, node: Node, dtype: torch.dtype) -> str:
        """`node` rounded to a half type: as a float32 for the verb "round", as bits for "to"."""
        return f"tf::{verb}_{_HALVES[dtype]}({self.value(node)})"

    def fault_unless(self, condition: str) -> None:
        raise NotImplementedError


def is_small(index: Size, limit: int = 2**30) -> bool:
    return all(isinstance(end, int) and abs(end) < limit for end in expr.bounds(index))


def grouped(text: str) -> str:
    return f"({text})" if " " in text else text


def _format(float8: torch.dtype) -> str:
    """Its class in scalar.h."""
    return str(float8).removeprefix("torch.float8_").upper()


def _conversion(text: str, source: Node, dtype: torch.dtype) -> str:
    type = C_TYPES[dtype]
    if source.dtype in FLOAT8:
        return f"tf::{_format(source.dtype)}::decode({text})"
    if dtype in FLOAT8:
        return f"tf::{_format(dtype)}::encode({text})"
    if source.dtype == torch.bool:
        return f"tf::select<{type}>({text}, 1, 0)"
    if source.dtype.is_floating_point and not dtype.is_floating_point:
        return f"tf::to_int<{type}>({text})"
    if source.op == "size" and is_small(source.index, 2**31):
        text = f"i32({text})"  # vectorises where a 64-bit conversion does not
    return f"{text} != 0" if dtype == torch.bool else f"{type}({text})"


def bytes_touched(buffer: Value, index: Size) -> int:
    return hint(count(axes_of(index))) * buffer.dtype.itemsize


def bytes_moved(kernel: Kernel, passes: Mapping[Node, float] | None = None) -> int:
    """An estimate where loads are masked or gathered, else exact. `passes` counts repeated loads."""
    touched: dict[Value, int] = {}
    repeats: dict[Value, float] = {}
    accesses = [(n.attr, n.index, (passes or {}).get(n, 1)) for n in kernel.nodes if n.op == "load"]
    for buffer, index, times in (*accesses, *((s.buffer, s.offset, 1) for s in kernel.stores)):
        touched[buffer] = touched.get(buffer, 0) + bytes_touched(buffer, index)
        repeats[buffer] = max(repeats.get(buffer, 1), times)
    return sum(round(min(total, buffer.type.nbytes) * repeats[buffer]) for buffer, total in touched.items())
