"""Judges a workload's results against a float32 reference, relative to eager's own error.

A fixed distance from eager's results would reject correct programs: in a bfloat16 model, eager's gradients
are themselves several percent from the true ones.
"""

import torch
from torch.utils._pytree import tree_leaves

MARGIN = 2  # times eager's error

# Shares of a result's size that are allowed on top, since eager's error can be zero.
FLOOR = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2e-4, torch.float64: 1e-9}

# With the weight of the floor in each. The mean notices many small wrong entries beside a few large ones.
STATISTICS = {"norm": (torch.norm, 1), "mean": (torch.mean, 2), "maximum": (torch.max, 4)}

NEGLIGIBLE = 1e-7  # a gradient that is zero in exact arithmetic is all noise


def _results(work):
    return [x.detach() for x in tree_leaves(work.stepper(work.fn)())]


def _errors(got, reference):
    return (got.detach().to(reference.dtype) - reference).abs()


class Expected:
    """What a step must give. `build()` makes the same workload each time."""

    def __init__(self, build):
        work = build()
        eager = _results(work)
        self.cotangents = work.cotangents
        self._types = [(x.dtype, x.shape) for x in eager]
        floors = [FLOOR.get(work.precision or x.dtype, 0.0) for x in eager]
        work = build().in_float32()
        work.cotangents = self.cotangents
        self._references = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in _results(work)]
        self._limits = [self._limit(*each) for each in zip(eager, self._references, floors, strict=True)]

    @staticmethod
    def _limit(eager, reference, floor):
        errors, sizes = _errors(eager, reference), reference.abs()
        return {
            name: float(MARGIN * statistic(errors) + weight * floor * statistic(sizes))
            for name, (statistic, weight) in STATISTICS.items()
        }

    def mismatch(self, results):
        """How `results` are wrong, or None."""
        results = tree_leaves(results)
        if [(x.dtype, x.shape) for x in results] != self._types:
            return "the results differ from eager's in number, dtype or shape"
        for position, (got, reference, limits) in enumerate(zip(results, self._references, self._limits)):
            errors = _errors(got, reference)
            if errors.norm() <= NEGLIGIBLE:
                continue
            for name, (statistic, _) in STATISTICS.items():
                error = float(statistic(errors))
                if not error <= limits[name]:  # NaN fails too
                    return f"result {position}: its error's {name} is {error:.2g}, over {limits[name]:.2g}"
        return None
