"""What a drawn program must do alike, compiled and in eager."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from random import Random
from typing import Any

import torch
from torch import Tensor

from tracefuse.reproduce.compare import Facts, differences

from .generate import draw_program
from .program import HALVES, Input, Program, Rehearsal, Unfair, storage


def fair_program(source: Random) -> tuple[Program | None, str]:
    """A program from this source of randomness, and what became of it.

    Eager's backward rejects a program that overwrites a tensor which it saved; its forward is still a test.
    """
    program = draw_program(source)
    if is_fair(program):
        return program, "with gradients" if any(s.grad for s in program.inputs.values()) else "forward only"
    program = replace(program, inputs={name: replace(s, grad="") for name, s in program.inputs.items()})
    return (program, "forward only, as eager rejects the backward") if is_fair(program) else (None, "skipped")


def is_fair(program: Program) -> bool:
    try:
        Rehearsal(program.inputs, program.statements)
        observe(program, program.function())
    except (Unfair, RuntimeError, NameError):
        return False
    return True


def _cotangent(name: str, tensor: Tensor) -> Tensor | None:
    """Some results get no gradient, and the others get theirs in various layouts."""
    seed, rank = int(name[1:]) % 1000 + tensor.numel(), tensor.ndim
    order = tuple(reversed(range(rank))) if seed % 5 == 1 else ()
    spec = Input(tensor.shape, tensor.dtype, seed, order, (0,) * rank if seed % 5 == 2 else ())
    return None if seed % 7 == 3 else spec.make()[0].to(tensor.device)


def observe(program: Program, function: Callable[..., Any], device: str = "cpu") -> Facts:
    """One call and its backward. Stricter than a `Trial`, as the inputs are ours: it sees the whole buffer
    around each, where each alias starts, and gradients from absent and oddly laid out cotangents."""
    made = {name: spec.make(device) for name, spec in program.inputs.items()}
    inputs = {name: tensor for name, (tensor, _, _) in made.items()}
    seen = {**inputs, **dict(zip(program.outputs, function(*inputs.values())))}
    facts: Facts = {}
    firsts: dict[int, tuple[str, int]] = {}
    for name, x in seen.items():
        facts[f"type of {name}"] = x.shape, x.dtype, x.requires_grad
        facts[f"value of {name}"] = made[name][1].detach() if name in made else x.detach()
        if x.numel():
            first, start = firsts.setdefault(storage(x), (name, x.storage_offset()))
            facts[f"strides of {name}"] = [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
            facts[f"alias of {name}"] = first, x.storage_offset() - start
    ends = [
        (x, g) for name, x in seen.items() if x.grad_fn is not None and (g := _cotangent(name, x)) is not None
    ]
    leaves = {name: leaf for name, (_, _, leaf) in made.items() if program.inputs[name].grad}
    if ends and leaves:
        results, cotangents = zip(*ends)
        gradients = torch.autograd.grad(results, [*leaves.values()], cotangents, materialize_grads=True)
        facts |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients)}
    return facts


def program_differences(program: Program, got: Facts, want: Facts) -> dict[str, str]:
    """How the facts differ. Values that are exact in any order of summing get no tolerance."""
    rehearsed = cache(lambda: Rehearsal(program.inputs, program.statements))

    def tolerance(fact: str, expected: Tensor) -> tuple[float, float]:
        kind, _, name = fact.partition(" of ")
        if not expected.is_floating_point() or torch.equal(got[fact], expected):
            return 0, 0
        if kind == "value" and rehearsed().is_exact(name):
            return 0, 0
        own = [
            x for other, x in rehearsed().tensors.items() if int(other[1:]) // 1000 == int(name[1:]) // 1000
        ]
        peak = max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max()))
        # A gradient that passes through a half type rounds there.
        return 0, peak * (1 / 32 if kind == "gradient" and any(x.dtype in HALVES for x in own) else 1e-4)

    return differences(got, want, tolerance)
