"""A compiled trace: its forward, what that saves, and the backwards that have been compiled for it."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tracefuse.executors import Executor, Options, claimant
from tracefuse.tracer.record.capture import recording_lock
from tracefuse.tracer.record.symbolic import Symbols
from tracefuse.tracer.trace import Op, TensorType, Trace, Value
from tracefuse.transforms.autodiff.min_cut import Signature

from .progress import progress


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

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with recording_lock, self.symbols.active(), progress(name):
            # Passes allocate many small objects, and each full collection would walk the whole process.
            collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if collecting:
                    gc.enable()
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start


@dataclass(frozen=True)
class Backward:
    stages: list[Trace]
    run: Callable[..., Any]


@dataclass(frozen=True)
class Tape:
    """What a forward leaves for its backward. Positions count the inputs or the saved values."""

    backward: Trace  # `(*saved, *cotangents) -> gradients`, before it is specialised
    cotangents: Sequence[TensorType] = ()
    saved: Sequence[TensorType] = ()  # of the saved values, then of `held` and `draws`
    exposed: Sequence[int] = ()  # saved values that the caller can reach
    borrowed: dict[int, str] = field(default_factory=dict)  # names of those that eager would not keep
    private: Sequence[Value] = ()  # saved values that the last backward may write over
    held: Sequence[int] = ()  # inputs that a second derivative starts from
    held_as_copies: Sequence[int] = ()  # those that the call changes, like a spectral norm's vectors
    draws: tuple[Value, ...] = ()  # random numbers that a second derivative needs
    gradient_owners: Sequence[int | None] = ()  # for `own_outputs`
    feeders: dict[int, list[int]] = field(default_factory=dict)  # the outputs that each is computed from
    attended: dict[int, Value] = field(default_factory=dict)  # inputs whose gradients get eager's layout
    layouts_matter: bool = False  # whether the cotangents' layouts reach a library call that must see eager's
    groups: Sequence[int] = ()  # for each cotangent; groups share no part of eager's graph


@dataclass(eq=False)
class Program:
    """`forward(*inputs, *scalars)` returns the outputs and, if it `trains`, `draws` and the saved values."""

    trace: Trace  # as it is differentiated
    signature: Signature
    compiler: Compiler
    stages: list[Trace]
    forward: Callable[..., Any]
    trains: bool
    tape: Tape  # empty unless it trains
    outputs: int
    maybe_views: list[int]  # outputs that no kernel makes
    variants: dict[Any, Any] = field(default_factory=dict)  # what the pipeline has compiled on demand
    backward_count: int = 0
    last_backward: Backward | None = None
