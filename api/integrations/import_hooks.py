"""Adapts two libraries at the moment that they are imported, and does nothing for programs that use neither.

`import tracefuse` installs this, so it must come before `import thunder` and before a `Trainer` is made.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_BACKENDS = "accelerate.utils.dataclasses"


def _add_backend(module: ModuleType) -> None:
    """Add tracefuse to the enum from which Accelerate and `Trainer` take `torch.compile` backends."""
    backends: Any = getattr(module, "DynamoBackend", None)
    if backends is not None and "TRACEFUSE" not in backends.__members__:
        member = str.__new__(backends, "TRACEFUSE")
        member._name_ = member._value_ = "TRACEFUSE"
        type.__setattr__(backends, "TRACEFUSE", member)
        backends._member_map_["TRACEFUSE"] = backends._value2member_map_["TRACEFUSE"] = member


def _load_backends(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    _add_backend(module)


def _load_thunder(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    from .thunder.shim import as_older_torch

    with as_older_torch():
        execute(module)


def _load_thunders_tracer(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    from .thunder.shim import following_native_apply

    with following_native_apply(module):
        execute(module)


_LOADERS = {
    _BACKENDS: _load_backends,
    "thunder.torch": _load_thunder,
    "thunder.core.jit_ext": _load_thunders_tracer,
}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name in _LOADERS else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _LOADERS[name](execute, module)
        return spec


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
    if _BACKENDS in sys.modules:
        _add_backend(sys.modules[_BACKENDS])
