"""A compiled `nn.Module`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from .function import JitFunction, Settings


def _delegated(name: str) -> Any:
    """A method that the original's class may override."""

    def method(self: "JitModule", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    return method


class JitModule(nn.Module):
    """Shares the original's whole `__dict__`: its parameters, buffers, children, hooks and flags."""

    __slots__ = ("__wrapped__", "_tracefuse")
    _tracefuse_opaque = True
    __wrapped__: nn.Module
    _tracefuse: JitFunction

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        object.__setattr__(self, "__dict__", module.__dict__)
        object.__setattr__(self, "__wrapped__", module)
        object.__setattr__(self, "_tracefuse", JitFunction(module, settings))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tracefuse(*args, **kwargs)  # the original's `__call__` runs the hooks

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return JitModule, (self.__wrapped__, self._tracefuse.settings)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)  # type: ignore[call-overload]

    train, to, _apply = _delegated("train"), _delegated("to"), _delegated("_apply")
    state_dict, load_state_dict = _delegated("state_dict"), _delegated("load_state_dict")
    _load_from_state_dict = _delegated("_load_from_state_dict")
