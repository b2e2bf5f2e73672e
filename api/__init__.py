"""tracefuse: a tracing, fusing compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from .integrations import import_hooks
from .version import __version__  # noqa: F401

if TYPE_CHECKING:
    from .compile import *  # noqa: F403
    from .exporting import export  # noqa: F401
    from .functional import grad, jvp, value_and_grad, vjp, vmap  # noqa: F401
    from .inspect.comparison import diff  # noqa: F401
    from .inspect.explaining import explain  # noqa: F401
    from .inspect.picture import dataflow  # noqa: F401
    from .integrations.thunder import thunder_executor  # noqa: F401
    from .reproduce import CheckError, check, save_repro  # noqa: F401
    from .tracer.errors import *  # noqa: F403

_NAMES = {
    ".compile": "jit last_traces last_backward_traces last_prologue_traces cache_hits cache_misses",
    ".functional": "grad value_and_grad vjp jvp vmap",
    ".inspect.explaining": "explain",
    ".inspect.comparison": "diff",
    ".inspect.picture": "dataflow",
    ".reproduce": "save_repro check CheckError",
    ".exporting": "export",
    ".integrations.thunder": "thunder_executor",
    ".tracer.errors": "TracefuseError CompileError GraphBreakError ExtensionError NonFiniteError "
    "TracefuseWarning",
}
_PACKAGES = ("executors", "reproduce", "testing", "tracer", "transforms")
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)
import_hooks.install()


def __getattr__(name: str) -> Any:
    """Modules are imported on first use, so that `tracefuse --help` and pytest need not wait for torch."""
    if name in _PACKAGES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'tracefuse' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES, "__version__"]
