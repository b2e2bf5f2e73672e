"""Thunder picks the regions. Each becomes the torch calls that Thunder would make, under `jit`.

A region is a run of pointwise ops, reductions, views, gathers and scatters. Products, convolutions,
attention, writes, random numbers, collectives, DTensors and opaque ops go to the executors later in the list.
Thunder's rematerialization computes cheap values again in backward, unless the program writes in place.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import thunder
from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.devices import to_torch_device
from thunder.core.proxies import Proxy, TensorProxy, unvariableify
from thunder.core.rematerialization import rematerialize
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace, tracectx
from thunder.core.transform_common import dce
from thunder.core.utils import producers_and_consumers
from thunder.executors.data_dependent_partition import fuse_bound_symbols
from thunder.executors.passes import transform_for_execution, update_fusion_call_ctx
from thunder.executors.utils import Region
from thunder.extend import FusionExecutor, get_always_executors, register_executor

from tracefuse import __version__
from tracefuse.compile import jit
from tracefuse.executors import Executor, resolve

from .shim import lookasides

_TAGS, _IDS = prims.OpTags, prims.PrimIDs
# Left to the executors after this one: library calls, writes, random numbers, and reads by the host.
_FOREIGN_TAGS = {_TAGS.MATMUL_OP, _TAGS.IN_PLACE, _TAGS.RANDOM_OP, _TAGS.DEVICE_SYNC_OP, _TAGS.DONT_DCE}
_FOREIGN_NAMES = """MATMUL LINEAR _GROUPED_MM CONVOLUTION COPY_ UPDATE_ALIASES DEVICE_PUT EMPTY
    GET_GRAD PUT_GRAD UNIFORM UNIFORM_PHILOX RANDINT RANDN MULTINOMIAL GET_AND_UPDATE_RNG_STATE EXOGENOUS_LIKE
    NUMPY_ARRAY_TO_TORCH_TENSOR TENSOR_FROM_SEQUENCE SINK"""
_FUSIBLE: set[Any] = {
    id for id in _IDS if id.name not in _FOREIGN_NAMES.split() and not id.name.startswith("UNPACK")
}
_FUSIBLE |= {"nll_loss_backward", "log_softmax_backward"}
_VIEWS = {_IDS[name] for name in "BROADCAST_IN_DIM RESHAPE SHALLOW_COPY SLICE SQUEEZE TRANSPOSE VIEW".split()}


def _nested(calls: Iterable[Any]) -> Iterator[BoundSymbol]:
    for call in calls:
        yield call
        yield from _nested(call.subsymbols)


def _tags(call: BoundSymbol) -> set[Any]:
    return set(call.sym.tags or ())


class TracefuseExecutor(FusionExecutor):
    _lookasides = property(lambda _: lookasides(), lambda _, empty: None)  # read by each `thunder.jit`

    def __init__(self, executors: Iterable[str | Executor] | None, options: dict[str, Any]) -> None:
        self._executors = resolve(executors)
        self._jit = jit(executors=self._executors, **options)
        chosen = [] if executors is None else [executor.name for executor in self._executors[:-1]]
        super().__init__("-".join(["tracefuse", *chosen]), version=__version__)
        register_executor(self)

    def regions(self, compiled: Any) -> list[Any]:
        """The functions in the last call of what `thunder.jit` returned, for `explain` and its kin."""
        traces: list[Any] = [
            *thunder.last_traces(compiled)[-1:],
            *thunder.last_backward_traces(compiled)[-1:],
        ]
        calls = (call for trace in traces for call in trace.bound_symbols if call.sym.executor is self)
        return [call._call_ctx[call.sym.name] for call in calls]

    def can_fuse(self, call: BoundSymbol) -> bool:
        """Whether it is a pure function of plain tensors, made of primitives that are bound by memory."""
        if call.sym.is_fusion or _tags(call) & _FOREIGN_TAGS:
            return False
        if call.sym.executor is not None and call.sym.executor not in get_always_executors():
            return False  # an executor before this one has claimed it
        results = [x for x in call.flat_proxy_outs if isinstance(x, TensorProxy)]
        tensors = [*results, *(x for x in call.flat_proxy_args if isinstance(x, TensorProxy))]
        if not results or any(type(x) is not TensorProxy for x in tensors):
            return False
        device: Any = to_torch_device(results[0].device)
        if not any(executor.runs_on(device) for executor in self._executors[:-1] or self._executors):
            return False
        if call.subsymbols:
            return all(self.can_fuse(part) or _is_bookkeeping(part) for part in call.subsymbols)
        return call.sym.id in _FUSIBLE

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        def is_fusible(node: Any) -> bool:
            return len(node.group_bsyms) > 1 or self.can_fuse(node.group_bsyms[0])

        producers, consumers = producers_and_consumers(trace)
        fused, numbers = from_trace(trace), itertools.count()
        for group in fuse_bound_symbols(trace, lambda a, b: is_fusible(a) and is_fusible(b)):
            if self.can_fuse(group[0]) and not _only_takes_views(group):
                group = [self.fuse(Region(producers, consumers, group), next(numbers))]
            fused.bound_symbols += group
        # What is computed again must not read a tensor that has been written since.
        if not any(
            call.sym.name == "copy_" or _TAGS.IN_PLACE in _tags(call) for call in _nested(trace.bound_symbols)
        ):
            fused = update_fusion_call_ctx(dce(rematerialize(fused)))
        fused.set_provenance(TraceProvenance(f"Fusion by {self.name}"))
        return fused

    def fuse(self, region: Any, fusion_counter: int) -> BoundSymbol:
        name, calls = f"Tracefuse{fusion_counter}", list(region.bound_symbols)
        inputs, outputs = ([unvariableify(x) for x in side] for side in (region.inputs, region.outputs))
        compiled = self._jit(_in_torch(name, calls, inputs, outputs))
        return self.register_temporary_operation(name, compiled, inputs=inputs, outputs=outputs, bsyms=calls)


def _is_bookkeeping(call: BoundSymbol) -> bool:
    """Whether it makes no tensor: it asks for a shape, computes with sizes, or hands back its argument."""
    given = {x.name for x in call.flat_proxy_args}
    makes = any(isinstance(x, TensorProxy) and x.name not in given for x in call.flat_proxy_outs)
    return not makes and not any(_tags(part) & _FOREIGN_TAGS for part in _nested([call]))


def _only_takes_views(calls: list[BoundSymbol]) -> bool:
    return all(call.subsymbols or call.sym.id in _VIEWS or _is_bookkeeping(call) for call in _nested(calls))


def _in_torch(
    name: str, calls: list[BoundSymbol], inputs: list[Proxy], outputs: list[Proxy]
) -> Callable[..., Any]:
    """The region as Thunder's torch executor would run it."""
    trace: Any = TraceCtx(None)
    trace.args, trace.kwargs = inputs, {}
    trace.names = {x.name for x in (*inputs, *(x for call in _nested(calls) for x in call.flat_proxy_outs))}
    with tracectx(trace):
        for x in inputs:
            prims.unpack_trivial(x, name=x.name)
    trace.bound_symbols += [*calls, prims.python_return.bind(outputs, output=None)]
    trace._siginfo = SigInfo(name)
    trace._siginfo.args = [(x.name, None) for x in inputs]
    return transform_for_execution(trace, get_always_executors()).python_callable(include_decorators=False)
