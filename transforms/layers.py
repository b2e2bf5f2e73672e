"""Transforms of a module's linear layers. They work on a copy, which shares the tensors that stay."""

import copy
import fnmatch
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tracefuse.tracer.ops import compute_dtype

from .interface import Transform


class int8_weights(Transform):
    """Store the weights of linear layers as int8, with a scale for each output. They no longer train.

    `targets` and `skip` are names of layers, as for `lora`. A weight that another layer shares stays.
    """

    def __init__(self, targets: str | Sequence[str] | None = None, skip: str | Sequence[str] = ()) -> None:
        self.targets, self.skip = targets, skip

    def module(self, module: nn.Module) -> nn.Module:
        module = _copy(module, {})
        uses = Counter(id(p) for layer in module.modules() for p in layer.parameters(recurse=False))
        layers = _chosen(module, self.targets, self.skip)
        plain = {
            name: layer
            for name, layer in layers.items()
            if uses[id(layer._parameters.get("weight"))] == 1
            and (type(layer).forward is nn.Linear.forward or _is_transposed(layer))
        }
        if not plain:
            raise ValueError(f"{', '.join(layers)}: each shares its weight or computes in its own way")
        for name, layer in plain.items():
            Int8Linear.convert(layer, name)
        return module


class Int8Linear(nn.Module):
    """A linear layer whose `weight` is `int8_weight * scale`, computed wherever it is needed."""

    int8_weight: Tensor
    scale: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int
    is_transposed: bool

    @classmethod
    def convert(cls, layer: Any, name: str) -> None:
        """Change `layer` itself, so that it keeps its hooks, its adapter and its places in the module."""
        is_transposed, weight = _is_transposed(layer), _matrix(layer).detach()
        largest = weight.abs().amax(1, keepdim=True) if weight.numel() else weight.new_zeros(len(weight), 1)
        if not weight.is_meta and not largest.isfinite().all():
            raise ValueError(f"the weight of {name or 'the layer'} is not finite")
        wide = compute_dtype(weight.dtype)
        scale = (largest.to(wide) / 127).to(weight.dtype)
        # A scale that was rounded down would clip the largest weights, and one of zero all of them.
        scale = torch.where(scale.to(wide) * 127.5 > largest, scale, scale.nextafter(largest + 1))
        del layer.weight
        layer.__class__, layer.is_transposed = cls, is_transposed
        layer.out_features, layer.in_features = weight.shape
        rounded = (weight.to(wide) / scale).round_().clamp_(-127, 127)
        layer.register_buffer("int8_weight", rounded.to(torch.int8, memory_format=torch.contiguous_format))
        layer.register_buffer("scale", scale)

    @property
    def weight(self) -> Tensor:
        weight = self.int8_weight.to(self.scale.dtype) * self.scale
        return weight.T if self.is_transposed else weight

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, _matrix(self), self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class lora(Transform):
    """Freeze a module, and add a trainable `x @ lora_A.T @ lora_B.T * alpha / rank` to its linear layers.

    `targets` and `skip` name layers by the end of their path, as in "q_proj" or "layers.0.*".

    Adapters of half-precision layers are kept in float32. The projections inside `nn.MultiheadAttention` get
    none, since torch never calls them as layers.
    """

    def __init__(
        self,
        rank: int = 8,
        alpha: float | None = None,
        targets: str | Sequence[str] | None = None,
        skip: str | Sequence[str] = (),
        dropout: float = 0.0,
    ) -> None:
        if type(rank) is not int or rank < 1:
            raise ValueError(f"rank must be a positive int, not {rank!r}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout!r}")
        self.rank, self.targets, self.skip, self.dropout = rank, targets, skip, dropout
        self.scaling = 1.0 if alpha is None else alpha / rank

    def module(self, module: nn.Module) -> nn.Module:
        base = (p for name, p in module.named_parameters() if not name.endswith(("lora_A", "lora_B")))
        module = _copy(module, {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in base})
        # Torch's attention reads the weight of its output layer, and never calls that layer.
        uncalled = [m.out_proj for m in module.modules() if isinstance(m, nn.MultiheadAttention)]
        for name, layer in _chosen(module, self.targets, self.skip, uncalled).items():
            if hasattr(layer, "lora_A"):
                raise ValueError(f"{name or 'the layer'} has an adapter already")
            weight = _matrix(layer)
            like: Any = {"dtype": compute_dtype(weight.dtype), "device": weight.device}
            down = nn.init.kaiming_uniform_(torch.empty(self.rank, weight.shape[1], **like), math.sqrt(5))
            layer.lora_A = nn.Parameter(down)
            layer.lora_B = nn.Parameter(torch.zeros(len(weight), self.rank, **like))
            layer.register_forward_hook(_Adapter(self.scaling, self.dropout), prepend=True, with_kwargs=True)
        return module

    @staticmethod
    def merged(module: nn.Module) -> nn.Module:
        """A copy of a module with its adapters added into its weights, and its original `state_dict` keys."""
        module = _copy(getattr(module, "__wrapped__", module), {})
        layer: Any
        for name, layer in module.named_modules():
            for key, hook in list(layer._forward_hooks.items()):
                if not isinstance(hook, _Adapter):
                    continue
                if "weight" not in layer._parameters:
                    raise ValueError(f"the weight of {name} is computed, so no adapter can be added into it")
                change = (layer.lora_B @ layer.lora_A * hook.scaling).detach()
                weight = layer.weight + (change.T if _is_transposed(layer) else change)
                layer.weight = nn.Parameter(weight.to(layer.weight.dtype), requires_grad=False)
                del (
                    layer.lora_A,
                    layer.lora_B,
                    layer._forward_hooks[key],
                    layer._forward_hooks_with_kwargs[key],
                )
        return module


