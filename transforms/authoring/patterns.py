"""Rewrites whose pattern and replacement are ordinary torch code.

The pattern's calls are first lined up with the trace's by name alone, which proposes its arguments. Then the
pattern is recorded on those, and it matches only if it comes to the very same primitives.
"""

import inspect
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from tracefuse.tracer import prims
from tracefuse.tracer.analysis import producers
from tracefuse.tracer.record.symbolic import active_symbols
from tracefuse.tracer.rewrite import everywhere, needed_ops, rewrite
from tracefuse.tracer.trace import (
    Op,
    Trace,
    Value,
    flatten,
    leaves,
    map_leaves,
    signature,
    substituted,
)
from tracefuse.tracer.traits import has_effect
from tracefuse.transforms.interface import Transform, name_of

from .aliases import arguments_for, calls, detached, holds, is_torch_function, plain_name
from .editing import fitted
from .emitting import call, record

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "to_copy"}
_MAY_DO_NOTHING = {"to", "contiguous", "dropout"}
_SYNONYMS = {
    **dict.fromkeys(_CASTS, "to"),
    **{f"r{name}": name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    **{"square": "pow", "reshape": "view", "and_": "and", "or_": "or"},
}
_COMMUTATIVE = (prims.add, prims.mul, prims.maximum, prims.minimum, prims.eq, prims.ne)

Binding = dict[fx.Node, Any]  # for a parameter its argument, for a call the op that it is lined up with


class replace(Transform):
    """Compute `replacement` wherever the program computes `pattern`, and `when` holds of its arguments.

    The pattern is a torch function, or a function of tensors and numbers that returns one tensor.
    `matches` counts the places that have been replaced, in all recordings.

    The pattern may not branch. It matches in any spelling: methods or functions, keywords or positions,
    either order of a sum or product, and casts that do nothing. It does not regroup `(a * b) * c`, nor look
    inside a torch function such as `F.multi_head_attention_forward`.

    `when` gets fake tensors, and what it asks of a size that varies is guarded. The replacement must give the
    same shape and dtype. It may use `detach` and `autograd.Function`s, but not change an argument in place. A
    tensor that it closes over is a constant, which cannot be trained.
    """

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        when: Callable[..., Any] | None = None,
    ) -> None:
        if not (callable(pattern) and callable(replacement)):
            raise TypeError("replace takes a pattern and a replacement, which are both functions")
        self.pattern, self.replacement, self.when = pattern, replacement, when
        self.__name__ = f"replace({name_of(pattern)})"
        self.matches = 0
        self.spans_calls = not is_torch_function(pattern)
        if self.spans_calls:
            _outline(pattern)

    def __call__(self, trace: Trace) -> Trace:
        return everywhere(self._replace_groups if self.spans_calls else self._replace_calls, trace)

    def _replace_calls(self, trace: Trace) -> Trace:
        outermost = {(op.symbol, op.outputs) for op in trace.ops}

        def rule(op: Op) -> Any:
            if not calls(op, self.pattern, operators=(op.symbol, op.outputs) in outermost):
                return None
            arguments = arguments_for(self.replacement, op)
            if arguments is None:
                written = ", ".join([*map(repr, op.args), *(f"{key}={x!r}" for key, x in op.kwargs.items())])
                raise TypeError(f"{name_of(self.replacement)} cannot take ({written}), at {op.line}")
            if not holds(self.when, *arguments):
                return None
            stopped = detached([op], op.inputs, op.outputs)
            if stopped is None:
                raise TypeError(f"{op.symbol} reads one tensor with and without its gradient, at {op.line}")
            return fitted(self._emit(*arguments, stopped), op)

        return rewrite(trace, "edit", rule, descend=True)

    def _emit(self, args: Any, kwargs: Any, stopped: Sequence[Value]) -> Any:
        self.matches += 1
        args, kwargs = substituted((args, kwargs), {x: prims.stop_gradient(x) for x in stopped})
        return call(self.replacement, *args, **kwargs)

    def _replace_groups(self, trace: Trace) -> Trace:
        matcher = _Matcher(self.pattern, trace)
        replaced: set[Op] = set()

        def rule(op: Op) -> Any:
            original = matcher.producer.get(op.outputs[0]) if op.outputs else None
            for args, group in matcher.matches(original) if original else ():
                stopped = detached(group, leaves(args, Value), op.outputs)
                if stopped is not None and replaced.isdisjoint(group) and holds(self.when, args, {}):
                    replaced.update(group if any(map(has_effect, group)) else group[-1:])
                    return fitted(self._emit(args, {}, stopped), op)
            return None

        result = rewrite(trace, "replace", rule)
        # What only the replaced ops needed goes too, even if it draws random numbers.
        gone = {op.outputs for op in replaced}
        kept = needed_ops((op for op in result.ops if op.outputs not in gone), result.outputs)
        return result.after("replace", kept) if replaced else trace


class _Proxy(fx.Proxy):
    def __float__(self) -> float:
        return 1.0  # as in `math.sqrt(x.shape[-1])`; an outline's constants do not matter


