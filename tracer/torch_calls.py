"""Symbols for torch's own functions and operators."""

import keyword
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import reference
from .errors import FailedAssertion
from .printing import identifier
from .torch_private import OpOverload, _dispatch_has_kernel_for_dispatch_key
from .trace import Kind, Symbol, map_leaves

aten = torch.ops.aten

# Views that their schemas do not declare.
_UNDECLARED_VIEWS = {
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
}
# These update their running statistics (arguments 3 and 4) in training, and their schemas do not say so.
BATCH_NORMS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default}

# A tensor that the program spelled out, as in `torch.tensor([1, 2])`. It is never written or handed out.
constant = Symbol("torch_calls.constant", Kind.OPAQUE, lambda tensor: tensor)

# A plain copy of an input that is lazily conjugated or negated. Kernels would read its memory as it lies.
resolve = Symbol("torch_calls.resolve", Kind.OPAQUE, torch.clone)


def _update(target: Tensor, value: Tensor, tracked: bool, counted: bool) -> None:
    if not tracked and value.data_ptr() == target.data_ptr():  # a kernel has written there already
        if counted:
            torch.autograd.graph.increment_version(target)
        return
    with torch.set_grad_enabled(tracked):
        (target if counted else target.data).copy_(value)


# Writes an input's final value into it: `tracked` if autograd saw the writes, `counted` if its version did.
update = Symbol("torch_calls.update", Kind.OPAQUE, _update)


def _require(condition: Tensor, answer: bool) -> None:
    if bool(condition) is not answer:
        raise FailedAssertion("a check that the program makes on its tensors has failed")


# An `assert`, or an `if` that only raises. The recording goes on as if it passed.
require = Symbol("torch_calls.require", Kind.OPAQUE, _require)


def _printable(name: str) -> str:
    plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))
    return name if plain else identifier(name)


def is_view(op: OpOverload) -> bool:
    return op.is_view or op in _UNDECLARED_VIEWS


def is_random(op: OpOverload) -> bool:
    """Whether `op` draws. CUDA's attention backward has the tag, but only repeats its forward's draw."""
    return torch.Tag.nondeterministic_seeded in op.tags and "_backward" not in op.__name__


@cache
def operator(op: OpOverload) -> Symbol:
    """The symbol of an ATen or custom operator that changes no argument."""
    name = _printable(str(op) if op.namespace == "aten" else f"torch.ops.{op}")
    return Symbol(name, Kind.VIEW if is_view(op) else Kind.OPAQUE, op, random=is_random(op))


@cache
def function(func: Callable[..., Any]) -> Symbol | None:
    """The symbol of a torch function as users call it, such as `torch.nn.functional.gelu`."""
    if isinstance(func, OpOverload):
        return None
    name = torch.overrides.resolve_name(func)
    return Symbol(_printable(name), Kind.OPAQUE, func) if name and name.startswith("torch.") else None


@cache
def _declared_writes(op: OpOverload) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(op._schema.arguments)
    return tuple((i, a.name) for i, a in arguments if a.alias_info is not None and a.alias_info.is_write)


def written_slots(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int | str, ...]:
    """The positions and keywords of the arguments that this call changes."""
    if op in BATCH_NORMS:
        return tuple(i for i in (3, 4) if args[5] and args[i] is not None)
    slots = (i if i < len(args) else name for i, name in _declared_writes(op))
    return tuple(s for s in slots if (args[s] if isinstance(s, int) else kwargs.get(s)) is not None)


@cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add` for `add_` and `add.out`: the operator that returns what `op` writes, and changes nothing."""
    name = op.overloadpacket.__name__
    in_place = [i for i, _ in _declared_writes(op)] == [0] and name.endswith("_")
    wanted = [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]
    if op.namespace != "aten" or not (
        in_place or len(wanted) + len(_declared_writes(op)) == len(op._schema.arguments)
    ):
        return None
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None) or getattr(aten, f"{name}_functional", None)
    for candidate in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        schema = candidate._schema
        matches = [(a.name, str(a.type)) for a in schema.arguments] == wanted
        if matches and not schema.is_mutable and len(schema.returns) == len(_declared_writes(op)):
            composite = _dispatch_has_kernel_for_dispatch_key(candidate.name(), "CompositeImplicitAutograd")
            return None if composite else candidate
    return None


@cache
def on_copies(op: OpOverload, slots: tuple[int | str, ...]) -> Symbol:
    """A pure form of any operator: it runs on copies of the arguments at `slots`.

    The result is those copies, then the operator's own results that are not among them.
    """

    def copy(x: Tensor) -> Tensor:
        """The order in which random numbers fill a tensor depends on its gaps too."""
        return reference.copy(x, x.stride()) if is_random(op) else x.clone()

    def run(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        arguments.update({slot: map_leaves(arguments[slot], Tensor, copy) for slot in slots})
        copies = tuple(arguments[slot] for slot in slots)
        result = op(*[arguments.pop(i) for i in range(len(args))], **arguments)
        return copies, fresh_results(op, result)

    run.operator, run.slots = op, slots  # type: ignore[attr-defined]
    return Symbol(
        identifier(f"{op.overloadpacket.__name__}_on_copies"), Kind.OPAQUE, run, random=is_random(op)
    )


def with_defaults(op: OpOverload, pure: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`args`, and the defaults of `op` that its pure form lacks, such as the `p` of `bernoulli_`."""
    pairs = list(zip(op._schema.arguments, pure._schema.arguments))[len(args) :]
    return (
        *args,
        *(own.default_value for own, other in pairs if not (other.has_default_value() or own.kwarg_only)),
    )


def fresh_results(op: OpOverload, result: Any) -> tuple[Any, ...]:
    """The results of a call that are not its own arguments handed back."""
    returns = op._schema.returns
    results = (result,) if len(returns) == 1 else result or ()
    return tuple(item for item, declared in zip(results, returns) if declared.alias_info is None)
