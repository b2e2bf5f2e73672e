"""Torch's fake tensors, with three corrections and one shortcut."""

from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer.tensors import has_lazy_sign
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.torch_private import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from tracefuse.tracer.trace import leaves

_VIEWS = {
    *(op.default for op in (aten.view, aten._unsafe_view, aten.t, aten.permute, aten.expand, aten.detach)),
    *(aten.unsqueeze.default, aten.transpose.int, aten.select.int, aten.slice.Tensor),
}


class FakeMode(FakeTensorMode):
    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._grouped_mm.default and args[0].dtype in (torch.float32, torch.float16):
            # Torch's shape rule refuses these, and its kernel accepts them.
            left, right, offsets = args[0], args[1], args[2] if len(args) > 2 else None
            if left.dtype == right.dtype and not kwargs and all(x is None for x in args[3:]):
                with self:
                    return left.new_empty(_grouped_shape(left, right, offsets))
        is_mixed = func is aten.bmm.default and args[0].dtype != args[1].dtype and args[0].is_cpu
        if is_mixed and 0 in (*args[0].shape, *args[1].shape):
            with self:  # its kernel compares the dtypes only if it has something to multiply
                args = args[0].to(args[1].dtype), args[1]
        if func is aten._local_scalar_dense.default and getattr(args[0], "constant", True) is None:
            # Torch 2.14 remembers a constant's value until its version changes, and a collective leaves that.
            args[0].item_memo = None
        if func in _VIEWS and self.shape_env is None and not kwargs and self._is_plain(args[0]):
            # Half of all calls are views, and their own kernels are faster than a look into torch's cache.
            with in_kernel_invocation_manager(self):
                view = func(*args)
            return FakeTensor(self, view, args[0].fake_device)
        return super().dispatch(func, types, args, kwargs or {})

    def _is_plain(self, x: Any) -> bool:
        if type(x) is not FakeTensor or x.fake_mode is not self or x.constant is not None:
            return False
        return x.layout is torch.strided and not has_lazy_sign(x)


def forget_constants(tensors: Any) -> None:
    """A fake of `torch.tensor(3)` knows its value, and so does what is computed from such fakes alone."""
    for fake in leaves(tensors, FakeTensor):
        if fake.constant is not None:
            fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)


def _grouped_shape(left: Tensor, right: Tensor, offsets: Any) -> tuple[Any, ...]:
    groups = offsets.shape[:1] if left.ndim == 2 else left.shape[:1]
    return *(groups if left.ndim == right.ndim else ()), left.shape[-2], right.shape[-1]
