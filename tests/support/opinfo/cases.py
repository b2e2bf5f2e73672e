"""The calls that are made of one OpInfo operator: a seeded choice of its samples, and variants of them."""

import math
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

OPERATORS = {info.full_name: info for info in database.op_db}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64, "bool": torch.bool}
COMPLEX_DTYPES = {"c64": torch.complex64, "c128": torch.complex128}  # swept only on request
ALL_DTYPES = DTYPES | COMPLEX_DTYPES
_SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 100.0, -100.0, 1e-20]


@dataclass
class Case:
    label: str
    call: Callable
    args: tuple
    kwargs: dict
    in_place: bool = False
    gradients: bool = True
    invented: bool = False  # not OpInfo's own data

    def tensors(self):
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]

    def mapped(self, function, **changes):
        def visit(item):  # unlike a pytree map, this keeps a torch.Size
            if isinstance(item, torch.Tensor):
                return function(item)
            return type(item)(map(visit, item)) if type(item) in (list, tuple) else item

        kwargs = {key: visit(item) for key, item in self.kwargs.items()}
        return replace(self, args=visit(self.args), kwargs=kwargs, **changes)

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}"

        arguments = str(tree_map_only(torch.Tensor, brief, (*self.args, *self.kwargs.items())))
        return f"{self.label} {arguments.replace(chr(39), '')[:160]}"


def _case(label, call, sample, **options):
    return Case(label, call, (sample.input, *sample.args), dict(sample.kwargs), **options)


def _refilled(case, label, fill, **options):
    def refill(x):
        if not x.dtype.to_real().is_floating_point or x.layout != torch.strided:
            return x
        old = x.detach().resolve_conj()
        new = (
            torch.complex(*(fill(part).double() for part in (old.real, old.imag)))
            if x.is_complex()
            else fill(old)
        )
        return new.to(x.dtype).requires_grad_(x.requires_grad)

    return case.mapped(refill, label=label, invented=True, **options)


def _ties(x):
    return torch.randint(-2, 3, x.shape)


def _special(x):
    special = torch.tensor(_SPECIAL)[torch.randint(len(_SPECIAL), x.shape)]
    return torch.where(torch.rand(x.shape) < 0.3, special, x)


def channels_last(x):
    """The same values with the dims in another order in memory: channels last, or transposed."""
    if x.layout != torch.strided or x.ndim < 2:
        return x
    order = [0, *range(2, x.ndim), 1] if x.ndim > 2 else [1, 0]
    return _in_order(x, order)


def _reversed(x):
    return _in_order(x, range(x.ndim)[::-1]) if x.layout == torch.strided else x


def _in_order(x, order):
    empty = torch.empty_permuted(x.shape, list(order), dtype=x.dtype)
    return empty.copy_(x.detach()).requires_grad_(x.requires_grad)


def _only_first(change):
    seen = []
    return lambda x: x if seen else seen.append(x) or change(x)


def _dims(sample):
    """How many dims of more than one element its tensors have at most."""
    return max((sum(n > 1 for n in x.shape) for x in _case("", None, sample).tensors()), default=0)


def cases(info, dtype, count, seed=0):
    """`count` samples; then one with gaps, three permuted, one in place, and two at edge values."""
    chooser = random.Random(zlib.crc32(info.full_name.encode()) + seed)
    trains = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    is_inexact = dtype.to_real().is_floating_point
    torch.manual_seed(seed)
    samples = list(enumerate(info.sample_inputs("cpu", dtype, requires_grad=trains and is_inexact)))
    chooser.shuffle(samples)
    found = [_case(f"sample {number}", info.op, sample) for number, sample in samples[:count]]
    if not samples:
        return []

    def variant(fits=lambda sample: True):
        """Another sample, with several elements if there is one."""
        others = [pair for pair in samples if fits(pair[1])]
        large = [p for p in others if any(x.numel() > 3 for x in _case("", None, p[1]).tensors())]
        return chooser.choice(large or others) if others else (None, None)

    number, sample = variant()
    if all(x.layout == torch.strided for x in _case("", None, sample).tensors()):
        found.append(_case(f"sample {number}, not contiguous", info.op, sample.noncontiguous()))
    most = min(max(_dims(sample) for _, sample in samples), 4)
    layouts = {
        "channels last": channels_last,
        "reversed": _reversed,
        "first reversed": _only_first(_reversed),
    }
    for label, change in layouts.items() if most > 1 else ():
        number, sample = variant(lambda s: _dims(s) >= most)
        found.append(_case("", info.op, sample).mapped(change, label=f"sample {number}, {label}"))
    number, sample = variant(lambda s: isinstance(s.input, torch.Tensor) and not s.broadcasts_input)
    if info.inplace_variant is not None and sample is not None:
        found.append(_case(f"sample {number}, in place", info.inplace_variant, sample, in_place=True))
    if is_inexact:
        torch.manual_seed(seed)
        for label, fill, gradients in (
            ("ties and zeros", _ties, True),
            ("NaN and infinities", _special, False),
        ):
            number, sample = variant()
            label = f"sample {number}, {label}"
            found.append(_refilled(_case("", info.op, sample), label, fill, gradients=gradients))
    return found


def error_cases(info, count):
    if info.error_inputs_func is None:
        return []
    errors = islice(info.error_inputs("cpu"), count)
    return [
        _case(f"error input {number}", info.op, error.sample_input) for number, error in enumerate(errors)
    ]
