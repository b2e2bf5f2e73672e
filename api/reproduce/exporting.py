"""`export`: a compiled call as one Python file and its kernels' sources, which need only torch to run."""

import ast
import inspect
import io
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from tracefuse import dynamo
from tracefuse.compile import function_of, last_entries
from tracefuse.entry import Entry
from tracefuse.executors import cache, toolchain
from tracefuse.executors.cpu import build
from tracefuse.executors.cpu.executor import CpuExecutor, bind, slots_of
from tracefuse.executors.cuda import launch, nvrtc, simulator
from tracefuse.executors.cuda.executor import CudaExecutor, SimulatedCudaExecutor
from tracefuse.executors.fusion.region import is_region
from tracefuse.executors.torch_executor import TorchExecutor
from tracefuse.function import JitFunction
from tracefuse.refusals import Split
from tracefuse.subjects import as_last_run, compiled_again, passes_arguments_on
from tracefuse.tracer.errors import TracefuseError, TracefuseWarning
from tracefuse.tracer.expr import Expr
from tracefuse.tracer.trace import Trace, flatten

from . import standalone
from .bundle import Bundle, BundledPrinter
from .case import Case, number_of
from .files import place, write_files
from .interface import Interface
from .made_up import example
from .script import comments, custom_operator_notes, versions
from .trial import Trial

