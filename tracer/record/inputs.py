"""The fakes that take the place of a run's real tensors and numbers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import torch_private as private
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.state import Watcher
from tracefuse.tracer.subclasses import is_jagged, is_wrapper
from tracefuse.tracer.torch_private import pytree
from tracefuse.tracer.trace import Value, leaves

from . import jagged
from .dispatch_mode import OperatorRecorder
from .numbers import SYMBOLIC
from .symbolic import NeedsSymbols, Symbols, Varying


@dataclass
class Input:
    path: str
    fake: Any  # a tensor, or a number that varies
    shape: tuple[int, ...]  # in the recorded call
    is_leaf: bool
    formulas: list[Any]  # its sizes and strides, or its value, in torch's symbols
    is_argument: bool
    is_inference: bool = False
    item_name: str = ""  # what the symbols call its `item()`, if the program reads that


class Inputs:
    """The part of the `Recorder` that hands them out."""

    watcher: Watcher
    subclasses: Any  # the `Subclasses` of subclasses.py
    meta_device = torch.device("meta")  # where tensors on the meta device are taken to be

    def __init__(self, symbols: Symbols, varying: Varying, operators: OperatorRecorder) -> None:
        super().__init__()
        self.symbols, self.varying, self.operators = symbols, varying, operators
        self.inputs: dict[str, Input] = {}
        self.paths: dict[int, str] = {}  # of the inputs, by the ids of their fakes
        self._swaps: dict[int, Tensor] = {}  # by the id of the real tensor

    def stand_in(self, real: Any, path: str, is_argument: bool = True) -> Any:
        """The fake that takes the place of an input."""
        if path in self.inputs:
            return self.inputs[path].fake
        with private._disable_current_modes(), private.DisableTorchFunction(), torch.inference_mode(False):
            fake = (
                self._fake(real, path, is_argument) if isinstance(real, Tensor) else self.symbols.number(real)
            )
            # Asked for its shape, a jagged tensor would set an attribute of its own.
            shape = tuple(real.shape) if isinstance(real, Tensor) and not is_jagged(real) else ()
            is_leaf = isinstance(real, Tensor) and real.is_leaf
            self.inputs[path] = Input(path, fake, shape, is_leaf, self.symbols.formulas(fake), is_argument)
            self.inputs[path].is_inference = isinstance(real, Tensor) and real.is_inference()
            self.paths[id(fake)] = path
            if isinstance(real, Tensor):
                self._swaps[id(real)] = fake
                self.subclasses.gradients.add_input(fake)
        return fake

    def _fake(self, real: Tensor, path: str, is_argument: bool) -> Tensor:
        if is_wrapper(real) and (real.is_conj() or real.is_neg()):
            raise Unsupported(f"{path} is lazily conjugated or negated")
        dims = self.varying.dims_of(real, path, is_argument)
        if is_jagged(real):
            self._require_ragged_dims(real)
        ragged = self.varying.ragged.get(path) if self.symbols.env else None
        geometry: tuple[Any, Any] = ((), ()) if is_jagged(real) else self.symbols.geometry(real, dims, ragged)
        if is_wrapper(real):
            fake = self.subclasses.stand_in(real, path, geometry)
            if not is_argument:
                self.watcher.add_stand_in(path, fake)
        else:
            no_gpu = real.is_cuda and self.meta_device.type != "meta" and not torch.cuda.is_available()
            device = self.meta_device if real.is_meta or no_gpu else real.device
            fake = self.symbols.fake_input(*geometry, real.dtype, device, real.requires_grad, real.is_leaf)
            private._set_conj(fake, real.is_conj())
            private._set_neg(fake, real.is_neg())
            self.operators.add_input(fake, Value(self.symbols.type_of(fake), path.removeprefix("self.")))
        if isinstance(real, torch.nn.Parameter):
            fake._is_param = True  # type: ignore[attr-defined]
        return fake

    def _require_ragged_dims(self, real: Tensor) -> None:
        """Record again unless the parts of this jagged tensor are generic in its lengths."""
        ragged = {self.paths[id(self.swapped(part))]: dim for part, dim in jagged.ragged_dims(real)}
        if self.symbols.env is None or not ragged.items() <= self.varying.ragged.items():
            self.varying.ragged |= ragged
            raise NeedsSymbols("a tensor is jagged")

    def is_traced(self, leaf: Any) -> bool:
        """Whether the trace is to give this leaf of the result. An older wrapper is returned itself."""
        if is_wrapper(leaf):
            return not self.watcher.can_reach(leaf)
        return isinstance(leaf, (private.FakeTensor, *SYMBOLIC))

    def swapped(self, tree: Any) -> Any:
        def swap(tensor: Tensor) -> Tensor:
            if id(tensor) in self.operators.aliases:
                return tensor
            if id(tensor) in self._swaps:
                return self._swaps[id(tensor)]
            if is_wrapper(tensor) and not self.watcher.can_reach(tensor):
                return tensor if self.subclasses.is_traced(tensor) else self.subclasses.twin(tensor)
            return self.stand_in(tensor, self.watcher.path_of(tensor), is_argument=False)

        if all(id(tensor) in self.operators.aliases for tensor in leaves(tree, Tensor)):
            return tree
        return pytree.tree_map_only(Tensor, swap, tree)
