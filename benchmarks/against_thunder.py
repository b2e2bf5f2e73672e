"""Times Thunder with and without our kernels, and writes the table into docs/performance.md.

    python benchmarks/against_thunder.py [--device cuda] [--size tiny] [--print] [workload ...]

Each result is first judged by `accuracy.py`. Kernels are compiled into empty caches.
"""

import argparse
import os
import platform
import re
import statistics
import tempfile
import warnings
from pathlib import Path

import timing
import torch
import workloads

import tracefuse

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
NAMES = ["loss_phi3", "rope_backward", "setitem_backward", "layer_norm_backward_large", "rms_norm", "swiglu"]


def contestants():
    import thunder

    return {
        "Eager": lambda fn: fn,
        "Thunder": thunder.jit,
        "Thunder, `torchcompile` executor": lambda fn: thunder.jit(fn, executors=["torchcompile"]),
        "Thunder, our executor": lambda fn: thunder.jit(
            fn, executors=[tracefuse.thunder_executor(on_error="raise")]
        ),
        "`tracefuse.jit`": tracefuse.jit(on_error="raise"),
    }


def cell(name, label, compile, options):
    """The median step in milliseconds, and the first in seconds; `jit` may find its kernels cached."""
    work, results = timing.build(name, options.device, options.size), []
    wanted = timing.expected(name, options.device, options.size)
    work.cotangents = wanted.cotangents
    step = work.stepper(compile(work.fn))
    try:
        first = timing.seconds(lambda: results.append(step()), options.device)
    except Exception as error:
        return f"fails: {type(error).__name__}"
    if wanted.mismatch(results):
        return "differs from eager"
    results.clear()
    median = statistics.median([timing.seconds(step, options.device) for _ in range(8)][1:])
    return f"{median * 1e3:.1f}" + f" ({first:.1f})" * label.startswith("Thunder")


def machine(device):
    if device != "cpu":
        return torch.cuda.get_device_name()
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return f"{model[1] if model else platform.machine()}, threads: {torch.get_num_threads()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=NAMES, metavar="workload")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", choices=["tiny", "cpu", "full"], default="cpu")
    parser.add_argument("--print", action="store_true", help="leave the page as it is")
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads.WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; there are {', '.join(workloads.WORKLOADS)}")
    warnings.simplefilter("ignore", DeprecationWarning)
    compilers = contestants()
    for compile in compilers.values():  # a compiler's start-up is not charged to the first workload
        compile(lambda x: x.sin() + 1)(torch.ones(64, device=options.device))
    rows = [f"| Workload | {' | '.join(compilers)} |", "|---|" + "--:|" * len(compilers)]
    print(*rows, sep="\n")
    for name in options.names:
        rows.append(f"| `{name}` | {' | '.join(cell(name, *c, options) for c in compilers.items())} |")
        print(rows[-1], flush=True)
    rows += [
        "",
        f"Measured on {machine(options.device)}, with torch {torch.__version__}, at size `{options.size}`.",
        "",
    ]
    if not options.print:
        PAGE.write_text(TABLE.sub(lambda _: "\n".join(rows), PAGE.read_text()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRACEFUSE_CACHE_DIR=f"{folder}/ours", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        main()
