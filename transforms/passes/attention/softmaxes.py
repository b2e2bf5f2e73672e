"""Finds softmaxes that are spelled out, or whose rows have had their maximum taken off first."""

from collections.abc import Container

from tracefuse.tracer import composites, prims
from tracefuse.tracer.analysis import Producers
from tracefuse.tracer.layout import replaced
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Op, Symbol, Value


class Softmaxes:
    """It does not look through `visible` values, whose gradients the caller may ask for."""

    def __init__(self, producer: Producers, visible: Container[Value]) -> None:
        self.producer, self.visible = producer, visible

    def simplified(self, op: Op) -> Op:
        """`op`, as a plain softmax if it comes to one. That is only for matching: it has no children."""
        if op.symbol is composites.softmax:
            x, dim = self._unshifted(op.args[0], op.args[1]), op.args[1]
        elif op.symbol is prims.div and (exponent := self._arguments(op.args[0], prims.exp)):
            dims = range(op.result.rank)
            dim = next((d for d in dims if self._is_reduction(op.args[1], op.args[0], prims.sum, d)), None)
            x = None if dim is None else self._unshifted(exponent[0], dim)
        else:
            return op
        return op if x is None else Op(composites.softmax, (x, dim, False), {}, op.result, op.line)

    def _maker(self, x: object) -> Op | None:
        return self.producer.get(x) if isinstance(x, Value) and x not in self.visible else None

    def _arguments(self, x: object, symbol: Symbol) -> tuple[Value, ...]:
        op = self._maker(x)
        return op.args if op is not None and op.symbol is symbol else ()

    def _unshifted(self, shifted: Value, dim: int) -> Value | None:
        x, peaks = self._arguments(shifted, prims.sub) or (None, None)
        return x if isinstance(x, Value) and self._is_reduction(peaks, x, prims.amax, dim) else None

    def _is_reduction(self, spread: object, x: Value, symbol: Symbol, dim: int) -> bool:
        """Whether `spread` is `x`, reduced over `dim` and broadcast back."""
        (kept, *_), reshaping = self._arguments(spread, prims.broadcast) or (None,), (prims.reshape,)
        if kept is None or kept.shape != replaced(x.shape, dim, 1):
            return False
        # No result depends on the maximum, so it makes no difference whether a gradient goes through it.
        passing = (*reshaping, prims.stop_gradient) if symbol is prims.amax else reshaping
        while (op := self._maker(kept)) is not None and op.symbol in passing:
            kept = op.args[0]
        if op is None or not op.inputs:
            return False
        source = (self._arguments(op.args[0], prims.stop_gradient) if symbol is prims.amax else ()) or op.args
        if symbol is prims.amax and op.symbol.run is aten.max.dim and kept is op.outputs[0]:
            return source[0] is x and op.args[1] % x.rank == dim
        return op.symbol is symbol and source[0] is x and op.args[1] == (dim,)
