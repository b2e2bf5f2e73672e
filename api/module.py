"""A compiled `nn.Module`."""

import copy
import functools
import weakref
from collections.abc import Callable
from types import GeneratorType, MethodType
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tracefuse.tracer.lazy.barriers import has_distributed_hooks

from .function import JitFunction, is_nested
from .method import MethodFunction, ModuleFunctions, is_compilable, resumed
from .settings import Settings


def _delegated(name: str) -> Any:
    """A method that the original's class may override."""

    def method(self: "JitModule", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    return method


class JitModule(nn.Module):
    """Shares the original's whole `__dict__`: its parameters, buffers, children, hooks and flags.

    It also has the original's `__class__` and compares equal to it, so that libraries which test a module's
    type, or keep state by module as FSDP does, take the two for one.
    """

    __slots__ = ("__wrapped__", "_call", "_forwards", "_last_method", "_methods", "_submodules", "_tracefuse")
    _tracefuse_opaque = True
    __wrapped__: nn.Module
    _call: Callable[..., Any]
    _forwards: dict[Any, "JitForward"]  # by what the original's `forward` was
    _tracefuse: JitFunction  # of the module or of its `forward`: the one that was called last
    _methods: dict[Any, "JitMethod | None"]  # by the original's functions
    _submodules: ModuleFunctions
    _last_method: JitFunction | None  # if another method has computed something since

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        call: Any
        if isinstance(module, DistributedDataParallel):
            inner = module.module.__wrapped__ if type(module.module) is JitModule else module.module
            compiled = JitModule(inner, settings)
            call, function = _around(module, compiled), compiled._tracefuse
        else:
            call = function = JitFunction(module, settings)
        fields = {"__wrapped__": module, "_call": call, "_forwards": {}, "_tracefuse": function}
        fields |= {"_methods": {}, "_submodules": ModuleFunctions(settings), "_last_method": None}
        for name, value in {"__dict__": module.__dict__, **fields}.items():
            object.__setattr__(self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._last_method is not None:
            object.__setattr__(self, "_last_method", None)
        if self._forward_pre_hooks and has_distributed_hooks(self):
            return nn.Module._call_impl(self, *args, **kwargs)  # they gather what `forward` then reads
        if self._forwards and type(self._call) is JitFunction:
            object.__setattr__(self, "_tracefuse", self._call)
        return self._call(*args, **kwargs)  # the original's `__call__` runs the hooks

    @property
    def forward(self) -> Any:  # type: ignore[override]
        """The original's `forward` as it is now, compiled. A wrapper around it may be assigned back."""
        if isinstance(self._call, DistributedDataParallel):
            return self._call.forward
        forward = self.__wrapped__.forward
        if forward not in self._forwards:
            self._forwards[forward] = JitForward(self, forward)
        return self._forwards[forward]

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ is (other.__wrapped__ if type(other) is JitModule else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "__wrapped__"), name)
        if type(found) is not MethodType or (is_nested() and not self._submodules.settings.changes_calls):
            return found
        methods, function = self._methods, found.__func__
        if function not in methods:
            methods.setdefault(function, JitMethod(self, function, name) if is_compilable(found) else None)
        method = methods[function]
        return found if method is None else MethodType(method, found.__self__)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) is JitForward and value._owner is self and name == "forward":
            value = value.__wrapped__  # it is being put back, and would gain a wrapper each time
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return JitModule, (self.__wrapped__, self._tracefuse.settings)

    def __copy__(self) -> "JitModule":
        return JitModule(copy.copy(self.__wrapped__), self._tracefuse.settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "JitModule":
        return JitModule(copy.deepcopy(self.__wrapped__, memo), self._tracefuse.settings)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)


for _name in """train eval to cpu cuda half float double bfloat16 _apply requires_grad_ zero_grad parameters
    named_parameters state_dict load_state_dict _load_from_state_dict _replicate_for_data_parallel
    __getitem__ __setitem__ __delitem__ __iter__ __add__ __iadd__ __mul__ __dir__""".split():
    setattr(JitModule, _name, _delegated(_name))


class JitForward:
    """`compiled.forward`, with the original's name and signature."""

    _tracefuse_opaque = True
    __wrapped__: Callable[..., Any]

    def __init__(self, owner: JitModule, forward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.__code__ = getattr(forward, "__code__", None)  # `torch.export` reads it
        self._owner, self._tracefuse = owner, JitFunction(forward, owner._tracefuse.settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._tracefuse(*args, **kwargs)
        if self._tracefuse._last is not None:  # or it has only been a part of other recordings
            object.__setattr__(self._owner, "_tracefuse", self._tracefuse)
            object.__setattr__(self._owner, "_last_method", None)
        return result


class JitMethod:
    """The function in any other bound method of a compiled module, such as `compiled.generate`."""

    _tracefuse_opaque = True

    def __init__(self, owner: JitModule, function: Any, name: str) -> None:
        functools.update_wrapper(self, function)
        # Libraries look through one wrapper for a hook's signature. They must find the same with ours.
        self.__wrapped__ = getattr(function, "__wrapped__", function)
        for field in ("__code__", "__defaults__", "__kwdefaults__"):  # `inspect` then sees a function
            setattr(self, field, getattr(function, field))
        self._owner, self._tracefuse = weakref.ref(owner), MethodFunction(function, name, owner._submodules)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function = self._tracefuse
        is_bypassed = function.is_bypassed()
        result = (function.__wrapped__ if is_bypassed else function)(module, *args, **kwargs)
        if type(result) is GeneratorType and not is_nested():
            return resumed(function, module, result, functools.partial(self._note_call, (), is_step=True))
        if not is_bypassed:
            if is_nested():
                return result
            self._note_call((args, kwargs), is_step=False)
        owner = self._owner()
        return owner if owner is not None and result is owner.__wrapped__ else result

    def _note_call(self, arguments: Any, is_step: bool) -> None:
        if self._tracefuse.note_call(arguments, is_step) and (owner := self._owner()) is not None:
            object.__setattr__(owner, "_last_method", self._tracefuse)


def _around(wrapper: DistributedDataParallel, compiled: JitModule) -> DistributedDataParallel:
    """The same wrapper, with the same state, around `compiled`. Its own code only keeps the books."""
    cls = type(wrapper)
    twin: Any = object.__new__(type(cls.__name__, (cls,), {"module": property(lambda _: compiled)}))
    object.__setattr__(twin, "__dict__", wrapper.__dict__)
    return twin
