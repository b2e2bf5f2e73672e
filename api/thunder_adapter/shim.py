"""What Thunder 0.2.6 needs of torch, which later releases have taken away."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")


def _removed(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"torch {torch.__version__} has no Tensor.{name}")

    method.__name__, method.__qualname__ = name, f"Tensor.{name}"
    return method


@contextmanager
def as_older_torch() -> Iterator[None]:
    """For the import of `thunder.torch`, which lists methods that no longer exist."""
    missing = [name for name in _NAMED_TENSOR_METHODS if not hasattr(torch.Tensor, name)]
    for name in missing:
        setattr(torch.Tensor, name, _removed(name))
    try:
        yield
    finally:
        for name in missing:
            delattr(torch.Tensor, name)
    torch._dynamo.config.use_lazy_graph_module = False  # or `thunderfx` traces FX's code generator
