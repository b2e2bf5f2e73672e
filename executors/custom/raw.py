"""Launches a hand-written `cupy.RawKernel` on torch's tensors: on their GPU, or else in the simulator."""

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from tracefuse.executors.cuda import launch
from tracefuse.executors.cuda.simulator import simulator
from tracefuse.tracer.reference import memory_of

Dims = int | Sequence[int]
_Shape = tuple[tuple[int, ...], tuple[int, ...], int]  # of a launch: its grid, block and shared bytes

_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.float32: ["float"],
        torch.float64: ["double"],
        torch.float16: ["half", "__half"],
        torch.bfloat16: ["nv_bfloat16", "__nv_bfloat16"],
        torch.bool: ["bool"],
        torch.int8: ["char", "signed char", "int8_t"],
        torch.uint8: ["unsigned char", "uint8_t"],
        torch.int16: ["short", "int16_t"],
        torch.int32: ["int", "int32_t"],
        torch.uint32: ["unsigned", "unsigned int", "uint32_t"],
        torch.int64: ["long", "long long", "long long int", "int64_t", "ptrdiff_t"],
        torch.uint64: ["unsigned long", "unsigned long long", "uint64_t", "size_t"],
    }.items()
    for name in names
}
# What hand-written kernels use, and generated ones do not.
_SIMULATED = """
#include <stdint.h>
#include <stddef.h>
extern "C" float fmaxf(float, float), fminf(float, float), fabsf(float), fmaf(float, float, float);
extern "C" double fmax(double, double), fmin(double, double), fabs(double), fma(double, double, double);
#define __expf expf
#define __logf logf
#define __fdividef(a, b) ((a) / (b))
#define __ldg(address) (*(address))
#define INFINITY __builtin_inff()
#define warpSize 32
template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
inline sim::Index unflattened(unsigned i, unsigned x, unsigned y) { return {i % x, i / x % y, i / x / y}; }
"""


class _Parameter(NamedTuple):
    name: str
    dtype: torch.dtype | None  # None behind a pointer to a type such as `void` or `float4`
    is_pointer: bool
    is_constant: bool


def launcher(kernel: Any) -> Callable[..., None]:
    """`run(grid, block, *args, shared_mem=0)` for a `cupy.RawKernel`, with tensors and Python numbers.

    The arguments are checked against the kernel's parameters, and numbers converted to their C types.
    """
    parameters = _parameters(kernel.code, kernel.name)

    def run(grid: Dims, block: Dims, *args: Any, shared_mem: int = 0) -> None:
        if len(args) != len(parameters):
            raise TypeError(f"{kernel.name} takes {len(parameters)} arguments, not {len(args)}")
        values = [_value(parameter, item, kernel.name) for parameter, item in zip(parameters, args)]
        devices = {item.device for item in args if isinstance(item, Tensor)}
        device = devices.pop() if len(devices) == 1 else None
        if device is None or device.type not in ("cpu", "cuda"):
            raise ValueError(f"the tensors of {kernel.name} must be on one GPU, or all on the CPU")
        grid, block = _three(grid), _three(block)
        if 0 in grid:
            return
        if device.type == "cuda":
            _on_gpu(kernel, parameters, (grid, block, shared_mem), values, launch.ordinal(device))
        else:
            _in_simulator(kernel, parameters, (grid, block, shared_mem), values, args)

    return run


def _three(dims: Dims) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, dims if isinstance(dims, Sequence) else [dims]))
    if not 1 <= len(sizes) <= 3 or not all(0 <= size <= launch.MAX_BLOCKS for size in sizes):
        raise ValueError(f"a grid or block has one to three sizes from 0 to {launch.MAX_BLOCKS}, not {dims}")
    return (*sizes, 1, 1)[:3]


