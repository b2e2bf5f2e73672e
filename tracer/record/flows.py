"""Gradients that may be tensor subclasses, as values of the trace."""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tracefuse.tracer.errors import UnsupportedContext
from tracefuse.tracer.subclasses import GradientForm, Structure, plain_parts, rebuilt
from tracefuse.tracer.trace import Value, leaves


@dataclass(eq=False)
class Flow:
    """A gradient on its way to a node or an input: a carrier for each part, or the part itself if it exists
    in the forward."""

    structure: Structure | None
    parts: list[Value | Tensor]
    sizes: Any = ()
    paths: list[str] = field(default_factory=list)  # of the carriers, if they are inputs

    @property
    def carriers(self) -> list[Value]:
        return [part for part in self.parts if isinstance(part, Value)]

    def tensor(self, fakes: Mapping[Value, Tensor]) -> Tensor:
        parts = [fakes[part] if isinstance(part, Value) else part for part in self.parts]
        return parts[0] if self.structure is None else rebuilt(self.structure, parts, self.sizes, False)

    def form(self, owner: Tensor) -> GradientForm:
        """For a gradient of `owner` that enters or leaves the compiled code."""
        own = [id(part) for part in plain_parts(owner)]
        if any(id(part) not in own for part in leaves(self.parts, Tensor)):
            raise UnsupportedContext("a gradient has integer parts that its tensor does not have")
        shared = tuple(None if isinstance(part, Value) else own.index(id(part)) for part in self.parts)
        inner = tuple((tuple(map(int, shape)), tuple(map(int, strides))) for shape, strides in self.sizes[1:])
        return GradientForm(self.structure, shared, inner)


def total(flows: Iterable[Flow], fakes: Mapping[Value, Tensor]) -> Tensor:
    """The sum of some gradients, given a fake for what each carrier brings."""
    return functools.reduce(operator.add, (flow.tensor(fakes) for flow in flows))
