"""Compare random programs with eager: Python state, graph breaks, hooks, checkpoints and backward."""

import argparse
import gc
import json
import sys
import time

from .judge import Judge
from .sweep import sweep


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.stateful", description=__doc__)
    parser.add_argument("--programs", type=int, default=200, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="run only these")
    parser.add_argument("--executor", default="torch", choices=["torch", "cpu", "cuda-sim"])
    parser.add_argument("--shrinks", type=int, default=100, help="tries to make each failing program smaller")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.programs)
    gc.freeze()  # or each collection walks all of torch
    gc.set_threshold(20_000)
    judge, failed = Judge(options.executor), []
    for seed, report in sweep(seeds, judge, options.shrinks):
        print(report, flush=True)
        failed.append(seed)
    print(
        json.dumps(
            {**dict(sorted(judge.tally.items())), "failed": failed, "cpu seconds": time.process_time()}
        )
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
