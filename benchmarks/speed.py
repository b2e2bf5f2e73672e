"""Times whole programs under tracefuse and its peers on the CPU.

    python benchmarks/speed.py [--peers eager,...] [--write] [GROUP or PROGRAM ...]

Each contestant makes the same warm-up calls, whose results must be eager's. Then they take turns on a warm
heap, and the median is kept. Run it on an otherwise idle machine.
"""

import argparse
import io
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import libraries  # noqa: F401 - adds its programs
import torch
from cpu_figures import keep_freed_memory, medians
from cpu_report import table, write_sections
from programs import PROGRAMS
from torch.utils._pytree import tree_leaves

import tracefuse

PEERS = {
    "inference": ["eager", "torch.compile", "ONNX Runtime"],
    "decode": ["eager", "one read"],
    "attention": ["eager", "torch.compile"],
    "everyday": ["eager"],
    "libraries": ["eager"],
}
CHANGING = ("everyday", "libraries")  # their inputs change from call to call, so they warm up for longer
TOLERANCE = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float64: 1e-9}


@dataclass
class Row:
    seconds: dict[str, float]  # of a step, for each contestant that was right
    warm_up: float
    compilations: int

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours."""
        return min(t for name, t in self.seconds.items() if name != "tracefuse") / self.seconds["tracefuse"]


def onnx_runtime(model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    import onnxruntime

    sessions = []

    def run(x: torch.Tensor) -> torch.Tensor:
        if not sessions:
            file, options = io.BytesIO(), onnxruntime.SessionOptions()
            torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"])
            options.intra_op_num_threads = torch.get_num_threads()
            options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next one
            sessions.append(onnxruntime.InferenceSession(file.getvalue(), options))
        return torch.from_numpy(sessions[0].run(None, {"x": x.numpy()})[0])

    return run


def agrees(got: Sequence[torch.Tensor], eager: Sequence[torch.Tensor]) -> bool:
    def is_close(x: torch.Tensor, y: torch.Tensor) -> bool:
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return False
        return bool((x.double() - y).norm() <= TOLERANCE.get(y.dtype, 0) * y.double().norm() + 1e-7)

    return len(got) == len(eager) and all(map(is_close, got, eager))


def measure(name: str, peers: Sequence[str]) -> Row:
    (group, build), ours = PROGRAMS[name], []

    def jit(fn: Any) -> Any:
        ours.append(tracefuse.jit(fn, on_error="raise"))
        return ours[-1]

    jits = {"eager": lambda fn: fn, "torch.compile": torch.compile, "ONNX Runtime": onnx_runtime}
    jits |= {"one read": None, "tracefuse": jit}
    steps, results = {}, {}
    torch.compiler.reset()
    for contestant in (*peers, "tracefuse"):
        torch.manual_seed(0)
        step, start = build(jits[contestant]), time.perf_counter()
        calls = range(12 if group in CHANGING else 2)
        results[contestant] = [x.detach().clone() for _ in calls for x in tree_leaves(step())]
        warm_up = time.perf_counter() - start
        if contestant == "one read" or agrees(results[contestant], results["eager"]):
            steps[contestant] = step
    assert "tracefuse" in steps, f"{name}: the results are not eager's"
    return Row(medians(steps, 3 if group == "decode" else 7), warm_up, sum(map(tracefuse.cache_misses, ours)))


def section(rows: dict[str, Row], peers: Sequence[str]) -> str:
    names = [*peers, "tracefuse"]
    lines = [
        [
            f"`{name}`",
            *(f"{row.seconds[n] * 1e3:.2f}" if n in row.seconds else "wrong" for n in names),
            f"{row.ratio:.2f}x",
            str(row.compilations),
        ]
        for name, row in rows.items()
    ]
    mean = geometric_mean(row.ratio for row in rows.values())
    lines.append(["Geometric mean", *[""] * len(names), f"**{mean:.2f}x**", ""])
    return table(["Step, ms", *names, "Against the fastest", "Compilations"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(PEERS), help="by default all")
    parser.add_argument("--peers", type=lambda text: text.split(","), help="eager first")
    parser.add_argument("--write", action="store_true", help="put whole groups into docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.names) - {*PEERS, *PROGRAMS}:
        parser.error(f"no such group or program: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    keep_freed_memory()
    for group, usual in PEERS.items():
        peers, rows = options.peers or usual, {}
        for name in (n for n, (own, _) in PROGRAMS.items() if own == group and {n, own} & {*options.names}):
            row = rows[name] = measure(name, peers)
            print(f"{name}: {row.ratio:.2f}x, after a warm-up of {row.warm_up:.1f} s", flush=True)
        if options.write and group in options.names:
            write_sections({group: section(rows, peers)})
        elif rows:
            print(section(rows, peers), end="\n\n")


if __name__ == "__main__":
    main()
