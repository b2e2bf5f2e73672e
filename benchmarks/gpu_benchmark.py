"""The benchmark of the GPU command. gpu.py runs it in a process of its own, which may die."""

import argparse
import gc
import traceback

import timing
import torch
import workloads
from journal import Journal, leave_if_cuda_is_broken

from tracefuse.executors import BUILT_IN

GROUPS = {
    **dict.fromkeys(workloads.REPORTED | workloads.LAYERS, "reported cases and layers"),
    **dict.fromkeys(workloads.MODELS, "model steps"),
}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("journal", type=Journal)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", default="full")
    parser.add_argument("--executor", default="cuda", help="of tracefuse")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--contestants", nargs="+", choices=timing.CONTESTANTS, required=True)
    parser.add_argument("--workloads", nargs="+", choices=timing.WORKLOADS, default=list(timing.WORKLOADS))
    return parser.parse_args()


def measure(workload, contestant, options):
    compilers = {"executors": (options.executor,), "backend": options.backend}
    case = timing.Case(workload, contestant, options.device, options.size, **compilers)
    outcome = "differs" if case.mismatch else "passed"
    return {"outcome": outcome, "group": GROUPS.get(workload, workload), **case.measure(options.rounds)}


def main():
    options = parse()
    executor, journal = BUILT_IN[options.executor], options.journal
    reason = executor.unavailable() or executor.missing()
    if reason:
        raise SystemExit(f"the {executor.name} executor cannot run: {reason}")
    device = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    journal.note("machine", outcome="passed", device=device, torch=torch.__version__)
    for entry in journal.plan([f"{w} {c}" for w in options.workloads for c in options.contestants]):
        journal.begin(entry)
        try:
            journal.note(entry, **measure(*entry.split(), options))
        except Exception:
            journal.note(entry, outcome="failed", error=traceback.format_exc()[-2000:])
        leave_if_cuda_is_broken()
        gc.collect()


if __name__ == "__main__":
    main()
