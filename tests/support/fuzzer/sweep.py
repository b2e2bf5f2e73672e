"""Runs the programs of a range of seeds, several to a compilation."""

import random
from collections import Counter
from dataclasses import dataclass, field

from tracefuse.testing.fuzzing import fair_program
from tracefuse.testing.program import joined

from .judge import Judge, Setup

BATCH = 10  # seeds that share a setup and a compiled function


def setup_of(seed, executor):
    batch = seed // BATCH
    return Setup(executor, tiny=batch % 2 == 1, dynamic=batch % 25 == 10)


@dataclass
class Tally:
    programs: Counter = field(default_factory=Counter)
    kernels: Counter = field(default_factory=Counter)
    failures: dict = field(default_factory=dict)  # a report for each seed


def sweep(seeds, executor, shrinks=60, report=lambda text: None):
    tally, batches = Tally(), {}
    for seed in seeds:
        batches.setdefault(seed // BATCH, []).append(seed)
    for batch in batches.values():
        judge, programs = Judge(setup_of(batch[0], executor), tally.kernels), {}
        for seed in batch:
            program, outcome = fair_program(random.Random(seed))
            tally.programs[outcome] += 1
            if program is not None:
                programs[seed] = program, judge.other_sizes(program)
        for seed, (program, fault) in _faults(judge, programs).items():
            program, fault = judge.shrunk(program, fault, shrinks)
            tally.failures[seed] = f"# seed {seed}, {judge.setup}\n# {fault}\n{program}"
            report(tally.failures[seed])
    return tally


def _faults(judge, programs):
    """Halve a failing batch until the programs at fault are found. Some fail only in company."""
    if not programs:
        return {}
    firsts, seconds = zip(*programs.values())
    whole = joined(firsts)
    fault = judge.fault(whole, joined(seconds) if judge.setup.dynamic else None)
    if fault is None:
        return {}
    items, half = list(programs.items()), len(programs) // 2
    found = half and _faults(judge, dict(items[:half])) | _faults(judge, dict(items[half:]))
    return found or {items[0][0]: (whole, fault)}