_RESERVED = (
    "run _call forward backward backward_of_first effects scalars_of Function STATE values inputs".split()
)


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
    overwrite: also replace files that tracefuse did not write, or that were edited since.
    """
    (original, settings), folder = as_last_run(fn), place(folder)
    if not (args or kwargs) and dynamo.settings_of(fn) is not None:
        raise TypeError("Dynamo's graphs cannot be exported, so give export the arguments of the call too")
    if args or kwargs or function_of(fn) is None:
        trial, fn = Trial(original, args, kwargs), JitFunction(original, replace(settings, on_error="raise"))
        trial.call(fn)
    entries, last = last_entries(fn), function_of(fn).last  # type: ignore[union-attr]
    if len(entries) != 1 or isinstance(last, Split):
        raise TracefuseError(f"only a call that is one graph can be exported, and this one is not: {last}")
    entry, notes = entries[0], []
    ours = [e for e in settings.executors if isinstance(e, CpuExecutor | CudaExecutor | TorchExecutor)]
    ran = {stage.stage for stage in entry.stages}
    if others := [e.name for e in settings.executors if e not in ours and e.name in ran]:
        notes.append(f"the export computes what the executor {others[0]!r} ran without it")
        entry = compiled_again(entry, replace(settings, executors=ours))
    writer = _Writer(entry, original, weights)
    files = {"program.py": writer.program().encode(), **{n: t.encode() for n, t in writer.sources.items()}}
    if writer.has_weights:
        torch.save({name: _saved(x) for name, x in writer.interface.state.items()}, saved := io.BytesIO())
        files["state.pt"] = saved.getvalue()
    write_files({Path(folder, name): data for name, data in files.items()}, overwrite)
    if writer.left_out:
        notes.append(f"the export does not repeat the writes to {', '.join(writer.left_out[:5])}")
    for note in notes:
        warnings.warn(f"tracefuse: {note}", TracefuseWarning, stacklevel=3)
    return Path(folder, "program.py")


def _saved(x: Any) -> Any:
    return x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x


class _Writer:
    def __init__(self, entry: Entry, fn: Any, weights: bool) -> None:
        self.entry, self.capture, self.compiled = entry, entry.capture, entry.program
        self.bundle = bundle = Bundle(*_RESERVED, *(scalar.name for scalar in entry.capture.trace.scalars))
        self.interface = Interface(entry.capture, fn, bundle)
        self.has_weights = weights and bool(self.interface.state)
        self.sources: dict[str, str] = {}
        self.left_out: list[str] = []
        self._kernels: dict[tuple[Any, torch.device], dict[str, Any]] = {}
        bundle.swap(toolchain.load_libraries, standalone.load_libraries)
        bundle.swap(cache.lookup, standalone.lookup)
        bundle.swap(cache.store, standalone.store)

    def program(self) -> str:
        program, bundle = self.compiled, self.bundle
        traces = {"forward": program.stages[-1]}
        if program.trains:
            last = program.last_backward
            traces["backward"] = program.backward(is_last=False).stages[-1]
            if len(program.cotangents) > 1:  # mostly a loss, beside results that get no gradient
                first = (program.cotangents[0].strides, *[None] * (len(program.cotangents) - 1))
                traces["backward_of_first"] = program.backward(first, is_last=False).stages[-1]
            program.last_backward = last
        traces = {name: _without_graphs(trace) for name, trace in traces.items()}
        bundle.taken |= {scalar.name for scalar in traces["forward"].scalars}
        launchers = self._launchers(traces)
        printed = [
            self._printed(name, trace) for name, trace in (*traces.items(), ("effects", self.capture.effects))
        ]
        parts = [self._run(), *printed[:-1], *launchers, self._call(), printed[-1]]
        parts += [self._function()] if program.trains else []
        parts += [self._scalars()] if self.entry.scalars else []
        saved = f"torch.load({bundle.spell_global(vars(standalone), 'HERE')} / 'state.pt', weights_only=True)"
        setup = [*self._loading(), f"STATE = {bundle.spell(standalone.State)}({saved * self.has_weights})"]
        main = self._main()
        helpers = ["# Helpers, copied from tracefuse.", *bundle.definitions]
        devices = {str(value.device) for op in self.capture.trace.ops for value in op.outputs}
        header = [
            f"{self.capture.trace.name}, exported with {versions(devices)}.",
            "",
            f"run({', '.join(self.interface.parameters)}) calls it.",
            "STATE has the other tensors that it reads, by name.",
            "Edit this file and the kernels beside it: a changed kernel is built again on import.",
            *custom_operator_notes(op for trace in traces.values() for op in trace.ops),
        ]
        top = "\n".join([*comments(header), "", *bundle.import_lines(), "", "aten = torch.ops.aten"])
        return "\n\n\n".join([top, *parts, *helpers, "\n".join(setup), main]) + "\n"

    def _printed(self, name: str, trace: Trace) -> str:
        return "\n".join(BundledPrinter(replace(trace, name=name), self.bundle).definition())

    # Kernels

    def _launchers(self, traces: dict[str, Trace]) -> list[str]:
        """The function of each region, as its executor wrote it."""
        bundle, texts, done = self.bundle, [], set()
        for op in (op for trace in traces.values() for op in trace.ops if is_region(op)):
            symbol: Any = op.symbol
            if symbol.run in done:
                continue
            done.add(symbol.run)
            for kernel in symbol.kernels:
                self._kernels.setdefault((symbol.executor, op.outputs[0].device), {})[kernel.name] = kernel
                bundle.swap(symbol.run.__globals__[kernel.name], kernel.name)
                bundle.taken.add(kernel.name)
            bundle.spell(symbol.run, f"launch_{symbol.name}")
            texts.append(bundle.definitions.pop())
        return texts

    def _loading(self) -> Iterator[str]:
        spell = self.bundle.spell
        for (executor, device), kernels in self._kernels.items():
            is_cpu = isinstance(executor, CpuExecutor)
            header, suffix = ("prelude.h", "cpp") if is_cpu else ("prelude.cuh", "cu")
            self.sources[header] = executor.prelude
            self.bundle.swap(
                build.PRELUDE if is_cpu else nvrtc.PRELUDE, f"{spell(standalone.source)}({header!r})"
            )
            self.sources |= {f"{n}.{suffix}": f'#include "{header}"\n{k.body}' for n, k in kernels.items()}
            files = "".join(f"    '{name}.{suffix}',\n" for name in kernels)
            yield f"_files = [\n{files}]"
            read = spell(standalone.source)
            pairs = f"[(file.removesuffix('.cu'), {read}(file)) for file in _files]"
            if is_cpu:
                yield f"_built = {spell(build.load)}([{read}(file) for file in _files])"
            elif isinstance(executor, SimulatedCudaExecutor):
                self.sources["simulator.h"] = (
                    resources.files(simulator.__package__).joinpath("simulator.h").read_text()
                )
                yield f"_built = list(map({spell(standalone.simulated)}, {spell(simulator.load)}({pairs})))"
            else:
                yield f"_built = {spell(launch.load)}({pairs}, {launch.ordinal(device)})"
            for position, (name, kernel) in enumerate(kernels.items()):
                built = f"_built[{position}]"
                built = f"{spell(bind)}({built}, {name!r}, {slots_of(kernel)!r})" if is_cpu else built
                yield f"{name} = {built}"

    # What happens around forward and backward

    def _run(self) -> str:
        interface = self.interface
        inputs = "".join(f"        {text},\n" for text in interface.sources())
        ending, self.left_out = interface.ending()
        body = [
            *interface.guards(),
            f"values = _call(\n{inputs}    )" if inputs else "values = _call()",
            *ending,
        ]
        return "\n    ".join([f"def run({', '.join(interface.parameters)}):", *body])

    def _call(self) -> str:
        capture, spell = self.capture, self.bundle.spell
        count, lines = len(capture.trace.inputs), ["def _call(*inputs):", "tensors = ["]
        for position, (value, item) in enumerate(zip(self.compiled.stages[-1].inputs, capture.inputs)):
            shape = tuple(None if isinstance(size, Expr) else size for size in value.shape)
            layout: Any = value.type.strides
            if any(isinstance(size, Expr) for size in (*value.shape, *layout)):
                layout = value.type.order if None in shape and value.type.is_dense else None
            grad = capture.requires_grad[position] or item.fake.requires_grad
            facts = spell([item.path, shape, layout, value.dtype, str(value.device), grad])[1:-1]
            lines.append(f"    {spell(standalone.fitted)}(inputs[{position}], {facts}),")
        lines.append("]")
        if capture.mutated:
            lines.append(f"{spell(standalone.require_apart)}(inputs[:{count}], {list(capture.mutated)})")
        lines.append(
            f"scalars = {f'scalars_of(*tensors, *inputs[{count}:])' if self.entry.scalars else '()'}"
        )
        if self.entry.scalars:
            lines += [
                "if scalars is None:",
                "    raise ValueError('these sizes, strides or numbers break a condition in scalars_of')",
            ]
        if self.compiled.trains:
            lines += ["with torch._C._DisableAutocast():", "    outputs = Function.apply(scalars, *tensors)"]
        else:
            lines.append("with torch._C._DisableAutocast(), torch.no_grad():")
            lines.append(f"    outputs = {spell(standalone.fresh)}(forward(*tensors, *scalars))")
        lines.append(f"return effects(*inputs[:{count}], *outputs, *scalars)")
        return "\n    ".join(lines)

    def _function(self) -> str:
        program, spell, signature = self.compiled, self.bundle.spell, self.compiled.signature
        constant = [f"outputs[{p}]" for p, flag in enumerate(signature.differentiable) if not flag]
        positions = [p for p, flag in enumerate(signature.differentiable) if flag]
        given = spell(standalone.cotangent)
        first, *others = (
            f"{given}(arriving[{p}], {t.shape}, {t.strides}, {t.dtype}, {str(t.device)!r})"
            for p, t in zip(positions, program.cotangents)
        )
        lines = [f"cotangents, chosen = [{first}], backward{'_of_first' * bool(others)}"]
        if others:
            lines.append(f"if any(arriving[position] is not None for position in {positions[1:]}):")
            lines += ["    chosen = backward", *(f"    cotangents.append({text})" for text in others)]
        choice = "\n        ".join(lines)
        return f"""class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scalars, *inputs):
        results = forward(*inputs, *scalars)
        outputs = {spell(standalone.fresh)}(results[:{program.outputs}])
        ctx.scalars = scalars
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results[{program.outputs + len(program.draws)}:])
        ctx.mark_non_differentiable({", ".join(constant)})
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, *arriving):
        [{", ".join(scalar.name for scalar in program.stages[-1].scalars)}] = ctx.scalars
        {choice}
        with torch._C._DisableAutocast():
            gradients = iter(chosen([*ctx.saved_tensors, *cotangents], *ctx.scalars))
        differentiated = {spell([int(flag) for flag in signature.requires_grad])}
        return (None, *[next(gradients) if flag else None for flag in differentiated])"""

    def _scalars(self) -> str:
        """The recorder's own function, less the test of whether a later backward has assumed more."""
        function = self.capture.scalars_function()
        node: Any = ast.parse(inspect.getsource(function)).body[0]
        node.name, node.body[0].body = "scalars_of", node.body[0].body[1:]
        return self.bundle.relinked(node, function.__globals__, {})

    def _main(self) -> str:
        spell, case = self.bundle.spell, Case.of(self.capture)
        texts: list[str] = []
        for args, keywords in case.specs():
            given = [*map(spell, args), *(f"{key}={spell(value)}" for key, value in keywords.items())]
            texts.append(f"{spell(example)}({', '.join(given)}){'.clone()' * (len(texts) in case.tracked)}")
        for item in self.capture.inputs[len(texts) :]:
            is_tensor = isinstance(item.fake, torch.Tensor)
            texts.append(f"torch.zeros({item.shape})" if is_tensor else spell(number_of(item.fake)))
        made = "".join(f"        {text},\n" for text in texts)
        lines = ['if __name__ == "__main__":  # a trial on made-up numbers', f"values = _call(\n{made}    )"]
        if self.compiled.trains:
            lines.append("sum(x.real.sum() for x in values if getattr(x, 'requires_grad', False)).backward()")
        return "\n    ".join([*lines, "print(*values, sep='\\n')"])


def _without_graphs(trace: Trace) -> Trace:
    """A CUDA graph is exported as the launches that it replays."""
    return trace.after(trace.stage, flatten(trace.ops, keep=lambda op: not any(map(is_region, op.children))))
