"""`export`: a compiled call as one Python file and its kernels' sources, which need only torch to run."""

import io
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tracefuse.compile import function_of, last_entries
from tracefuse.executors.cpu.executor import CpuExecutor
from tracefuse.executors.cuda.executor import CudaExecutor
from tracefuse.executors.torch_executor import TorchExecutor
from tracefuse.files import place, write_files
from tracefuse.function import JitFunction
from tracefuse.integrations import dynamo
from tracefuse.reproduce.trial import Trial
from tracefuse.runtime.fallback import Split
from tracefuse.subjects import as_last_run, as_standalone, compiled_again, passes_arguments_on
from tracefuse.tracer.errors import TracefuseError, TracefuseWarning

from .writer import Writer


@passes_arguments_on
def export(
    fn: Any,
    /,
    folder: str | os.PathLike[str],
    *args: Any,
    weights: bool = True,
    overwrite: bool = False,
    **kwargs: Any,
) -> Path:
    """Write the last call of a compiled function as `program.py` and its kernels' sources. Return that file.

    Its function `run` takes the same arguments, supports `.backward()`, and does not need tracefuse.
    Given arguments, it exports that call instead, and leaves all state as it was.

    weights: save the parameters, buffers and other tensors that the program reads, as `state.pt`.
    overwrite: also replace other weights, and files that tracefuse did not write or that were edited since.

    `run` takes no modules. It repeats the writes to tensors, and to the lists, dicts and objects that it is
    given. A new object of a class such as `ModelOutput` becomes a dict whose keys are also attributes. If
    only some outputs get a gradient, and not just the first, the missing ones count as zeros, which can turn
    an infinite derivative into NaN. There are no second derivatives.

    A warning names writes to other Python objects, which are left out (a tensor attribute that the program
    reads and assigns is kept up to date in `STATE`), and an executor of your own, whose ops the built-in ones
    take. What "cuda-sim" compiled is exported with the simulator.

    It raises `TracefuseError` for a call with graph breaks, for a transform that leaves objects of its own in
    the program, and for a function that changes a set or deque that it was given, leaves a new `.grad` behind
    or draws from your own `torch.Generator`. What `torch.compile` returned needs arguments.
    """
    (original, settings), folder = as_last_run(fn), place(folder)
    if not (args or kwargs) and dynamo.settings_of(fn) is not None:
        raise TypeError("Dynamo's graphs cannot be exported, so give export the arguments of the call too")
    if args or kwargs or function_of(fn) is None:
        trial, fn = Trial(original, args, kwargs), JitFunction(original, replace(settings, on_error="raise"))
        trial.call(fn)
    entries, last = last_entries(function_of(fn)), function_of(fn)._last  # type: ignore[union-attr]
    if len(entries) != 1 or isinstance(last, Split):
        raise TracefuseError(f"only a call that is one graph can be exported, and this one is not: {last}")
    if entries[0].capture.has_subclasses:
        raise TracefuseError("cannot export a call that takes or returns a tensor subclass")
    entry, notes = entries[0], []
    ours = [e for e in settings.executors if isinstance(e, CpuExecutor | CudaExecutor | TorchExecutor)]
    ran = {stage.stage for stage in entry.stages}
    if others := [e.name for e in settings.executors if e not in ours and e.name in ran]:
        notes.append(f"the export computes what the executor {others[0]!r} ran without it")
        entry = compiled_again(entry, replace(settings, executors=ours))
    writer = Writer(as_standalone(entry), weights)
    sources = {"program.py": writer.program(), **writer.kernels.sources}
    files = {name: text.encode() for name, text in sources.items()}
    if writer.has_weights:
        torch.save({name: _saved(x) for name, x in writer.arguments.state.items()}, saved := io.BytesIO())
        files["state.pt"] = saved.getvalue()
    write_files({Path(folder, name): data for name, data in files.items()}, overwrite)
    if left_out := writer.results.left_out:
        notes.append(f"the export does not repeat the writes to {', '.join(left_out[:5])}")
    for note in notes:
        warnings.warn(f"tracefuse: {note}", TracefuseWarning, stacklevel=3)
    return Path(folder, "program.py")


def _saved(x: Any) -> Any:
    return x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
