"""What Thunder 0.2.6 needs of torch and transformers, which later releases have changed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tracefuse.tracer.record import patches
from tracefuse.tracer.torch_private import dynamo_config


@contextmanager
def as_older_torch() -> Iterator[None]:
    """For the import of `thunder.torch`."""
    with patches.patched(patches.NAMED_TENSORS):
        yield
    dynamo_config.use_lazy_graph_module = False  # or `thunderfx` traces FX's code generator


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
