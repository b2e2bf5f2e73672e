"""Traces as Python source."""

import builtins
import hashlib
import keyword
import linecache
import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch

from .expr import Expr
from .trace import Body, Float, Op, Symbol, TensorType, Trace, Value

_IMPORTS = {
    "torch": "import torch",
    "aten": "aten = torch.ops.aten",
    "bounds_checks": "from tracefuse.transforms.passes import bounds_checks",
    **{
        name: f"from tracefuse.tracer import {name}"
        for name in ("composites", "control_flow", "indexing", "prims", "recurrence", "torch_calls")
    },
}
_printed: WeakValueDictionary[int, Trace] = WeakValueDictionary()
_LITERALS = (bool, int, str, type(None), type(...), Expr)
_TORCH_NAMES = (torch.dtype, torch.layout, torch.memory_format)


def is_printable(item: Any) -> bool:
    if type(item) in (tuple, list):
        return all(map(is_printable, item))
    return type(item) in (*_LITERALS, *_TORCH_NAMES, float, complex, slice, torch.device, Value, Float)


def type_text(type: TensorType) -> str:
    """Such as `f32[4, 8]`, with the device unless it is the CPU and strides unless contiguous."""
    dtype = str(type.dtype).removeprefix("torch.")
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        dtype = dtype.replace(long, short)
    text = f"{dtype}{list(type.shape)}"
    if not type.is_contiguous:
        text += f" strides {list(type.strides)}"
    return text if type.device.type == "cpu" else f"{type.device} {text}"


