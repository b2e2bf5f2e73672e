"""Measures tracefuse beside eager and torch.compile on the CPU, for docs/performance.md and its chart.

    python benchmarks/cpu_report.py

Run it on an otherwise idle machine. Most of its time goes to torch.compile.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from operator import truediv
from pathlib import Path
from statistics import geometric_mean, median

import torch
import workloads

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
KERNELS, MODELS = [*workloads.REPORTED, *workloads.LAYERS], [*workloads.MODELS]
PEERS = ("eager", "torch.compile")
GROWTH = {"layers": ("Llama, 4 to 40 layers", 4), "rows": ("`rms_norm`, 64 to 640 MiB a tensor", 8192)}


def measure(folder, contestants):
    """Figures that `folder` already has are kept, so an interrupted run goes on where it stopped."""

    def run(heap, *arguments, cache="shared"):
        output = folder / f"{heap}-{'-'.join(arguments[:3])}.json"
        caches = {
            name: str(folder / cache / name) for name in ("TRACEFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        }
        if not output.exists() or not output.stat().st_size:
            command = [sys.executable, HERE / "cpu_figures.py", output, heap, *arguments]
            subprocess.run(command, env=os.environ | caches, check=True)
        return json.loads(output.read_text())

    # Each model has caches of its own, so that its first step owes nothing to another's kernels.
    groups = [(KERNELS, "shared"), *(([name], name) for name in MODELS)]
    figures = {
        heap: {
            name: row
            for names, cache in groups
            for name, row in run(heap, "steps", contestants, *names, cache=cache).items()
        }
        for heap in ("default", "warm")
    }
    figures["warm start"] = {
        name: [run("default", "warm_start", name, sample, contestants, cache=name) for sample in "123"]
        for name in MODELS
    }
    figures["growth"] = {
        title: [
            run("default", "growth", what, f"{count}", cache=f"small-{what}"),
            run("default", "growth", what, f"{count}0", f"{count}", cache=f"large-{what}"),
        ]
        for what, (title, count) in GROWTH.items()
    }
    return figures | {"bandwidth": run("warm", "bandwidth"), "calls": run("default", "calls", contestants)}


def speedup(row, *peers, of="step"):
    return min(row[peer][of] for peer in peers if peer in row) / row["tracefuse"][of]


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def summary(figures):
    def mean(names, *peers):
        ratios = [[speedup(figures[heap][name], *peers) for name in names] for heap in ("default", "warm")]
        return [f"{geometric_mean(values):.2f}x (least {min(values):.2f}x)" for values in ratios]

    rows = [
        ["`reported` and `layers`, over eager", *mean(KERNELS, "eager")],
        ["`models`, over eager", *mean(MODELS, "eager")],
    ]
    if "torch.compile" in figures["calls"]:
        rows.append(
            ["`reported` and `layers`, over the faster of eager and torch.compile", *mean(KERNELS, *PEERS)]
        )
        rows.append(["`models`, over torch.compile", *mean(MODELS, "torch.compile")])
    return table(["Speed-up of a step, geometric mean", "Default allocator", "Warm heap"], rows)


def sections(figures):
    default, warm, names = figures["default"], figures["warm"], list(figures["calls"])

    def each(row, of, scale, digits):
        return [f"{row[name][of] * scale:.{digits}f}" if name in row else "wrong" for name in names]

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = (
        f"{processor[1] if processor else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    )
    return {
        "machine": f"Measured on: {machine}, {torch.get_num_threads()} threads, torch {torch.__version__}.",
        "summary": summary(figures),
        "steps": table(
            ["Step, ms", *names, *(f"{name}, warm heap" for name in names)],
            [[f"`{n}`", *each(default[n], "step", 1e3, 2), *each(warm[n], "step", 1e3, 2)] for n in default],
        ),
        "bandwidth": table(
            ["Program", "GB/s", "Copy, GB/s", "Share"],
            [
                [
                    name,
                    f"{row['kernel'] / 1e9:.1f}",
                    f"{row['copy'] / 1e9:.1f}",
                    f"{row['kernel'] / row['copy']:.0%}",
                ]
                for name, row in figures["bandwidth"].items()
            ],
        ),
        "first": table(
            [
                "First step, s",
                *names[1:],
                *(f"{name}, disk cache warm" for name in names[1:]),
                "C++ compiler runs, cache warm",
            ],
            [
                [
                    f"`{n}`",
                    *each(default[n], "first", 1, 1)[1:],
                    *(f"{median(row[name]['first'] for row in rows):.2f}" for name in names[1:]),
                    str(max(row["tracefuse"]["processes"] for row in rows)),
                ]
                for n, rows in figures["warm start"].items()
            ],
        ),
        "calls": table(
            ["Call, µs", *names], [["`x.sin() + 1`", *(f"{figures['calls'][n] * 1e6:.1f}" for n in names)]]
        ),
        "memory": table(
            ["Peak, MiB", *names],
            [[f"`{n}`", *each(row, "peak", 2**-20, 2)] for n, row in default.items() if row["eager"]["peak"]],
        ),
        "growth": table(
            ["Ten times the work", "First step", "Later steps"],
            [
                [title, f"{large['first'] / small['first']:.1f}x", f"{truediv(*large['steps']):.1f}x"]
                for title, (small, large) in figures["growth"].items()
            ],
        ),
    }


def draw(figures, path):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tracefuse"})
    names = [*KERNELS, *MODELS]
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 6), sharex=True, sharey=True, layout="constrained")
    for panel, heap, title in zip(panels, ("default", "warm"), ("Default allocator", "Warm heap")):
        for shift, contestant, colour in ((-0.2, "tracefuse", "#0072b2"), (0.2, "torch.compile", "#e69f00")):
            rows = {
                at: figures[heap][name] for at, name in enumerate(names) if contestant in figures[heap][name]
            }
            ratios = [row["eager"]["step"] / row[contestant]["step"] for row in rows.values()]
            if rows:
                panel.barh([at + shift for at in rows], ratios, 0.4, label=contestant, color=colour)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlabel="speed-up over eager", yticks=range(len(names)), yticklabels=names)
    panels[0].invert_yaxis()
    panels[1].legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def write_sections(sections):
    """Put each text between its marks in the page."""
    text = PAGE.read_text()
    for name, section in sections.items():
        before, _, rest = text.partition(f"<!-- {name} -->")
        text = f"{before}<!-- {name} -->\n{section}\n<!-- end -->{rest.partition('<!-- end -->')[2]}"
        print(section, end="\n\n")
    PAGE.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--folder", type=Path, help="keeps the raw figures and the caches; by default a temporary one"
    )
    parser.add_argument("--without-torch-compile", action="store_true")
    options = parser.parse_args()
    # Building a case resets torch.compile, so it comes last.
    contestants = "eager,tracefuse" + ("" if options.without_torch_compile else ",torch.compile")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        figures = measure(folder, contestants)
    write_sections(sections(figures))
    draw(figures, PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main()
