"""What an exported file needs in place of tracefuse. `Bundle` copies these into it, beside its kernels."""

import ctypes
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tracefuse.executors.build import cache, toolchain
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.reference import conform, overlap

HERE = Path(__file__).resolve().parent


def source(file: str) -> str:
    """A kernel's text without its `#include`, since the prelude is put once before all kernels."""
    return re.sub(r'\A#include "prelude.\w+"', f'#line 2 "{file}"', (HERE / file).read_text("utf-8"))


def lookup(name: str) -> Path | None:
    path = HERE / "build" / name
    return path if path.exists() else None


def store(name: str, data: bytes) -> Path:
    (HERE / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HERE / "build") as scratch:
        Path(scratch, name).write_bytes(data)
        return Path(scratch, name).replace(HERE / "build" / name)


def load_libraries(
    units: Sequence[str], flags: Sequence[str], *, prelude: str = "", link_flags: Sequence[str] | None = None
) -> list[ctypes.CDLL]:
    """One library for all units. It is kept in `build/`, and built again once a source has changed."""
    command, text = toolchain.compiler(), "\n".join([prelude, *units])
    name = cache.key(text, toolchain._processor(), *flags, *(link_flags or ())) + ".so"
    if lookup(name) is None:
        if command is None:
            raise RuntimeError("the kernels need a C++ compiler: install g++ or clang++, or set CXX")
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "kernels.cpp").write_text(text, "utf-8")
            for step in toolchain.build_steps("kernels", flags, link_flags):
                words = [*shlex.split(command), *step]
                done = subprocess.run(words, cwd=scratch, capture_output=True, text=True)
                if done.returncode:
                    raise RuntimeError(f"the kernels do not compile:\n{done.stdout}{done.stderr}")
            store(name, Path(scratch, "kernels.so").read_bytes())
    return [ctypes.CDLL(str(lookup(name)))] * len(units)


class State(dict[str, Any]):
    """The parameters, buffers and other tensors that the program reads without being passed them."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"STATE lacks {name!r}: fill it, as in STATE.update(model.state_dict(keep_vars=True))")


def _expect(actual: Any, recorded: Any, name: str) -> None:
    if type(actual) is not type(recorded) or repr(actual) != repr(recorded):
        raise ValueError(f"{name} is {actual!r}, and this program was exported for {recorded!r}")


def fitted(
    x: Tensor, name: str, shape: Any, layout: Any, dtype: torch.dtype, device: str, grad: bool
) -> Tensor:
    """`x` as the kernels expect it. Where a size varies it is None, and `layout` is the order of dims."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, and this program was exported for a tensor")
    sizes = [None if wanted is None else size for size, wanted in zip(x.shape, shape)]
    if (x.ndim, sizes, x.dtype, str(x.device)) != (len(shape), list(shape), dtype, device):
        raise ValueError(
            f"{name} is {x.dtype} {list(x.shape)} on {x.device}, and this program was exported for "
            f"{dtype} {list(shape)} on {device}"
        )
    if x.requires_grad and torch.is_grad_enabled() and not grad:
        raise ValueError(f"{name} requires a gradient, and this program was exported without one for it")
    if layout is None:
        return x
    strides: Any = dense_strides(tuple(x.shape), layout) if None in shape else layout
    return conform(x.resolve_neg(), tuple(x.shape), strides, dtype)


def cotangent(g: Tensor | None, shape: Any, strides: Any, dtype: torch.dtype, device: str) -> Tensor:
    """The gradient of an output, as the kernels expect it."""
    return conform(torch.zeros(shape, dtype=dtype, device=device) if g is None else g, shape, strides, dtype)


def require_apart(inputs: Sequence[Any], written: Sequence[int]) -> None:
    sharing: dict[int, list[int]] = {}
    for position, x in enumerate(inputs):
        sharing.setdefault(x.untyped_storage().data_ptr(), []).append(position)
    for position in written:
        others = sharing[inputs[position].untyped_storage().data_ptr()]
        if any(other != position and overlap(inputs[position], inputs[other]) for other in others):
            raise ValueError("an input that this program changes in place overlaps another")


def fresh(outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Detach views, since autograd restricts writes to a view that it did not see made."""
    return tuple(x.detach() if x._is_view() else x for x in outputs)


class Record(dict[str, Any]):
    """Stands for a result of a class that may not be importable here. Its fields are keys and attributes."""

    def __getattribute__(self, name: str) -> Any:  # a field may be called `keys` or `values`
        return self[name] if name in self else dict.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value
