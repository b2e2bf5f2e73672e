"""A compiled trace: its forward, what that saves, and the backwards that have been compiled for it."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tracefuse.executors import Executor, Options, claimant
from tracefuse.executors.fusion.executor import FusionExecutor
from tracefuse.tracer.record.capture import recording_lock
from tracefuse.tracer.record.saved import Saver
from tracefuse.tracer.record.symbolic import Symbols
from tracefuse.tracer.trace import Op, TensorType, Trace, Value
from tracefuse.transforms.autodiff.min_cut import Signature
from tracefuse.transforms.autodiff.segments import Segment

from .progress import progress


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling allocates many small objects, and each full collection would walk the whole process."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@dataclass
class Compiler:
    """What the programs of one recording share."""

    executors: Sequence[Executor]
    options: Options
    symbols: Symbols
    save_inputs: bool = True
    seconds: dict[str, float] = field(default_factory=dict)
    transforms: Sequence[Any] = ()

    def fuses(self, op: Op) -> bool:
        executor = claimant(op, self.executors)
        return executor is not None and executor.fuses(op)

    def generates(self, op: Op) -> bool:
        """Whether `op` goes into one of our own kernels."""
        executor = claimant(op, self.executors)
        return isinstance(getattr(executor, "supervised", executor), FusionExecutor)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with recording_lock, self.symbols.active(), progress(name), collector_paused():
            yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start


@dataclass(frozen=True)
class Backward:
    stages: list[Trace]
    run: Callable[..., Any]


@dataclass(eq=False)
class Node:
    """A segment as a node of autograd's graph. Its numbers are slots of the `Tape`."""

    segment: Segment
    backward: Trace  # `(*saved, *cotangents) -> gradients`, before it is specialised
    cotangents: list[TensorType]
    gradient_owners: list[int | None]  # for `own_outputs`
    private: list[Value]  # saved values that the last backward may write over
    inputs: list[int]
    outputs: list[int]  # for each of the segment's
    hidden: list[TensorType]  # of its last outputs, which the caller does not get and which need no memory
    saved: list[int]
    exposed: list[int]  # positions among `saved` whose layout the caller can change
    watched: list[int]  # tensors that a write before backward may spoil
    savers: list[Saver]
    is_overwritten: bool  # whether one of them is
    attended: dict[int, Value]  # by position, inputs whose gradients get eager's layout
    layouts_matter: bool  # whether the cotangents' layouts reach a library call that must see eager's
    variants: dict[Any, Any] = field(default_factory=dict)  # what the pipeline has compiled on demand
    last_backward: Backward | None = None


@dataclass(frozen=True)
class Tape:
    """What a forward leaves for its backward.

    A call's tensors lie in slots: its inputs, the results of the forward, the `copies`, and hidden outputs.
    """

    nodes: Sequence[Node] = ()
    copies: Sequence[tuple[Callable[[Tensor], Tensor], int]] = ()  # how to make each, and of which slot
    origins: Sequence[int] = ()  # for each slot up to the hidden ones, the input or output that it shows
    held: Sequence[int] = ()  # positions of the inputs that a second derivative starts from
    draws: tuple[Value, ...] = ()  # random numbers that it needs too
    second_order: Sequence[int] = ()  # the slots of both


@dataclass(frozen=True, eq=False)
class Program:
    """`forward(*inputs, *scalars)` returns the outputs and, if it `trains`, `draws` and the saved values."""

    trace: Trace  # as it is differentiated
    signature: Signature
    compiler: Compiler
    stages: list[Trace]
    forward: Callable[..., Any]
    trains: bool
    tape: Tape
    outputs: int
    maybe_views: list[int]  # outputs that no kernel makes
    is_journaled: bool  # it writes to inputs before it is known that the call will not fail
    overwritten: list[int]  # the inputs that a forward which trains writes to
