"""Says which stage of the compiler, and which kernels, a wrong result comes from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracefuse.compile import last_entries
from tracefuse.executors.fusion.executor import is_region
from tracefuse.function import JitFunction
from tracefuse.runtime.entry import Entry
from tracefuse.settings import Settings
from tracefuse.subjects import as_standalone, without_graphs
from tracefuse.tracer.errors import SourceLine
from tracefuse.tracer.torch_private import _DisableAutocast
from tracefuse.tracer.trace import flatten, with_inner
from tracefuse.tracer.traits import draws

from .case import Case, copied
from .compare import by_magnitude, differences
from .trial import cotangents_for


def kernels_of(compiled: JitFunction, lines: Sequence[SourceLine]) -> list[str]:
    names = []
    for entry in last_entries(compiled) if compiled._last is not None else ():
        backwards = filter(None, (node.last_backward for node in entry.program.tape.nodes))
        for stages in (entry.stages, *(backward.stages for backward in backwards)):
            regions = (op for op in with_inner(stages[-1].ops, without_graphs) if is_region(op))
            names += [op.symbol.name for op in regions if any(child.line in lines for child in op.children)]
    return list(dict.fromkeys(names))


def first_bad_stage(case: Case, settings: Settings) -> str:
    """The first stage whose primitives, run by torch, give a wrong result. Empty if that cannot be told."""
    compiled, args = JitFunction(case.function(), settings), case.arguments()
    try:
        with torch.enable_grad(), _DisableAutocast(), torch.random.fork_rng():
            compiled(*case.arguments())
            (entry,) = last_entries(compiled)
            inputs = entry.check(tuple(args), {})[0]  # type: ignore[index]
            scalars: Any = entry.scalars(*inputs) if entry.scalars else ()
            tensors = inputs[: len(entry.capture.trace.inputs)]
            return _first_bad(as_standalone(entry), tensors, scalars, settings)
    except Exception:  # it is not one graph, or has a stage that torch cannot run
        return ""


def _first_bad(entry: Entry, inputs: list[Tensor], scalars: Sequence[Any], settings: Settings) -> str:
    stages, signature = entry.stages, entry.program.signature
    if any(draws(op) for op in flatten(stages[0].ops)):
        return ""
    want = list(stages[0].python_callable()(*inputs, *scalars))
    count, ends = len(want), [x for x, flag in zip(want, signature.differentiable) if flag]
    cotangents = [torch.empty_like(x).copy_(g) for x, g in zip(ends, cotangents_for(ends))]
    sources = [x for x, flag in zip(inputs, signature.requires_grad) if flag]
    want += torch.autograd.grad(ends, sources, cotangents, materialize_grads=True) if ends else ()
    fused = [e.name for e in settings.executors[:-1] if any(stage.stage == e.name for stage in stages)]
    for stage in stages[1:]:
        if stage.stage in (*fused, "compile bodies", "torch"):
            break
        given = [*map(copied, inputs), *cotangents][: len(stage.inputs)]
        got = stage.after("parts", flatten(stage.ops)).python_callable()(*given, *scalars)
        if _differ(got, want if len(given) > len(inputs) else want[:count]):
            return f"the stage {stage.stage!r}"
    suspects = [f"the code of the executor {name!r}" for name in fused]
    with torch.no_grad():
        if ends and not _differ(entry.program.forward(*map(copied, inputs), *scalars), want[:count]):
            suspects.append("the passes of backward")
    return " or ".join(suspects)


def _differ(got: Sequence[Any], want: Sequence[Any]) -> bool:
    """Whether any pair differs. Each is named as a gradient, so that None counts as zeros."""
    pairs = {f"gradient {at}": pair for at, pair in enumerate(zip(got, want))}
    return any(differences({name: a}, {name: b}, by_magnitude) for name, (a, b) in pairs.items())
