"""Gradients with respect to one output of a call that another output was computed from.

Autograd sees a call as one node, with no edge between its outputs. A link adds that edge. It passes a
gradient straight on to the fused backward, unless somebody watches an output on its way: with a hook,
`retain_grad` or `autograd.grad`. Only then does it compute the gradient up to there by itself.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.torch_private import _is_checkpoint_valid, _will_engine_execute_node

# (the call's node, an output's position, its cotangent, watched positions) -> the gradients of those
Partial = Callable[[Any, int, Tensor, tuple[int, ...]], list[Tensor | None]]


def linked(
    outputs: tuple[Tensor, ...], feeders: dict[int, list[int]], partial: Partial
) -> tuple[Tensor, ...]:
    result = list(outputs)
    for position, sources in feeders.items():
        facts = outputs[position].grad_fn, position, sources, partial
        result[position] = _apply(facts, outputs[position], *[result[source] for source in sources])
    return tuple(result)


class Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, facts: Any, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.facts, ctx.sources = facts, [(weakref.ref(source), _hooks_of(source)) for source in sources]
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        call, position, sources, partial = ctx.facts
        if cotangent is not None:
            stops_short = not _is_checkpoint_valid() and not _reaches_inputs(call)
            watched = tuple(
                s for s, source in zip(sources, ctx.sources) if stops_short or _is_watched(*source)
            )
            if watched:
                found = dict(zip(watched, partial(call, position, cotangent, watched)))
                return None, None, *map(found.get, sources)
        return None, cotangent, *[None] * len(sources)


_apply = super(torch.autograd.Function, Link).apply  # type: ignore[misc]


def _hooks_of(tensor: Any) -> dict[int, Any]:
    """The table that `register_hook` will fill. It outlives the tensor, as its hooks do."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
        tensor.grad_fn._register_hook_dict(tensor)
    return tensor._backward_hooks


def _is_watched(reference: Callable[[], Tensor | None], hooks: dict[int, Any]) -> bool:
    return bool(hooks) or ((tensor := reference()) is not None and tensor.retains_grad)


def _reaches_inputs(call: Any) -> bool:
    """Whether this run of autograd wants any gradient from beyond the call."""
    try:
        return any(node is not None and _will_engine_execute_node(node) for node, _ in call.next_functions)  # type: ignore[attr-defined]
    except RuntimeError:  # it is asked about a leaf whose gradient `autograd.grad` is to return
        return True
