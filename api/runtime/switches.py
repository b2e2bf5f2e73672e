"""What turns compiling off for the whole process: `TRACEFUSE_DISABLE` and `torch.compiler.set_stance`."""

import os
from typing import Any

from tracefuse.tracer.errors import TracefuseError, located, user_line
from tracefuse.tracer.torch_private import eval_frame

from .entry import Entry
from .fallback import SwitchedOff
from .recompiles import UNMET_ASSUMPTION

VARIABLE = "TRACEFUSE_DISABLE"
_ENVIRON: Any = os.environ
# Each call reads it, and `os.environ.get` would take twenty times as long.
_values, _KEY = _ENVIRON._data, _ENVIRON.encodekey(VARIABLE)


def switched_off() -> SwitchedOff | None:
    """Why not even what has been compiled may run."""
    if eval_frame._stance.stance == "force_eager":
        return SwitchedOff('torch.compiler.set_stance("force_eager") is in effect')
    if _KEY not in _values or (value := os.environ[VARIABLE]) in ("", "0"):
        return None
    if value != "1":
        raise ValueError(f"{VARIABLE} must be 0 or 1, not {value!r}")
    return SwitchedOff(f"{VARIABLE}=1 is set")


def compiling_is_barred() -> bool:
    """Whether only what has already been compiled may run."""
    return eval_frame._stance.stance in ("eager_on_recompile", "fail_on_recompile")


def refusal_to_compile(
    name: str, entries: list[Entry], is_optional: bool, args: Any, kwargs: Any
) -> SwitchedOff:
    """For a call that none of `entries` fits. An optional part that was never compiled does not fail."""
    stance, cause = eval_frame._stance.stance, "it has not been compiled"
    if entries:
        cause = next(map(str, entries[0].capture.prologue.misses(args, kwargs)), UNMET_ASSUMPTION)
    reason = f'torch.compiler.set_stance("{stance}") is in effect, and {cause}'
    if stance == "fail_on_recompile" and (entries or not is_optional):
        raise TracefuseError(located(f"{name} needs a compilation, but {reason}", user_line()))
    return SwitchedOff(reason)