class _Adapter:
    def __init__(self, scaling: float, dropout: float) -> None:
        self.scaling, self.dropout = scaling, dropout

    def __call__(self, layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        x = F.dropout(args[0] if args else next(iter(kwargs.values())), self.dropout, layer.training)
        low_rank = F.linear(x, layer.lora_A.to(x.dtype)) * self.scaling
        return output + F.linear(low_rank, layer.lora_B.to(x.dtype))


def _copy(module: nn.Module, replaced: dict[int, Any]) -> nn.Module:
    shared: dict[int, Any] = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    # A hook that is a method of some logger must go on writing to that logger, and not to a copy.
    hooks = (
        hook
        for m in module.modules()
        for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())
    )
    owners = (getattr(hook, "__self__", hook) for hook in hooks)
    shared |= {id(owner): owner for owner in owners if not isinstance(owner, nn.Module)}
    return copy.deepcopy(module, shared | replaced)


def _is_transposed(layer: nn.Module) -> bool:
    """Whether the weight has a row for each input, as that of Hugging Face's `Conv1D` in GPT-2 does."""
    if isinstance(layer, Int8Linear):
        return layer.is_transposed
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _matrix(layer: Any) -> Tensor:
    return layer.weight.T if _is_transposed(layer) else layer.weight


def _chosen(module: nn.Module, targets: Any, skip: Any, unfit: Iterable[nn.Module] = ()) -> dict[str, Any]:
    excluded = set(unfit)
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if (isinstance(layer, nn.Linear | Int8Linear) or _is_transposed(layer)) and layer not in excluded
    }

    def named(patterns: str | Sequence[str]) -> set[str]:
        found: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            names = {name for name in layers if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")}
            if not names:
                ends = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
                raise ValueError(
                    f"no linear layer is named {pattern!r}; their names end in {ends or 'nothing'}"
                )
            found |= names
        return found

    wanted = (set(layers) if targets is None else named(targets)) - named(skip)
    if not wanted:
        raise ValueError(f"{type(module).__name__} has no linear layer to change")
    return {name: layer for name, layer in layers.items() if name in wanted}
