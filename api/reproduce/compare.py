"""The one comparison with eager: `check`, `tracefuse.testing` and the fuzzer all end here."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.torch_private import pytree

Facts = dict[str, Any]  # what a caller can see of a call, by names such as "gradient of x"
Tolerance = Callable[[str, Tensor], tuple[float, float]]  # (a fact's name, eager's value) -> (rtol, atol)

TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-9}
_ABSENT = "absent"
_FAR = 1e6  # tolerances between a number and NaN, or between two integers


def by_dtype(name: str, want: Tensor) -> tuple[float, float]:
    """`TOLERANCE`, as both the relative and the absolute one. Integers must be equal."""
    tolerance = TOLERANCE.get(want.dtype.to_real(), 0.0)
    return tolerance, tolerance


def by_magnitude(name: str, want: Tensor) -> tuple[float, float]:
    """The absolute tolerance shrinks with the tensor, or any error in a small gradient would pass."""
    rtol, _ = by_dtype(name, want)
    if not rtol or not want.numel() or want.is_meta or want.is_nested:
        return rtol, rtol
    return rtol, rtol * min(1.0, float(want.detach().abs().nan_to_num(0, 0, 0).double().mean()) or 1e-2)


def within(rtol: float | None, atol: float | None) -> Tolerance:
    """For floats, with `TOLERANCE` in place of the one that is None."""

    def tolerance(name: str, want: Tensor) -> tuple[float, float]:
        usual, _ = by_dtype(name, want)
        return (usual if rtol is None else rtol, usual if atol is None else atol) if usual else (0, 0)

    return tolerance


def differences(got: Facts, want: Facts, tolerance: Tolerance = by_dtype) -> dict[str, str]:
    """How each fact that differs does so."""
    found = ((name, _difference(name, *_pair(name, got, want), tolerance)) for name in {**want, **got})
    return {name: text for name, text in found if text is not None}


def assert_same(got: object, want: object, tolerance: Tolerance = by_magnitude) -> None:
    """Compare two results, which may be nested in tuples, lists and dicts."""
    __tracebackhide__ = True
    (gots, got_structure), (wants, want_structure) = pytree.tree_flatten(got), pytree.tree_flatten(want)
    if got_structure != want_structure:
        raise AssertionError(f"the structure is {got_structure}, in eager {want_structure}")
    ours, eagers = ({f"leaf {at}": x for at, x in enumerate(leaves)} for leaves in (gots, wants))
    if found := differences(ours, eagers, tolerance):
        raise AssertionError(listed(found))


def listed(found: dict[str, str], most: int = 6) -> str:
    lines = [f"{name}: {text}" for name, text in list(found.items())[:most]]
    return "\n".join([*lines, f"and {len(found) - most} more"] if len(found) > most else lines)


def distances(name: str, got: Facts, want: Facts, tolerance: Tolerance) -> Tensor:
    """How far each element of a fact is from eager's, in tolerances."""
    a, b = _pair(name, got, want)
    if type(a) is float and type(b) is float:
        a, b = torch.tensor(a), torch.tensor(b)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and _type(a) == _type(b) and b.numel()):
        return torch.tensor(0.0 if _difference(name, a, b, tolerance) is None else _FAR)
    rtol, atol = tolerance(name, b)
    if not (rtol or atol):
        return (a != b) * _FAR
    a, b = (x.detach().to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b))
    apart = ((a - b).abs() / (atol + rtol * b.abs())).nan_to_num(_FAR).clamp(max=_FAR)
    return apart.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _pair(name: str, got: Facts, want: Facts) -> tuple[Any, Any]:
    a, b = got.get(name, _ABSENT), want.get(name, _ABSENT)
    if name.startswith("gradient") and (a is None) != (b is None):  # none counts as zeros
        return (torch.zeros_like(b), b) if a is None else (a, torch.zeros_like(a))
    return a, b


def _type(x: Tensor) -> str:
    return f"{x.dtype} {'nested' if x.is_nested else list(x.shape)} on {x.device}"


def _difference(name: str, got: Any, want: Any, tolerance: Tolerance) -> str | None:
    if got is want:
        return None
    if isinstance(got, Tensor) and isinstance(want, Tensor) and _type(got) == _type(want):
        rtol, atol = tolerance(name, want)
        try:
            torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            is_strided = want.layout == got.layout == torch.strided
            return _worst(name, got, want, tolerance) if is_strided else str(error)
        return None
    if isinstance(got, Tensor) or isinstance(want, Tensor):
        got, want = (_type(x) if isinstance(x, Tensor) else x for x in (got, want))
    numbers = isinstance(got, float) and isinstance(want, float)
    if numbers and (math.isclose(got, want, rel_tol=1e-4, abs_tol=1e-6) or (got != got and want != want)):
        return None
    return None if got == want else f"{got}, in eager {want}"


def _worst(name: str, got: Tensor, want: Tensor, tolerance: Tolerance) -> str:
    apart = distances(name, {name: got}, {name: want}, tolerance)
    at = tuple(map(int, torch.unravel_index(apart.argmax(), want.shape)))
    a, b = (format(x[at].item(), ".7g" if x.is_floating_point() else "") for x in (got, want))
    where = f"{int((apart > 1).sum())} of {want.numel()} elements differ; at {list(at)} it is " if at else ""
    return f"{where}{a}, in eager {b}"
