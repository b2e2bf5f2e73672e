"""Run PyTorch's databases of operators, modules and optimizers under jit, and write docs/operators.md."""

import argparse
import dataclasses
import fnmatch
import json
import multiprocessing
import signal
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from .cases import ALL_DTYPES, DTYPES, OPERATORS
from .compare import Verdict, check
from .modules import MODULE_MODES, MODULES, OPTIMIZER_MODES, OPTIMIZERS, check_module, check_optimizer


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.support.opinfo", description=__doc__)
    add = parser.add_argument
    add("operators", nargs="*", default=["*"], help="names, or patterns such as 'nn.*pool*'")
    add("--databases", default="op,module,optim", type=lambda text: text.split(","))
    add("--executor", default="cpu", choices=["cpu", "cuda-sim", "cuda", "torch"])
    add("--dtypes", default=",".join(DTYPES), type=lambda text: text.split(","))
    add("--samples", default=3, type=int, help="for each operator and dtype, besides the variants")
    add("--seed", default=0, type=int, help="chooses the samples")
    add("--only", default="", help="a pattern for the calls' labels, such as 'reversed|channels'")
    add("--results", type=Path, help="a file that keeps the verdicts; a later run goes on from it")
    add("--again", choices=["failed", "unfused", "all"], help="repeat these verdicts of --results too")
    add("--write", action="store_true", help="write the tables of docs/operators.md")
    return parser.parse_args()


def _jobs(options):
    """Each is a name, and a dtype for an operator or else a mode."""
    operators = [
        (name, dtype)
        for dtype in options.dtypes
        for name, info in OPERATORS.items()
        if ALL_DTYPES[dtype] in info.supported_dtypes("cpu")
    ]
    jobs = {
        "op": operators,
        "module": [(name, mode) for mode in MODULE_MODES for name in MODULES],
        "optim": [(name, mode) for mode in OPTIMIZER_MODES for name in OPTIMIZERS],
    }
    jobs = [job for database in options.databases for job in jobs[database]]
    return [job for job in jobs if any(fnmatch.fnmatchcase(job[0], pattern) for pattern in options.operators)]


def _in_worker(name, variant, options):
    signal.alarm(300)  # ends a worker that hangs
    arguments = name, variant, options.executor, options.samples, options.seed
    try:
        if variant in ALL_DTYPES:
            return check(*arguments, options.only)
        return (check_module if name in MODULES else check_optimizer)(*arguments)
    except Exception as error:
        return Verdict(name, variant, faults=[f"the check raised {error!r:.200}"])


def _verdicts(jobs, options):
    """A worker process does the jobs, so that a crash costs one verdict."""
    while jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            try:
                while jobs:
                    job = jobs.pop(0)
                    yield worker.submit(_in_worker, *job, options).result()
            except BrokenProcessPool:
                yield Verdict(*job, faults=["the process crashed or hung"])


def main():
    options = _options()
    wanted = _jobs(options)
    with options.results.open("a+") if options.results else tempfile.TemporaryFile("a+") as log:
        log.seek(0)
        known = {(v.operator, v.dtype): v for v in (Verdict(**json.loads(line)) for line in log)}

        def is_due(verdict):
            due = {"failed": verdict.faults, "unfused": verdict.faults or verdict.left, "all": True}
            return due.get(options.again)

        for verdict in _verdicts([job for job in wanted if job not in known or is_due(known[job])], options):
            known[verdict.operator, verdict.dtype] = verdict
            print(json.dumps(dataclasses.asdict(verdict)), file=log, flush=True)
            for fault in verdict.faults[:3]:
                print(verdict.operator, verdict.dtype, fault, flush=True)
    from . import report

    verdicts = [known[job] for job in wanted]
    print(report.headline(verdicts))
    if options.write:
        report.write(Path(__file__).parents[3] / "docs" / "operators.md", verdicts, options)
    return any(verdict.faults for verdict in verdicts)


sys.exit(main())
