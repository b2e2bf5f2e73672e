"""The loop IR as text: a kernel's buffers, its loops, and a line for each node and store.

Indices count elements in memory. The lines say what is computed at each point of the loops; a renderer
decides in which loop, and in which pass over a row, each is placed. A load that ends in `if t` is made only
where `t` holds, and a store with `sum=` is a scatter. On CUDA the last `inner` loop is one thread's vector.
"""

from collections.abc import Iterable

from tracefuse.tracer.expr import Atom, Quotient
from tracefuse.tracer.printing import type_text
from tracefuse.tracer.trace import Value

from .loops import Kernel, Node
from .writer import C_TYPES, Writer, grouped


class LoopPrinter(Writer):
    """Buffers and scalars have the names that they have in the generated source."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.names.update({axis: self.fresh("i") for axis in kernel.axes})

    def text(self) -> str:
        kernel = self.kernel
        head = [f"{kernel.family}({self._typed(kernel.reads)}) -> {self._typed(kernel.writes)}"]
        for role, axes in (("parallel", kernel.outer), ("serial", kernel.serial), ("inner", kernel.inner)):
            head += [f"for {self.names[axis]} < {self.index(axis.extent)}, {role}" for axis in axes]
        if kernel.limit:
            head.append(f"while {self.names[kernel.limit[0]]} < {self.index(kernel.limit[1])}")
        for store in kernel.stores:
            value, offset = self.value(store.value), self.index(store.offset)
            self.line(f"{self.names[store.buffer]}[{offset}] {store.combine or ''}= {value}")
        return "\n".join([*head, *self.lines])

    def _typed(self, buffers: Iterable[Value]) -> str:
        return ", ".join(f"{self.names[x]}: {type_text(x.type)}" for x in buffers)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Quotient):
            return f"({grouped(self.index(atom.dividend))} // {grouped(self.index(atom.divisor))})"
        return super()._atom(atom)

    def _define(self, node: Node) -> None:
        if node.op == "const":
            self.names[node] = repr(node.attr)
            return
        text, self.names[node] = self._expression(node, [self.names[x] for x in node.args]), self.fresh("t")
        self.line(f"{self.names[node]}: {C_TYPES[node.dtype]} = {text}")

    def _expression(self, node: Node, args: list[str]) -> str:
        if node.op == "load":
            return " if ".join([f"{self.names[node.attr]}[{self.index(node.index)}]", *args])
        if node.op in ("size", "holds", "float"):
            return super()._expression(node, args)
        if node.op == "accumulator":
            return f"{node.attr.symbol.name}[{self.index(node.index)}]"
        if node.is_fold:
            over = ", ".join(self.names[axis] for axis in node.attr.over)
            return f"{node.op} {node.attr.combine}({args[0]}) over {over}"
        if node.op in ("clamp", "to_half"):
            args.append(str(node.attr or self.index(node.index)))
        return f"{node.op}({', '.join(args)})"
