"""Runs an operator's cases under `jit` and in eager, and says how they differ."""

import contextlib
import os
import re
import warnings
from dataclasses import dataclass, field

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves

import tracefuse
from tracefuse.reproduce.compare import distances
from tracefuse.tracer.errors import GraphBreakError

from .cases import ALL_DTYPES, OPERATORS, cases, error_cases

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints two lines for each operator

TOLERANCE = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 1e-7}
_LIBRARY_CALLS = re.compile(
    r"(add|badd)?b?mm_?|(add)?mv|dot|linear|matmul|_?conv(olution|\dd|_transpose\dd)(_backward)?"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention\w*"
)
# Views, allocations and wrappers: only what they call in turn can count.
_FREE = """empty empty_strided empty_like new_empty new_empty_strided as_strided as_strided_ view view_as
    _unsafe_view _reshape_alias reshape reshape_as flatten unflatten ravel t T mT numpy_T transpose
    permute movedim swapaxes expand expand_as broadcast_to slice select narrow diagonal unfold squeeze
    unsqueeze split split_with_sizes chunk unbind detach detach_ alias lift_fresh to contiguous
    view_as_real view_as_complex conj _conj
    resolve_conj resolve_neg set_ item _local_scalar_dense scaled_dot_product_attention"""
_FREE_CALLS = frozenset(_FREE.split())
# These need well-formed matrices or coordinates: on others, torch itself may hang or crash.
_FRAGILE = re.compile(
    r"linalg\.|svd|pca|cholesky|lu|pinverse|qr|geqrf|ormqr|matrix_exp|logdet|triangular_solve"
    r"|(nn.functional.)?grid_sample|_segment_reduce|special\."
)


@dataclass
class Verdict:
    operator: str
    dtype: str
    cases: int = 0
    faults: list = field(default_factory=list)
    left: list = field(default_factory=list)  # computing torch ops in the forward
    unrecorded: str = ""  # why some sample is not one graph


def torch_ops(step):
    """The computing ATen calls of `step()`, as torch's profiler sees them."""
    with torch.autograd.profiler.profile() as profile:
        step()

    def walk(event):
        name = event.name.removeprefix("aten::")
        if name == event.name or name in _FREE_CALLS:
            return [op for child in event.cpu_children for op in walk(child)]
        return [] if _LIBRARY_CALLS.fullmatch(name) else [name]

    return [op for event in profile.function_events if event.cpu_parent is None for op in walk(event)]


def fresh(case, device, dtype=None):
    """The case on copies with the same strides, and the leaves that its gradients are taken for."""
    copies, storages = {}, {}

    def copy(x):
        if id(x) not in copies:
            y = x.detach()
            if dtype is not None and x.is_floating_point():
                y = y.to(dtype, copy=True)
            elif x.layout == torch.strided and not (x.is_conj() or x.is_neg()):
                storage = x.untyped_storage()
                whole = storages.setdefault(storage.data_ptr() or id(x), storage.clone().to(device=device))
                y = x.new_empty(0, device=device).set_(whole, x.storage_offset(), x.shape, x.stride())
            copies[id(x)] = y.to(device).requires_grad_(x.requires_grad)
        return copies[id(x)]

    case = case.mapped(copy)
    if case.in_place and case.args[0].requires_grad:
        case.args = (case.args[0].clone(), *case.args[1:])
    return case, [x for x in copies.values() if x.requires_grad]


def _together(batch):
    calls = [case.call for case in batch]
    return lambda arguments: [call(*args, **kwargs) for call, (args, kwargs) in zip(calls, arguments)]


def differentiable(result):
    tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
    return [x for x in tensors if x.requires_grad and x.layout == torch.strided]


def cotangent(x):
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    return noise.bfloat16().to(x) * (0.5 - 1j if x.is_complex() else 1)


def _run(function, batch, device, dtype=None):
    """For each case: its results, its arguments afterwards, and its gradients."""
    batch, sources = zip(*(fresh(case, device, dtype) for case in batch))
    torch.manual_seed(0)
    results = function([(case.args, case.kwargs) for case in batch])
    outputs = [x for case, result in zip(batch, results) if case.gradients for x in differentiable(result)]
    flat = tree_leaves(sources)
    found = [None] * len(flat)
    if outputs and flat:
        found = torch.autograd.grad(outputs, flat, list(map(cotangent, outputs)), allow_unused=True)
    gradients = iter(found)
    return [
        {"result": tree_leaves(result), "input": case.tensors(), "gradient": [next(gradients) for _ in own]}
        for case, result, own in zip(batch, results, sources)
    ]


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1] if x.numel() else []


def _close(got, want):
    tolerance = TOLERANCE.get(want.real.dtype, 0.0)
    apart = distances("it", {"it": got}, {"it": want}, lambda *_: (tolerance, tolerance))
    return apart.expand(want.shape) <= 1


