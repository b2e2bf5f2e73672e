"""The text of an export's `program.py`."""

import ast
import inspect
from dataclasses import replace
from typing import Any

import torch

from tracefuse.executors.build.samples import example
from tracefuse.pipeline import compile_backward
from tracefuse.reproduce.bundle import Bundle, BundledPrinter
from tracefuse.reproduce.case import Case, number_of
from tracefuse.reproduce.script import comments, custom_operator_notes, versions
from tracefuse.runtime.entry import Entry
from tracefuse.runtime.program import Program
from tracefuse.subjects import without_graphs
from tracefuse.tracer.expr import Expr
from tracefuse.tracer.rewrite import everywhere
from tracefuse.tracer.torch_private import _DisableAutocast
from tracefuse.tracer.trace import Trace, with_inner

from . import standalone
from .arguments import Arguments
from .kernels import Kernels
from .results import Results

_RESERVED = "run _call forward backward backward_of_first effects scalars_of Function STATE values inputs"


def _final_traces(program: Program) -> dict[str, Trace]:
    traces = {"forward": program.stages[-1]}
    for node in program.tape.nodes:
        traces["backward"] = compile_backward(program, node, is_last=False).stages[-1]
        if len(node.cotangents) > 1:  # mostly a loss, beside results that get no gradient
            first = (node.cotangents[0].strides, *[None] * (len(node.cotangents) - 1))
            traces["backward_of_first"] = compile_backward(program, node, first, is_last=False).stages[-1]
    return {name: everywhere(_opened, trace) for name, trace in traces.items()}


def _opened(trace: Trace) -> Trace:
    return trace.after(trace.stage, without_graphs(trace.ops))


class Writer:
    def __init__(self, entry: Entry, weights: bool) -> None:
        self.entry, self.capture, self.compiled = entry, entry.capture, entry.program
        self.traces = _final_traces(entry.program)
        self.ops = [op for trace in self.traces.values() for op in with_inner(trace.ops)]
        scalars = (*entry.capture.trace.scalars, *self.traces["forward"].scalars)
        self.bundle = Bundle(*_RESERVED.split(), *(scalar.name for scalar in scalars))
        self.kernels = Kernels(self.ops, self.bundle)
        self.arguments = Arguments(entry.capture, self.bundle)
        self.results = Results(entry.capture, self.arguments, self.bundle)
        self.has_weights = weights and bool(self.arguments.state)

    def program(self) -> str:
        bundle = self.bundle
        *printed, effects = (
            "\n".join(BundledPrinter(replace(trace, name=name), bundle).definition())
            for name, trace in (*self.traces.items(), ("effects", self.capture.effects))
        )
        parts = [self._run(), *printed, *self.kernels.launchers, self._call(), effects]
        parts += [self._function()] if self.compiled.trains else []
        parts += [self._scalars()] if self.entry.scalars else []
        saved = f"torch.load({bundle.spell_global(vars(standalone), 'HERE')} / 'state.pt', weights_only=True)"
        state = f"STATE = {bundle.spell(standalone.State)}({saved if self.has_weights else ''})"
        setup = [*self.kernels.loading(), state]
        main = self._main()
        helpers = ["# Helpers, copied from tracefuse.", *bundle.definitions]
        devices = {str(value.device) for op in self.capture.trace.ops for value in op.outputs}
        header = [
            f"{self.capture.trace.name}, exported with {versions(devices)}.",
            "",
            f"run({', '.join(self.arguments.parameters)}) calls it.",
            "STATE has the other tensors that it reads, by name.",
            "Edit this file and the kernels beside it: a changed kernel is built again on import.",
            *custom_operator_notes(self.ops),
        ]
        top = "\n".join([*comments(header), "", *bundle.import_lines(), "", "aten = torch.ops.aten"])
        return "\n\n\n".join([top, *parts, *helpers, "\n".join(setup), main]) + "\n"

    def _run(self) -> str:
        arguments, results = self.arguments, self.results
        call = _values_from([arguments.expression(item.path) for item in self.capture.inputs])
        head = f"def run({', '.join(arguments.parameters)}):"
        return "\n    ".join([head, *arguments.guards(), *results.before, call, *results.after])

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
        if not self.entry.scalars:
            lines.append("scalars = ()")
        else:
            lines += [
                f"scalars = scalars_of(*tensors, *inputs[{count}:])",
                "if scalars is None:",
                "    raise ValueError('these sizes, strides or numbers break a condition in scalars_of')",
            ]
        if self.compiled.trains:
            lines += [f"with {spell(_DisableAutocast)}():", "    outputs = Function.apply(scalars, *tensors)"]
        else:
            lines.append(f"with {spell(_DisableAutocast)}(), torch.no_grad():")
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
            for p, t in zip(positions, program.tape.nodes[0].cotangents)
        )
        lines = [f"cotangents, chosen = [{first}], backward{'_of_first' if others else ''}"]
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
        ctx.save_for_backward(*results[{program.outputs + len(program.tape.draws)}:])
        ctx.mark_non_differentiable({", ".join(constant)})
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, *arriving):
        [{", ".join(scalar.name for scalar in program.stages[-1].scalars)}] = ctx.scalars
        {choice}
        with {spell(_DisableAutocast)}():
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
        calls = enumerate(case.example_arguments(self.bundle))
        texts = [f"{spell(example)}({text}){'.clone()' if at in case.tracked else ''}" for at, text in calls]
        for item in self.capture.inputs[len(texts) :]:
            is_tensor = isinstance(item.fake, torch.Tensor)
            texts.append(f"torch.zeros({item.shape})" if is_tensor else spell(number_of(item.fake)))
        lines = ['if __name__ == "__main__":  # a trial on made-up numbers', _values_from(texts)]
        if self.compiled.trains:
            lines.append("sum(x.real.sum() for x in values if getattr(x, 'requires_grad', False)).backward()")
        return "\n    ".join([*lines, "print(*values, sep='\\n')"])


def _values_from(inputs: list[str]) -> str:
    listed = "".join(f"        {text},\n" for text in inputs)
    return f"values = _call(\n{listed}    )" if inputs else "values = _call()"