class _Tracer(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def _outline(pattern: Callable[..., Any]) -> tuple[list[fx.Node], fx.Node]:
    """The pattern's parameters, and the call that gives its result."""
    graph = fx.Graph()
    tracer = _Tracer(graph)
    parameters = [graph.placeholder(name) for name in inspect.signature(pattern).parameters]
    try:
        result = pattern(*(tracer.proxy(node) for node in parameters))
    except Exception as error:
        message = f"the pattern {name_of(pattern)} must be torch calls on its parameters, without branches"
        raise TypeError(f"{message} ({type(error).__name__}: {error})") from error
    if not isinstance(result, fx.Proxy) or result.node in parameters:
        raise TypeError(f"the pattern {name_of(pattern)} must compute and return one tensor")
    if unused := [node.name for node in parameters if not node.users]:
        raise TypeError(f"the pattern {name_of(pattern)} does not use its parameter {unused[0]}")
    return parameters, result.node


def _loose_name(name: str) -> str:
    name = plain_name(name).replace("truediv", "div")
    return _SYNONYMS.get(name, name)


def _name(node: fx.Node) -> str:
    target: Any = node.args[1] if node.target is getattr else node.target
    return _loose_name(target if isinstance(target, str) else target.__name__.partition(".")[0])


def _operands(tree: Any) -> Iterator[Any]:
    """Each argument, and the items of those that are lists."""
    for item in tree.values() if isinstance(tree, dict) else tree:
        yield item
        if isinstance(item, tuple | list):
            yield from _operands(item)


class _Matcher:
    def __init__(self, pattern: Callable[..., Any], trace: Trace) -> None:
        self.pattern, self.trace = pattern, trace
        self.parameters, self.root = _outline(pattern)
        self.producer = producers(trace.ops)
        self.position = {op: position for position, op in enumerate(trace.ops)}

    def matches(self, op: Op) -> Iterator[tuple[tuple[Any, ...], list[Op]]]:
        """The arguments for which the pattern computes the result of `op`, and the ops that do so now."""
        for binding in self._line_up(self.root, op.result, {}) if isinstance(op.result, Value) else ():
            group = sorted({x for x in binding.values() if isinstance(x, Op)}, key=self.position.__getitem__)
            args = tuple(binding.get(node) for node in self.parameters)
            if op in group and self._is_same(args, group, op.result) and not self._shares_a_draw(group):
                yield args, group

    def _line_up(self, node: fx.Node, item: Any, binding: Binding) -> Iterator[Binding]:
        """Each way for `node` to stand for `item`."""
        if node.op == "placeholder":
            if node not in binding or _key(binding[node], {}) == _key(item, {}):
                yield binding | {node: item}
            return
        if not isinstance(item, Value):  # such as `x.shape[-1]`, which recording the pattern will check
            yield binding
            return
        op, name = self.producer.get(item), _name(node)
        if node in binding:
            yield from [binding] if binding[node] is op else []
            return
        if op is not None and node.target is operator.getitem and not isinstance(op.result, Value):
            yield from self._line_up(node.args[0], item, binding)  # type: ignore[arg-type]
        elif op is not None and name == _loose_name(op.symbol.name):
            wanted = list(leaves((node.args, node.kwargs), fx.Node))
            offered = (
                [op.args[0], item.dtype] if name == "to" else [*_operands(op.args), *_operands(op.kwargs)]
            )
            yield from self._assign(wanted, offered, binding | {node: op})
        if name in _MAY_DO_NOTHING and isinstance(node.args[0], fx.Node):
            for found in self._line_up(node.args[0], item, binding):
                yield from self._assign(
                    [x for x in node.args[1:] if x in self.parameters], [item.dtype], found
                )

    def _assign(self, wanted: list[Any], offered: list[Any], binding: Binding) -> Iterator[Binding]:
        """Each way to give the nodes some of the arguments, so that no tensor is left over."""
        if not wanted:
            yield from [] if any(isinstance(item, Value) for item in offered) else [binding]
            return
        for position, item in enumerate(offered):
            for found in self._line_up(wanted[0], item, binding):
                yield from self._assign(wanted[1:], offered[:position] + offered[position + 1 :], found)
        if wanted[0].op == "placeholder" or _name(wanted[0]) in ("dtype", "device"):  # the call leaves it out
            yield from self._assign(wanted[1:], offered, binding)

    def _is_same(self, args: tuple[Any, ...], group: list[Op], result: Value) -> bool:
        recorded, key = active_symbols().recorded, (self, signature(args))
        if key not in recorded:
            try:
                recorded[key] = record(self.pattern, args, {})
            except Exception:  # these are not its arguments
                recorded[key] = self.trace
        trace, given = recorded[key], list(leaves(args, Value))
        if trace is self.trace:
            return False
        numbers: dict[Hashable, int] = {}
        expected = _numbered(trace.ops, dict(zip(trace.inputs, given)), numbers)
        return expected.get(trace.outputs[0], ...) == _numbered(group, {}, numbers).get(result)

    def _shares_a_draw(self, group: list[Op]) -> bool:
        """Whether other ops read what the group draws. The replacement would draw again."""
        if not any(map(has_effect, group)):
            return False
        inner = {value for op in group[:-1] for value in op.outputs}
        outside = (value for op in self.trace.ops if op not in group for value in op.inputs)
        return not inner.isdisjoint(itertools.chain(outside, leaves(self.trace.outputs, Value)))


def _key(tree: Any, names: dict[Value, Any]) -> Any:
    def name(x: Any) -> tuple[Any, int]:
        x = x if isinstance(x, Tensor) else names.get(x, x)
        return type(x), x if isinstance(x, int) else id(x)

    return signature(map_leaves(tree, Value | Tensor, name))


def _numbered(ops: Iterable[Op], names: dict[Value, Any], numbers: dict[Hashable, int]) -> dict[Value, Any]:
    """A name for each value, which two values share if the same primitives compute them."""
    for op in flatten(ops):
        if op.symbol in (prims.stop_gradient, prims.copy):
            names[op.result] = names.get(op.args[0], op.args[0])
            continue
        args = _key((*op.args, op.kwargs), names)
        key = op.symbol, frozenset(args) if op.symbol in _COMMUTATIVE else args
        for position, value in enumerate(op.outputs):
            names[value] = numbers.setdefault((key, position), len(numbers))
    return names
