"""A script that runs a trace through tracefuse again, on made-up data."""

import traceback
from pathlib import Path
from typing import Any

import torch

from tracefuse.executors import cache
from tracefuse.tracer.expr import Variable, hint
from tracefuse.tracer.printing import identifier
from tracefuse.tracer.trace import Trace


def write_repro(trace: Any, executors: Any, error: Exception) -> Path:
    if not isinstance(trace, Trace):
        trace, executors = trace.trace, [executor.name for executor in executors.executors]
    trace = trace.after(trace.stage, trace.ops, boxed=False, name="program")
    tensors = [
        f"example({[*map(hint, x.shape)]}, {[*map(hint, x.type.strides)]}, {x.dtype}, {str(x.device)!r})"
        for x in trace.inputs
    ]
    scalars = [str(scalar.hint) if isinstance(scalar, Variable) else "0.5" for scalar in trace.scalars]
    report = "".join(traceback.format_exception(error))
    lines = [
        f"# With torch {torch.__version__}, tracefuse failed on the trace below:",
        *(f"#   {ascii(line)[1:-1]}" for line in report.splitlines()),
        trace.python(standalone=True),
        "import tracefuse",
        "",
        "def example(shape, strides, dtype, device):",
        "    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))",
        "    return torch.rand(span, device=device).to(dtype).as_strided(shape, strides)",
        "",
        f"inputs = [{', '.join([*tensors, *scalars])}]",
        f"executors = {list(executors)!r}",
        f"compiled = tracefuse.jit({identifier(trace.name)}, executors=executors, on_error='raise')",
        "compiled(*inputs)",
        "",
    ]
    text = "\n".join(lines)
    return cache.store(f"repro_{cache.key(text)}.py", text.encode())
