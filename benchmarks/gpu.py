"""Everything that needs a GPU, in one run: the tests, a sample under compute-sanitizer, then the benchmark.

It works from a bare checkout with torch, CuPy, pytest, hypothesis and transformers, and uses no network.
It carries on past failures, stops at its time limit, and writes gpu.json and gpu.md.
"""

import argparse
import gc
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from journal import Journal, leave_if_cuda_is_broken

ROOT = Path(__file__).resolve().parents[1]
TESTS_SHARE = 0.3  # of the time limit; the benchmark has the rest
SANITIZED = ("tests/executors/cuda/test_schedules.py", "-k", "test_schedule_matches_eager or misaligned")


def environment(scratch):
    """For processes that import this checkout, laid out as it would be installed."""
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in packages.items():
        shutil.copytree(ROOT / folder, scratch.joinpath("site", *package.split(".")), dirs_exist_ok=True)
    path = [scratch / "site", ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1"}


def persist(command, journal, env, deadline):
    """Run `command`, and again after each crash for as long as it gets further. Return how that went."""
    codes, log = [], journal.path.with_suffix(".log")
    caches = ("TRACEFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    env = env | {name: str(journal.path.with_suffix(".cache") / name) for name in caches}
    with log.open("w") as output:
        while time.monotonic() < deadline:
            before = journal.read()
            process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=output, stderr=output, start_new_session=True
            )
            try:
                codes.append(process.wait(deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                codes.append("out of time")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # compilers leave worker processes behind
                process.wait()
            if not journal.is_unfinished() or journal.read() == before:
                break
    return {"exits": codes, "log": log.read_text(errors="replace")[-3000:], "results": journal.read()}


def run_tests(options, scratch, env, deadline):
    executor = "cuda-sim" if options.dry_run else "cuda"
    env = env | {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(name, selection, prefix=(), **variables):
        journal = Journal(scratch / f"{name}.jsonl")
        pytest = [sys.executable, "-m", "pytest", "-q", "-p", "journal", "-p", "no:cacheprovider"]
        flags = ["--continue-on-collection-errors", f"--journal={journal.path}", f"--under={executor}"]
        return persist([*prefix, *pytest, *flags, *selection], journal, env | variables, deadline)

    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which(options.sanitizer) or shutil.which(options.sanitizer, path=toolkit)
    with ThreadPoolExecutor(options.jobs + 2) as pool:
        shards = [
            pool.submit(run, f"tests{shard}", [*options.tests, f"--shard={shard}/{options.jobs}"])
            for shard in range(options.jobs)
        ]
        # With torch's pool of memory, an access just past a tensor would go unnoticed.
        tools = {
            tool: pool.submit(
                run,
                tool,
                options.tests if options.dry_run else SANITIZED,
                [sanitizer, f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=86"],
                PYTORCH_NO_CUDA_MEMORY_CACHING="1",
            )
            for tool in (("memcheck", "racecheck") if sanitizer else ())
        }
    return [shard.result() for shard in shards], {tool: future.result() for tool, future in tools.items()}


def run_benchmark(options):
    """In a process of its own, which may die."""
    import timing
    import torch
    import workloads

    import tracefuse

    journal = Journal(options.journal)
    device, size, executors = ("cpu", "tiny", ("cuda-sim",)) if options.dry_run else ("cuda", "full", None)
    card = "the simulator" if options.dry_run else torch.cuda.get_device_name()
    missing = tracefuse.executors.BUILT_IN["cuda-sim" if options.dry_run else "cuda"].missing()
    outcome = "failed" if missing else "passed"
    journal.note("machine", outcome=outcome, error=missing, device=card, torch=torch.__version__)
    contestants = list(filter(timing.is_installed, options.contestants or timing.CONTESTANTS))
    for entry in journal.plan(
        [f"{w} {c}" for w in options.workloads or workloads.WORKLOADS for c in contestants]
    ):
        journal.begin(entry)
        try:
            figures = timing.Case(*entry.split(), device, size, executors).measure(options.rounds)
            journal.note(entry, outcome="passed", is_model=entry.split()[0] in workloads.MODELS, **figures)
        except Exception:
            journal.note(entry, outcome="failed", error=traceback.format_exc()[-2000:])
        leave_if_cuda_is_broken()
        gc.collect()


def tally(runs):
    results = {name: facts for run in runs for name, facts in run["results"].items()}
    counts = Counter(facts["outcome"] for facts in results.values())
    return ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "nothing ran"


def is_clean(run):
    outcomes = {facts["outcome"] for facts in run["results"].values()}
    return outcomes <= {"passed", "skipped"} and run["exits"] in ([0], [5])  # 5: a shard had no tests


def table(report):
    results = dict(report["benchmark"]["results"])
    machine = results.pop("machine", {})
    columns = {
        "step_seconds": ("Step, ms", lambda x: f"{x * 1e3:.3f}"),
        "forward_seconds": ("Forward, ms", lambda x: f"{x * 1e3:.3f}"),
        "backward_seconds": ("Backward, ms", lambda x: f"{x * 1e3:.3f}"),
        "share_of_copy": ("Share of copy bandwidth", "{:.0%}".format),
        "peak_bytes": ("Peak, MB", lambda x: f"{x / 1e6:.0f}"),
        "first_seconds": ("First step, s", "{:.1f}".format),
    }
    lines = ["A dry run: these times mean nothing.", ""] if report["dry_run"] else []
    lines += [
        f"Run on {machine.get('device', 'no device')} with torch {machine.get('torch', 'unknown')}.",
        "",
    ]
    lines.append(f"- Tests: {tally(report['tests'])}.")
    for tool, run in report["sanitizer"].items():
        lines.append(f"- compute-sanitizer {tool}: {tally([run])}; exit statuses {run['exits']}.")
    if not report["sanitizer"]:
        lines.append("- compute-sanitizer was not found.")
    for label, models in (("reported and layers", False), ("models", True)):
        ratios = [
            other["step_seconds"] / facts["step_seconds"]
            for name, facts in results.items()
            if name.endswith(" tracefuse") and facts.get("is_model") is models
            if "step_seconds" in (other := results.get(f"{name.split()[0]} torch.compile", {}))
        ]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            lines.append(
                f"- Speed over torch.compile, {label}: {mean:.2f}x (geometric mean of {len(ratios)}), "
                f"at least {min(ratios):.2f}x."
            )
    lines += ["", f"| Workload | Contestant | {' | '.join(title for title, _ in columns.values())} |"]
    lines.append("|---|---|" + "--:|" * len(columns))
    for name, facts in results.items():
        cells = [show(facts[key]) if key in facts else "" for key, (_, show) in columns.items()]
        lines.append(f"| {' | '.join([*name.split(), cells[0] or facts['outcome'], *cells[1:]])} |")
    return "\n".join(lines) + "\n"


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "build")), help="a folder")
    parser.add_argument("--seconds", type=float, default=460, help="the time limit")
    parser.add_argument(
        "--tests", nargs="*", default=["tests"], help="files or folders; none skips the tests"
    )
    parser.add_argument("--workloads", nargs="+", help="default: all")
    parser.add_argument("--contestants", nargs="+", help="default: all that are installed")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--jobs", type=int, default=max(1, min(8, os.cpu_count() // 2)), help="test processes"
    )
    parser.add_argument("--sanitizer", default="compute-sanitizer")
    parser.add_argument("--dry-run", action="store_true", help="in the simulator, at tiny sizes")
    parser.add_argument("--journal", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def main(arguments):
    options, start = parse(arguments), time.monotonic()
    if options.journal:
        return run_benchmark(options)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        env, journal = environment(scratch), Journal(scratch / "benchmark.jsonl")
        deadline = start + options.seconds * TESTS_SHARE
        tests, sanitizer = run_tests(options, scratch, env, deadline) if options.tests else ([], {})
        command = [sys.executable, str(Path(__file__).resolve()), *arguments, f"--journal={journal.path}"]
        benchmark = persist(command, journal, env, start + options.seconds)
    report = {"dry_run": options.dry_run, "seconds": time.monotonic() - start}
    report |= {"tests": tests, "sanitizer": sanitizer, "benchmark": benchmark}
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "gpu.json").write_text(json.dumps(report, indent=1))
    (options.out / "gpu.md").write_text(table(report))
    print(table(report))
    if not benchmark["results"]:
        print(f"The benchmark did not start:\n{benchmark['log']}")
    return int(not all(map(is_clean, [*tests, *sanitizer.values(), benchmark])))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
