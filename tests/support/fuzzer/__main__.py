"""Compare random programs with eager: values, strides, aliasing, changed inputs and gradients."""

import argparse
import json
import os
import sys
import warnings
from functools import partial

from .sweep import sweep


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=200, help="how many, for each executor")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="run only these")
    parser.add_argument("--executors", nargs="+", default=["cpu", "cuda-sim"])
    parser.add_argument("--shrinks", type=int, default=60, help="tries to make each failing program smaller")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    seeds, failed = options.seeds or range(options.first, options.first + options.programs), False
    for executor in options.executors:
        start = sum(os.times()[:4])
        tally = sweep(seeds, executor, options.shrinks, partial(print, flush=True))
        summary = {
            "executor": executor,
            "seeds": [seeds[0], seeds[-1]],
            "failed": list(tally.failures),
            "programs": tally.programs,
            "kernels": dict(sorted(tally.kernels.items())),
            "cpu seconds": round(sum(os.times()[:4]) - start, 1),
        }
        print(json.dumps(summary), flush=True)
        failed |= bool(tally.failures)
    return failed


if __name__ == "__main__":
    sys.exit(main())
