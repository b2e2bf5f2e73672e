"""Runs the programs of a range of seeds."""

import random
import warnings

from .grammar import draw


def sweep(seeds, judge, shrinks=100):
    """For each seed that fails, the seed and a report that runs as a script."""
    for seed in seeds:
        program = draw(random.Random(seed))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fault = judge.fault(program)
            if fault is not None:
                program, fault = judge.shrunk(program, fault, shrinks)
        judge.tally["programs"] += 1
        if fault is not None:
            yield seed, f"# seed {seed}, after the last line: {fault.text!a}\n{program}\n"
