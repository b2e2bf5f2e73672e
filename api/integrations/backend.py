"""`torch.compile(model, backend="tracefuse")`, which finds this by its entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tracefuse.compile import jit

from .dynamo import observed


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `options` are the keywords of `jit`; `mode` tunes only Inductor."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()
            if force := getattr(module, "real_recompile", None):  # or its first call would write its code
                force()
    return observed(jit(graph.forward, **(options or {})), graph)
