"""What a repro script does when it is run."""

import argparse
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tracefuse.compile import jit
from tracefuse.executors import known
from tracefuse.executors.cuda.simulator.executor import SimulatedCudaExecutor
from tracefuse.subjects import original_of
from tracefuse.tracer.reference import memory_of

from .compare import listed
from .script import versions
from .trial import Trial, cotangents_for

Program = tuple[Callable[..., Any], Callable[[], list[Tensor]]]  # a function, and what makes its inputs
_CPU = torch.device("cpu")


def main(
    programs: Sequence[Program],
    executors: Sequence[Any],
    seed: int = 0,
    data: str | Path | None = None,
    **options: Any,
) -> None:
    """Compare each program with eager. It exits with 1 if one differs or fails to compile."""
    parser = argparse.ArgumentParser(description=main.__doc__)
    parser.add_argument(
        "--executors", nargs="+", choices=list(known()), help="check under each of these in turn"
    )
    parser.add_argument("--benchmark", action="store_true", help="also time eager and each executor")
    parser.add_argument("--seed", type=int, default=seed, help="of the made-up inputs")
    given = parser.parse_args()
    saved = torch.load(data, weights_only=True) if data else [None] * len(programs)
    failed = False
    for (program, make), memories in zip(programs, saved, strict=True):
        torch.manual_seed(given.seed)
        trial = _trial(program, make(), memories)
        device = next((x.device for x in trial.snapshot.tensors.values() if not x.is_cpu), _CPU)
        print(f"{program.__name__}, with {versions({str(device)})}")
        for chosen in [[name] for name in given.executors] if given.executors else [executors]:
            failed |= not _check(trial, chosen, device, options)
        if given.benchmark:
            own = [item for item in executors if not isinstance(item, str)]
            _benchmark(trial, given.executors or [*_worth_timing(device), *own], options)
    sys.exit(int(failed))


def _trial(program: Any, inputs: list[Tensor], memories: list[Tensor] | None) -> Trial:
    for x, memory in zip(inputs, memories or ()):
        memory_of(x.data).copy_(memory)
    integers = [x for x in inputs if not (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool)]
    while True:
        trial = Trial(program, inputs, {})
        try:
            trial.eager(is_reference=True)
            return trial
        except (IndexError, RuntimeError):  # a made-up index has met a bound that the trace does not show
            if memories or not any((x > 0).any() for x in integers):
                raise
            for x in integers:
                memory_of(x).div_(2, rounding_mode="trunc")


def _check(trial: Trial, executors: Sequence[Any], device: torch.device, options: dict[str, Any]) -> bool:
    settings = original_of(jit(trial.fn, executors=executors, **options))[1]
    used = [executor for executor in settings.executors if executor.runs_on(device)]
    label = " + ".join(executor.name for executor in used[:-1]) or "torch"
    reasons = [reason for executor in used if (reason := executor.unavailable())]
    if reasons or (len(used) == 1 and len(executors) == 1 and executors[0] != "torch"):
        reason = reasons[0] if reasons else f"the inputs are on {device}"
        print(f"  {executors[0]}: cannot run here: {reason}")
        return False
    verdict = trial.judge(settings)
    if verdict.error is not None:
        traceback.print_exception(verdict.error)
        print(f"  {label}: FAILS with {type(verdict.error).__name__}")
    elif verdict.differences:
        print(f"  {label}: DIFFERS from eager", *listed(verdict.differences).splitlines(), sep="\n    ")
    else:
        print(f"  {label}: matches eager", *verdict.notes, sep="\n    ")
    return verdict.kind is None


def _worth_timing(device: torch.device) -> list[str]:
    real = {name: e for name, e in known().items() if not isinstance(e, SimulatedCudaExecutor)}
    return [name for name, e in real.items() if not e.unavailable() and e.runs_on(device)]


def _benchmark(trial: Trial, executors: Sequence[Any], options: dict[str, Any]) -> None:
    from torch.utils.benchmark import Timer

    sources = [x for x in trial.snapshot.tensors.values() if x.requires_grad]
    cotangents: list[Tensor] = []

    def step(fn: Any) -> None:
        args, _ = trial.arguments()
        if ends := [x for x in fn(*args) if x.grad_fn is not None]:
            cotangents[:] = cotangents or cotangents_for(ends)
            torch.autograd.grad(ends, sources, cotangents, allow_unused=True)

    compiled = {
        getattr(e, "name", e): jit(trial.fn, executors=[e], on_error="raise", **options) for e in executors
    }
    phases = "forward and backward" if sources else "forward"
    print(f"  median time of {phases}, on {torch.get_num_threads()} thread(s):")
    times: list[float] = []
    for name, fn in {"eager": trial.fn, **compiled}.items():
        try:
            step(fn)
            timer = Timer("step(fn)", globals={"step": step, "fn": fn}, num_threads=torch.get_num_threads())
            times.append(timer.blocked_autorange(min_run_time=0.5).median)
            print(f"    {name:12} {times[-1] * 1e3:10.3f} ms  {times[0] / times[-1]:6.2f}x")
        except Exception as error:
            print(f"    {name:12} fails with {type(error).__name__}")
        finally:
            trial.snapshot.restore()