def _parameters(code: str, name: str) -> list[_Parameter]:
    code = re.sub(r"//[^\n]*|/\*.*?\*/", " ", code, flags=re.DOTALL)
    found = re.search(rf"__global__[^;{{]*?\b{re.escape(name)}\s*\(([^)]*)\)", code)
    if found is None:
        raise ValueError(f"the code defines no __global__ function {name}")
    parameters = []
    for text in found[1].split(","):
        *words, own = re.findall(r"\w+", re.sub(r"\b(const|volatile|__restrict(__)?)\b", " ", text))
        dtype, is_pointer = _DTYPES.get(" ".join(words)), "*" in text or "[" in text
        if not is_pointer and dtype in (None, torch.bfloat16):
            raise TypeError(
                f"the parameter `{text.strip()}` of {name} is neither a pointer nor a plain number"
            )
        parameters.append(_Parameter(own, dtype, is_pointer, "const" in text.partition("*")[0].split()))
    return parameters


def _value(parameter: _Parameter, item: Any, kernel: str) -> int | float:
    name, dtype = f"{parameter.name} of {kernel}", parameter.dtype
    if parameter.is_pointer:
        if item is not None and not (isinstance(item, Tensor) and dtype in (None, item.dtype)):
            given = getattr(item, "dtype", type(item).__name__)
            raise TypeError(f"{name} must be a tensor of {dtype}, not {given}")
        return 0 if item is None else item.data_ptr()
    assert dtype is not None
    if isinstance(item, Tensor) or (isinstance(item, float) and not dtype.is_floating_point):
        raise TypeError(f"{name} must be a number of {dtype}, not {type(item).__name__}")
    if dtype.is_floating_point:
        return float(item)
    if dtype != torch.bool and not torch.iinfo(dtype).min <= item <= torch.iinfo(dtype).max:
        raise OverflowError(f"{name} is a {dtype}, which cannot hold {item}")
    return int(item)


def _on_gpu(
    kernel: Any, parameters: list[_Parameter], shape: _Shape, values: list[float], device: int
) -> None:
    kinds = ("uint64" if p.is_pointer else str(p.dtype).removeprefix("torch.") for p in parameters)
    args = tuple(numpy.dtype(kind).type(value) for kind, value in zip(kinds, values))
    with torch.cuda.device(device):
        kernel(*shape[:2], args, shared_mem=shape[2], stream=launch.stream_of(device))


def _in_simulator(
    kernel: Any, parameters: list[_Parameter], shape: _Shape, values: list[float], args: Any
) -> None:
    reads: list[simulator.Range] = []
    writes: list[simulator.Range] = []
    for parameter, x in zip(parameters, args):
        if isinstance(x, Tensor):
            (reads if parameter.is_constant else writes).append((x.data_ptr(), memory_of(x).nbytes))
    grid, block, shared_mem = shape
    spread = (None if dims[1:] == (1, 1) else dims for dims in (grid, block))
    built = _simulated(kernel.code, kernel.name, tuple(parameters), *spread)
    built(math.prod(grid), math.prod(block), shared_mem, (*values,), reads, writes, "atomic" in kernel.code)


@functools.lru_cache(256)
def _simulated(
    code: str, name: str, parameters: tuple[_Parameter, ...], grid: Any, block: Any
) -> simulator.HostKernel:
    """The simulator has one dim, and passes only pointers, i64 and f64. Macros and a wrapper give it more."""
    macros = [
        f"#define {index} unflattened(::{index}.x, {dims[0]}, {dims[1]})\n"
        f"#define {size} (sim::Index{{{dims[0]}, {dims[1]}, {dims[2]}}})"
        for index, size, dims in (("blockIdx", "gridDim", grid), ("threadIdx", "blockDim", block))
        if dims
    ]
    kinds = ["void*" if p.is_pointer else "f64" if p.dtype.is_floating_point else "i64" for p in parameters]  # type: ignore[union-attr]
    declared = ", ".join(f"{kind} a{at}" for at, kind in enumerate(kinds))
    passed = ", ".join(
        f"AnyPointer{{a{at}}}" if kind == "void*" else f"a{at}" for at, kind in enumerate(kinds)
    )
    entry = (
        "struct AnyPointer { void* address; template <class T> operator T*() { return (T*)address; } };\n"
        f'extern "C" __global__ void {name}_entry({declared}) {{ {name}({passed}); }}'
    )
    return simulator.load([(f"{name}_entry", "\n".join([_SIMULATED, *macros, code, entry]))])[0]
