"""What Thunder 0.2.6 needs of torch and transformers, which later releases have changed.

Thunder cannot replay two globals that Hugging Face models set in `forward`, so those are skipped. Dynamo's
`use_lazy_graph_module` is turned off, since `thunderfx` cannot trace it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType
from typing import Any

import torch

from tracefuse.tracer.record import patches
from tracefuse.tracer.torch_private import dynamo_config


@contextmanager
def as_older_torch() -> Iterator[None]:
    """Make torch look like an older release while `thunder.torch` is imported."""
    with patches.patched(patches.NAMED_TENSORS):
        yield
    dynamo_config.use_lazy_graph_module = False  # or `thunderfx` traces FX's code generator


@contextmanager
def following_native_apply(tracer: Any) -> Iterator[None]:
    """For the import of `thunder.core.jit_ext`, which files a rule under `Function.apply.__func__`.

    From torch 2.14 on `apply` is native and has no `__func__`, so Thunder is also told when to use the rule.
    """
    function: Any = torch.autograd.Function
    if not _is_native_apply(function.apply):
        yield
        return
    with patches.patched(patches.FUNCTIONS):  # for its `apply` in Python, which is not called here
        key = function.apply.__func__
        yield
    rule, find_rule = tracer._general_jit_lookaside_map.pop(key), tracer.general_jit_lookaside

    def lookaside(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_native_apply(fn):
            return partial(rule, tracer.wrap_const(fn.__self__))
        return find_rule(fn, *args, **kwargs)

    tracer.general_jit_lookaside = lookaside


def _is_native_apply(fn: Any) -> bool:
    if not isinstance(fn, BuiltinMethodType) or fn.__name__ != "apply":
        return False
    return isinstance(fn.__self__, type) and issubclass(fn.__self__, torch.autograd.Function)


def _set_collector(variable: Any, wanted: Any) -> None:
    if wanted:
        raise NotImplementedError(f"Thunder cannot collect a model's {', '.join(wanted)}")


# Every Hugging Face model sets these globals in its `forward`, which Thunder cannot replay. Unless the caller
# wants hidden states or attention weights, the model computes the same without them.
_SETTERS = {
    "transformers.utils.output_capturing": _set_collector,
    "kernels._internals.layer.layer": lambda variable, replacements: None,
}


def lookasides() -> dict[Any, Callable[..., None]]:
    """What Thunder's interpreter is to call instead, for the libraries that have been imported."""
    found: dict[Any, Callable[..., None]] = {}
    for module, setter in _SETTERS.items():
        if cls := getattr(sys.modules.get(module), "CompileableContextVar", None):
            found |= {cls.set: setter, cls.get: lambda _: None, cls.reset: lambda _, token: None}
    return found
