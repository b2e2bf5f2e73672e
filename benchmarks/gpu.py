"""Everything that needs a GPU, in one run: the tests, a sample under compute-sanitizer, then the benchmark.

It works from a fresh clone in which tracefuse is not installed, and uses no network. It carries on past
failures, stops at its time limit, and writes gpu.json and gpu.md.

The tests may take three tenths of the time. A dry run uses the stand-in for a GPU if torch is a CPU build,
and otherwise the simulator. Either way torch.compile only traces and the sanitizer is left out, so neither
Inductor nor compute-sanitizer is tried.
"""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gpu_report
from journal import STOP, Journal, persist

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 540  # the time limit on a GPU
TESTS_SHARE = 0.3  # of the time limit; the benchmark has the rest
SANITIZED = ("tests/executors/cuda/test_schedules.py", "-k", "test_schedule_matches_eager or misaligned")


@dataclass(frozen=True)
class Target:
    """What runs the kernels."""

    name: str
    python: tuple[str, ...]  # the command that runs a script or `-m module`
    tests: tuple[str, ...]  # pytest's arguments that select the tests
    benchmark: tuple[str, ...]  # the arguments of gpu_benchmark.py


GPU = Target("a GPU", (sys.executable,), ("-m", "cuda"), ())
# Without a card Inductor's CUDA code cannot run, so in a dry run torch.compile only traces.
STAND_IN = Target(
    "the stand-in for a GPU",
    (sys.executable, "-m", "tests.support.hostgpu"),
    ("-m", "cuda"),
    ("--size=tiny", "--backend=aot_eager"),
)
SIMULATOR = Target(
    "the simulator",
    (sys.executable,),
    ("--under=cuda-sim",),
    ("--size=tiny", "--backend=aot_eager", "--device=cpu", "--executor=cuda-sim"),
)


def dry_run_target():
    """The stand-in takes the place of torch's CUDA back end, so it needs a build that has none."""
    import torch

    return SIMULATOR if torch.backends.cuda.is_built() else STAND_IN


def install(site):
    """Lay this clone out in `site` as pip would, entry points included. It needs no build tools."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, folder in settings["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(ROOT / folder, site.joinpath(*package.split(".")), dirs_exist_ok=True)
    project = settings["project"]
    metadata = site / f"{project['name']}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {value}" for name, value in points.items()), sep="\n", file=file)


def environment(site, caches):
    """For processes that import tracefuse from `site`, and compile into the folder `caches`."""
    path = [site, ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    names = ("TRACEFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    variables = {"PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1"}
    return os.environ | variables | {name: str(caches / name) for name in names}


def sanitizers(options):
    """The command that goes before the sanitized tests, for each tool."""
    if options.dry_run and not options.sanitizer:
        return {"left out": []}  # its tests still run, which shows that they are found
    name = options.sanitizer or "compute-sanitizer"
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which(name) or shutil.which(name, path=toolkit)
    flags = ["--report-api-errors=no", "--error-exitcode=86"]
    tools = ("memcheck", "racecheck") if program else ()
    return {tool: [program, f"--tool={tool}", *flags] for tool in tools}


def run_tests(options, target, scratch, deadline):
    """The runs of the tests' shards, and that of each sanitizer."""
    env = environment(scratch / "site", scratch / "tests.cache")
    env |= {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    flags = "-q --tb=short --continue-on-collection-errors -p tracefuse -p journal -p no:cacheprovider"
    pytest = [*target.python, "-m", "pytest", *flags.split(), *target.tests]

    def run(name, selection, sample, prefix=(), **variables):
        journal = Journal(scratch / f"{name}.jsonl")
        command = [*prefix, *pytest, f"--journal={journal.path}", *selection]
        if sample:
            command.append(f"--sample={sample}")
        return persist(command, journal, deadline, cwd=ROOT, env=env | variables)

    with ThreadPoolExecutor(options.jobs + 2) as pool:
        shards = [
            pool.submit(run, f"tests{n}", [*options.tests, f"--shard={n}/{options.jobs}"], options.sample)
            for n in range(options.jobs)
        ]
        # With torch's pool of memory, an access just past a tensor would go unnoticed.
        tools = {
            tool: pool.submit(
                run,
                tool,
                SANITIZED,
                options.sample if prefix else 1,
                prefix,
                PYTORCH_NO_CUDA_MEMORY_CACHING="1",
            )
            for tool, prefix in sanitizers(options).items()
        }
    return [shard.result() for shard in shards], {tool: future.result() for tool, future in tools.items()}


def run_benchmark(options, target, scratch, deadline):
    journal = Journal(scratch / "benchmark.jsonl")
    command = [*target.python, str(ROOT / "benchmarks" / "gpu_benchmark.py"), str(journal.path)]
    command += [*target.benchmark, f"--rounds={options.rounds}", "--contestants", *options.contestants]
    if options.workloads:
        command += ["--workloads", *options.workloads]
    env = environment(scratch / "site", scratch / "benchmark.cache")
    return persist(command, journal, deadline, cwd=ROOT, env=env)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build"), help="the folder for the report (default: build)")
    add("--seconds", type=positive, help=f"the time limit (default: {SECONDS}; none in a dry run)")
    add("--tests", nargs="*", default=["tests"], help="files or folders in the clone; none skips the tests")
    add("--sample", type=positive, metavar="N", help="run only N tests, spread evenly over those selected")
    add("--workloads", nargs="+", help="default: all")
    add("--contestants", nargs="+", default=["eager", "torch.compile", "tracefuse"], help="or thunder")
    add("--rounds", type=positive, help="timed runs of each phase (default: 15; 1 in a dry run)")
    add("--jobs", type=positive, default=min(8, os.cpu_count() or 1), help="test processes")
    add("--sanitizer", help="the path of compute-sanitizer, if it is not on PATH or in CUDA_HOME")
    add("--dry-run", action="store_true", help="without a GPU, and with the workloads at tiny sizes")
    options = parser.parse_args(arguments)
    options.seconds = options.seconds or (math.inf if options.dry_run else SECONDS)
    options.rounds = options.rounds or (1 if options.dry_run else 15)
    if options.sanitizer and not shutil.which(options.sanitizer):
        parser.error(f"--sanitizer: {options.sanitizer} is not a program")
    for name in options.tests:
        if not (ROOT / name.partition("::")[0]).exists():
            parser.error(f"--tests: {ROOT} has no {name}")
    return options


def main(arguments):
    options, start = parse(arguments), time.monotonic()
    target = dry_run_target() if options.dry_run else GPU
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        install(scratch / "site")
        deadline = start + options.seconds * TESTS_SHARE
        tests, sanitizer = run_tests(options, target, scratch, deadline) if options.tests else ([], {})
        benchmark = run_benchmark(options, target, scratch, start + options.seconds)
    report = {"dry_run": options.dry_run, "target": target.name, "seconds": time.monotonic() - start}
    report |= {"tests": tests, "sanitizer": sanitizer, "benchmark": benchmark}
    page = gpu_report.markdown(report)
    (options.out / "gpu.json").write_text(json.dumps(report, indent=1))
    (options.out / "gpu.md").write_text(page)
    print(page)
    return 1 if gpu_report.problems(report) else 0


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # its processes are ended, and it reports what it has
        signal.signal(number, lambda *_: STOP.set())
    sys.exit(main(sys.argv[1:]))
