"""Runs a function of tensors and scalars by replaying CUDA graphs of it, one for each set of scalars."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from tracefuse.tracer.reference import memory_of
from tracefuse.tracer.state.libraries import cuda_settings
from tracefuse.tracer.torch_private import _foreach_copy_

Recording = tuple[Callable[[], Any], Sequence[Tensor]]  # what replays a graph, and where its results appear

_MOST_MOVES = 3  # after that many, only parameters are trusted to stay where they are
_PAYING_REPLAYS = 16  # after fewer, the next recording waits twice as long for its inputs to settle
_MOST_SIZES = 1024  # that are remembered in case they come again
SIZED_BYTES = 2**30  # for all graphs of a function with scalars
_LEAST_BYTES = 2**25  # that a graph counts as: its pool takes memory in large segments


class Recorder(Protocol):
    def stream(self, device: torch.device) -> int | None: ...

    def record(self, run: Callable[[], Sequence[Tensor]], device: torch.device) -> Recording: ...


@dataclass(frozen=True)
class Recordable:
    """Both functions take `tensors` tensors and then the scalars. Only `plain` can undo its writes."""

    plain: Callable[..., Sequence[Tensor]]
    recorded: Callable[..., Sequence[Tensor]]
    tensors: int
    written: Collection[int]  # the inputs that it changes in place
    transient: Collection[int]  # the results that are copied into inputs straight away, and kept by no one
    bytes: Callable[..., int]  # the most that a graph can take, from the scalars
    device: torch.device


class Replayer:
    def __init__(self, function: Recordable, recorder: Recorder) -> None:
        self._function, self._recorder = function, recorder
        self._lock = threading.Lock()
        self._owner: tuple[Any, ...] | None = None  # the thread, stream and settings that the graphs are for
        self._graphs: dict[str, _Graph] = {}
        self._seen: dict[
            str, list[int]
        ] = {}  # the addresses of the inputs at the one call with these scalars
        self._room = SIZED_BYTES

    def call(self, *args: Any) -> Sequence[Tensor]:
        function = self._function
        stream = self._recorder.stream(function.device)
        if stream is None:
            return function.plain(*args)
        caller = threading.get_ident(), stream, cuda_settings()
        with self._lock:
            self._owner = self._owner or caller
        inputs, scalars = args[: function.tensors], args[function.tensors :]
        graph = self._graph_for(inputs, scalars) if self._owner == caller else None
        return function.plain(*args) if graph is None else graph.run(inputs, scalars)

    def _graph_for(self, inputs: Sequence[Tensor], scalars: Sequence[Any]) -> "_Graph | None":
        """None at the first call, which warms the libraries up, and once the room is spent."""
        key = repr(scalars)  # which tells 0.0 from -0.0
        if key in self._graphs:
            return self._graphs[key]
        if key not in self._seen:
            if len(self._seen) == _MOST_SIZES:
                del self._seen[next(iter(self._seen))]
            self._seen[key] = [x.data_ptr() for x in inputs]
            return None
        needed = max(_LEAST_BYTES, self._function.bytes(*scalars)) if scalars else 0
        if needed > self._room:
            return None
        self._room -= needed
        self._graphs[key] = _Graph(self._function, self._recorder, self._seen.pop(key))
        return self._graphs[key]


class _Graph:
    """An input that stays in one place, such as a parameter, is read there. Others are copied in.

    One that the graph writes to is never copied: when it moves, calls run plainly until it has settled.
    """

    def __init__(self, function: Recordable, recorder: Recorder, addresses: Sequence[int]) -> None:
        self._function, self._recorder = function, recorder
        self._addresses = {at: address for at, address in enumerate(addresses) if at not in function.written}
        self._written = [addresses[at] for at in function.written]
        self._copies: dict[int, Tensor] = {}
        self._replay: Callable[[], Any] | None = None
        self._results: list[Tensor | int] = []  # a number is that of the input which the result lies in
        self._moves = self._replays = 0
        self._settled = self._patience = 1  # calls with the same written inputs: so far, and before recording

    def run(self, inputs: Sequence[Tensor], scalars: Sequence[Any]) -> Sequence[Tensor]:
        if not self._has_settled([inputs[at].data_ptr() for at in self._function.written]):
            return self._function.plain(*inputs, *scalars)
        if moved := [at for at, address in self._addresses.items() if inputs[at].data_ptr() != address]:
            self._forget()
            self._moves += 1
            if self._moves >= _MOST_MOVES:
                moved = [at for at in self._addresses if at in moved or not isinstance(inputs[at], Parameter)]
            with torch.inference_mode(False):
                for at in moved:
                    self._copies[at] = _like(inputs[at])
                    del self._addresses[at]
        _copy([(copy, inputs[at]) for at, copy in self._copies.items()])
        replay = self._replay or self._record(inputs, scalars)
        results = [inputs[x] if isinstance(x, int) else x for x in self._results]
        # Memory is taken first: nothing may fail once the graph has changed an input.
        given = {
            at: _like(x)
            for at, x in enumerate(self._results)
            if isinstance(x, Tensor) and at not in self._function.transient
        }
        replay()
        self._replays += 1
        _copy([(copy, results[at]) for at, copy in given.items()])
        return tuple(given.get(at, x) for at, x in enumerate(results))

    def _has_settled(self, written: list[int]) -> bool:
        if written != self._written:
            if self._replay is not None:
                self._patience = 1 if self._replays >= _PAYING_REPLAYS else 2 * self._patience
            self._forget()
            self._written, self._settled = written, 0
        self._settled += 1
        return self._settled > self._patience

    def _forget(self) -> None:
        self._replay, self._results, self._replays = None, [], 0

    def _record(self, inputs: Sequence[Tensor], scalars: Sequence[Any]) -> Callable[[], Any]:
        function, fixed = self._function, [self._copies.get(at, x) for at, x in enumerate(inputs)]
        replay, results = self._recorder.record(lambda: function.recorded(*fixed, *scalars), function.device)
        homes = dict(zip(self._written, function.written))
        self._replay, self._results = replay, [homes.get(x.data_ptr(), x) for x in results]
        return replay


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Whole spans, as strides may overlap."""
    if pairs:
        _foreach_copy_([memory_of(x) for x, _ in pairs], [memory_of(y) for _, y in pairs])
