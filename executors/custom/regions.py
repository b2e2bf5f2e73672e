"""A fusion executor of a user's: it claims ops, and makes one callable of each region of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tracefuse.executors.base import Executor, Options
from tracefuse.tracer.analysis import use_counts
from tracefuse.tracer.trace import Kind, Op, Trace, Value
from tracefuse.tracer.traits import has_effect
from tracefuse.transforms.authoring.aliases import plain_name

from .supervision import failure, region_of, supervised_op


class RegionExecutor(Executor):
    """Give it a `name`, and define `claims` and `fuse`. It runs forward and backward alike."""

    def fuse(self, region: Trace) -> Callable[..., Any]:
        """A function from the region's `inputs`, then its `scalars`, to its `outputs`."""
        raise NotImplementedError

    def joins(self, ops: Sequence[Op], op: Op) -> bool:
        """Whether a claimed `op` may be added to the region of `ops`."""
        return {x.device for x in op.outputs} == {x.device for x in ops[0].outputs}

    def fuses(self, op: Op) -> bool:
        return True

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        uses = use_counts(trace.ops, trace.outputs)
        ops: list[Op] = []
        for step in self._steps(trace.ops, claimed):
            ops += [step] if isinstance(step, Op) else self._fused(step, uses, options)
        return trace.after(self.name, ops)

    def _steps(self, ops: Sequence[Op], claimed: set[Op]) -> Iterator[Op | list[Op]]:
        """Other ops go ahead of the open region, until one needs a value of it."""
        region: list[Op] = []
        made: set[Value] = set()
        for op in ops:
            is_taken = op in claimed and not has_effect(op)
            if region and (not self.joins(region, op) if is_taken else not made.isdisjoint(op.inputs)):
                yield region
                region, made = [], set()
            if is_taken:
                region.append(op)
                made.update(op.outputs)
            else:
                yield op
        if region:
            yield region

    def _fused(self, ops: list[Op], uses: Counter[Value], options: Options) -> list[Op]:
        made = {y for op in ops for y in op.outputs}
        inner = Counter(x for op in ops for x in op.inputs)
        names = [*dict.fromkeys(plain_name(op.symbol.name) for op in ops if op.symbol.kind is not Kind.VIEW)]
        outputs = [y for op in ops for y in op.outputs if uses[y] > inner[y]]
        if not names or not outputs:  # views alone cost nothing in torch
            return ops
        inputs = [x for x in inner if x not in made]
        region = region_of("_".join([self.name, *names[:4]]), ops, inputs, outputs)
        try:
            function = self.fuse(region) if options.load else region.python_callable()
            if not callable(function):
                raise TypeError(f"fuse returned {type(function).__name__}, not a function")
        except Exception as error:
            options.failed(failure(self, f"to compile {region.name}", error, ops[-1].line), region)
            return ops
        return [replace(supervised_op(self, region, function, region.python(), options), children=tuple(ops))]