def identifier(text: str) -> str:
    """A plain ASCII name made from the user's text, which can then be nothing but a name."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")[-60:]
    return name if name[:1].isalpha() and not keyword.iskeyword(name) else f"v_{name}"


class Printer:
    """Names a trace's values and writes its ops. What has no literal form goes into `bound`.

    `standalone` text is for another process, so it spells out the constants that would be bound.
    """

    def __init__(self, trace: Trace, standalone: bool = False) -> None:
        self.trace, self.standalone = trace, standalone
        self.bound: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        self._taken = {
            "bound",
            "inputs",
            *_IMPORTS,
            *vars(builtins),
            *(scalar.name for scalar in trace.scalars),
        }
        self._counts: dict[str, int] = {}
        self._modules = {"torch"}

    def _name(self, key: Any, wish: str) -> str:
        if key not in self._names:
            stem = name = identifier(wish or "t")
            while name in self._taken or name == "t":
                self._counts[stem] = self._counts.get(stem, -1) + 1
                name = f"{stem}{'' if stem == 't' else '_'}{self._counts[stem]}"
            self._taken.add(name)
            self._names[key] = name
        return self._names[key]

    def _bind(self, item: Any, wish: str) -> str:
        name = self._name(id(item), wish)
        self.bound[name] = item
        return name

    def text(self, item: Any) -> str:
        kind = type(item)
        if kind is Value:
            return self._name(item, item.name)
        if kind is Body:  # it is defined just before its use, so the next may have the same name
            return self._name((Body, item.name), item.name)
        if kind is Float:
            return item.name
        if kind in (tuple, list):
            inner = ", ".join(map(self.text, item))
            return f"[{inner}]" if kind is list else f"({inner}{',' if len(item) == 1 else ''})"
        if kind is float:
            return repr(item) if math.isfinite(item) else f"float('{item}')"
        if kind is complex:
            return f"complex{self.text((item.real, item.imag))}"
        if kind is slice:
            return f"slice{self.text((item.start, item.stop, item.step))}"
        if kind is torch.device:
            return f"torch.device('{item}')"
        if self.standalone and kind is Trace:
            return "None"  # a custom backward, which running the trace does not use
        if self.standalone and kind is torch.Tensor:
            data = f"torch.tensor({self.text(item.flatten().tolist())}, dtype={item.dtype})"
            return f"{data}.reshape({list(item.shape)}).to({self.text(item.device)})"
        return repr(item) if kind in _LITERALS + _TORCH_NAMES else self._bind(item, kind.__name__.lower())

    def _call(self, op: Op) -> str:
        arguments = [*map(self.text, op.args), *(self._keyword(*item) for item in op.kwargs.items())]
        return f"{self._callee(op.symbol)}({', '.join(arguments)})"

    def _callee(self, symbol: Symbol) -> str:
        module, dot, _ = symbol.name.partition(".")
        if dot:
            self._modules.add(module)
            return symbol.name
        run: Any = symbol.run
        if not (self.standalone and hasattr(run, "slots")):
            return self._bind(run, symbol.name)
        self._modules.add("torch_calls")
        return f"torch_calls.on_copies(torch.ops.{run.operator}, {run.slots})"

    def _keyword(self, key: str, item: Any) -> str:
        plain = key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
        return f"{key}={self.text(item)}" if plain else f"**{{{key!a}: {self.text(item)}}}"

    def _target(self, result: Any) -> str:
        if isinstance(result, tuple | list):
            return f"({', '.join(map(self._target, result))}{',' if len(result) == 1 else ''})"
        return self.text(result) if isinstance(result, Value) else "_"

    def _lines(self, op: Op, depth: int) -> Iterator[str]:
        if op.symbol.name == "del":
            yield f"del {', '.join(map(self.text, op.args))}"
            return
        for body in op.bodies:
            yield from self._function(body, depth)
        call = self._call(op)
        notes = [type_text(value.type) for value in op.outputs] + ([str(op.line)] if op.line else [])
        comment = "  # " + ascii(", ".join(notes))[1:-1] if notes else ""
        yield f"{self._target(op.result)} = {call}{comment}" if op.outputs else call + comment
        depth += op.symbol.is_group
        for child in op.children if depth else ():
            yield from (f"#   {line.removeprefix('# ')}" for line in self._lines(child, depth - 1))

    def continued(self, trace: Trace) -> "Printer":
        """Turn to a later stage of the same program, in which the values seen so far keep their names."""
        self._names[trace], self.trace = self._name(self.trace, self.trace.name), trace
        return self

    def definition(self, depth: int = 0) -> list[str]:
        """The lines of the function, without the imports that it needs."""
        return self._function(self.trace, depth)

    def _function(self, trace: Trace, depth: int) -> list[str]:
        name = self._name(trace, trace.name) if trace is self.trace else self.text(trace)
        parameters = [f'{self.text(value)}: "{type_text(value.type)}"' for value in trace.inputs]
        body = []
        if trace.boxed:
            parameters, body = ["inputs: list"], [f"{self._target(trace.inputs)} = inputs", "inputs.clear()"]
        if trace is self.trace:  # a body reads them from the function around it
            parameters += [f"{s.name}: {'float' if isinstance(s, Float) else 'int'}" for s in trace.scalars]
        signature = ", ".join(parameters)
        if len(signature) > 90:
            signature = "".join(f"\n    {parameter}," for parameter in parameters) + "\n"
        body += [line for op in trace.ops for line in self._lines(op, depth)]
        body.append(f"return {self.text(trace.outputs)}")
        return [*f"def {name}({signature}):".split("\n"), *(f"    {line}" for line in body)]

    def source(self, depth: int = 0) -> str:
        trace, definition = self.trace, self.definition(depth)
        header = [f"# {self._names[trace]}, after {trace.stage!a}"]
        header += [line for module, line in _IMPORTS.items() if module in self._modules]
        if self.bound:
            _printed[id(trace)] = trace
            header += ["from tracefuse.tracer.printing import bound", f"globals().update(bound({id(trace)}))"]
        return "\n".join([*header, "", *definition, ""])

    def function(self) -> Callable[..., Any]:
        return define(self.source(), self._names[self.trace], {})


def bound(key: int) -> dict[str, Any]:
    """The kernels and other objects that a printed trace uses. They live as long as the trace."""
    printer = Printer(_printed[key])
    printer.source()
    return printer.bound


def define(source: str, name: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """Run generated `source` and return its function `name`. Tracebacks show its lines."""
    file = f"<tracefuse {name} {hashlib.sha1(source.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]