def difference(got, want, part, values, exact):
    """`exact()` gives the same value from a run in float64, or None. See `_Check` for `values`."""
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        same = type(got) is type(want) and (got == want or (got != got and want != want))
        return None if same else f"is {str(got)[:40]}, not {str(want)[:40]}"
    facts = ["dtype", "shape", "layout", *(["requires_grad"] if part == "result" else [])]
    for fact in facts:
        if getattr(got, fact) != getattr(want, fact):
            return f"has {fact} {getattr(got, fact)}, not {getattr(want, fact)}"
    if part == "result" and want.layout == torch.strided and _strides(got) != _strides(want):
        return f"has strides {got.stride()}, not {want.stride()}"
    got, want = (x.detach().to_dense().resolve_conj().resolve_neg() for x in (got, want))
    if values == "none" or want.is_meta or want.dtype == torch.complex32:
        return None
    close = _close(got, want)
    if values == "finite" and want.is_floating_point():
        close |= (got.isnan() & want.isinf()) | (got.isinf() & want.isnan())
    if close.all():
        return None
    truth = exact() if want.is_floating_point() else None
    if truth is not None and truth.shape == want.shape:
        # Rounding explains a difference if we are about as near to the float64 result as eager is.
        truth = truth.detach().to_dense()
        eager_error = (want.double() - truth).abs().nan_to_num(0, 0, 0).max()
        close |= ((got.double() - truth).abs() <= 3 * eager_error) | _close(got, truth.to(want.dtype))
    if close.all():
        return None
    return f"differs in {int((~close).sum())} of {close.numel()}: {got[~close][0]}, not {want[~close][0]}"


def _differences(batch, gots, wants, device, values):
    for position, (case, got, want) in enumerate(zip(batch, gots, wants)):
        for part in want:
            if len(got[part]) != len(want[part]):
                yield f"{case}: {len(got[part])} {part}s, not {len(want[part])}"
            for i, pair in enumerate(zip(got[part], want[part])):

                def exact(position=position, part=part, i=i):
                    with contextlib.suppress(Exception):
                        return _run(_together(batch), batch, device, torch.float64)[position][part][i]

                if found := difference(*pair, part, values, exact):
                    yield f"{case}: {part} {i} {found}"


def _raised(function, case, device):
    try:
        _run(function, [case], device)
    except Exception as error:
        return error
    return None


def summary(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


class _Check:
    def __init__(self, name, dtype, executor):
        self.info, self.executor = OPERATORS[name], executor
        self.device = "cuda" if executor == "cuda" else "cpu"
        self.verdict = Verdict(name, dtype)
        # Where infinities meet in a compound formula, its order decides between NaN and infinity.
        self.values = "all" if isinstance(self.info, UnaryUfuncInfo | BinaryUfuncInfo) else "finite"
        if getattr(self.info, "has_nondeterministic_output", False):
            self.values = "none"

    def jit(self, batch, fullgraph):
        options = {"executors": [self.executor], "on_error": "raise", "dynamic": False}
        return tracefuse.jit(_together(batch), fullgraph=fullgraph, **options)

    def eager_error(self, case):
        """What eager raises in the forward. If it only raises in the backward, that is left out."""
        if _raised(_together([case]), case, self.device) is None:
            return None
        case.gradients = False
        return _raised(_together([case]), case, self.device)

    def failing(self, case, expected):
        error = _raised(self.jit([case], fullgraph=False), case, self.device)
        if type(error) is not type(expected):
            outcome = summary(error) if error else "no error"
            self.verdict.faults.append(f"{case}: {outcome}, where eager raises {summary(expected)}")

    def working(self, batch, fullgraph=True):
        """One compilation for the whole batch. If that raises, one for each case."""
        compiled = self.jit(batch, fullgraph)
        try:
            gots = _run(compiled, batch, self.device)
        except GraphBreakError as error:
            if not batch[0].in_place:
                self.verdict.unrecorded = summary(error).partition("one graph: ")[2]
            return self.working(batch, fullgraph=False)
        except Exception as error:
            if len(batch) == 1:
                self.verdict.faults.append(f"{batch[0]}: {summary(error)}")
            for case in batch if len(batch) > 1 else ():
                self.working([case], fullgraph)
            return None
        wants = _run(_together(batch), batch, self.device)
        self.verdict.faults += _differences(batch, gots, wants, self.device, self.values)
        if not batch[0].in_place:
            arguments = [(c.args, c.kwargs) for c, _ in (fresh(case, self.device) for case in batch)]
            self.verdict.left = sorted({*self.verdict.left, *torch_ops(lambda: compiled(arguments))})
        return None


def check(name, dtype, executor="cpu", samples=3, seed=0, only=""):
    """The verdict on one operator in one dtype. Its error inputs belong to fp32."""
    run = _Check(name, dtype, executor)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        working = []
        errors = error_cases(run.info, None) if dtype == "fp32" and executor != "cuda" else []
        for case in [*cases(run.info, ALL_DTYPES[dtype], samples, seed), *errors]:
            if (case.invented and _FRAGILE.match(name)) or not re.search(only, case.label):
                continue
            expected = run.eager_error(case)
            if expected is not None:
                run.failing(case, expected)
            elif case.in_place:
                run.working([case])
            elif not case.label.startswith("error"):
                working.append(case)
            run.verdict.cases += 1
        for start in range(0, len(working), 12):
            run.working(working[start : start + 12])
    return run.verdict
