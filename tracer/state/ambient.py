"""State outside the program's objects. A read of it is guarded by a probe, or else the call is refused."""

import logging
import os
import re
import sys
import types
import warnings
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from tracefuse.tracer.errors import Unsupported, user_line

from . import effects
from .effects import asked_by_program, asked_by_user, is_users, module_of
from .libraries import Libraries, is_accessor
from .proxies import target_of
from .torch_state import Setting
from .values import LOCKS, Sort, is_library, sort_of

_DEPRECATIONS = {"DeprecationWarning", "FutureWarning", "PendingDeprecationWarning"}
_GETTER = re.compile(r"_?(\w+_)?(get|is)_?\w+")
_BACKEND_FLAG = re.compile(r"_get_\w+_(enabled|tf32|benchmark|deterministic|precision)")
_ENVIRON: Any = os.environ


def not_replayable(what: str, frame: FrameType) -> Unsupported:
    return Unsupported(f"{what} cannot be replayed", user_line(frame))


class Ambient:
    """The listener calls these methods with a frame that is starting, or that is calling native code."""

    def __init__(self) -> None:
        self.probes: dict[tuple[str, object], Setting] = {}
        self.libraries = Libraries()
        self.late_refusal: Unsupported | None = None  # to be raised once the run has ended

    def probe(self, name: str, get: Callable[[], Any], subject: object = None) -> None:
        """Each call is to check that `get()` gives what it gives after this run."""
        self.probes[name, subject] = Setting(name, get)

    def environment_used(self, frame: FrameType) -> None:
        if frame.f_code.co_qualname == "_Environ.__getitem__":
            key = frame.f_locals["key"]
            if isinstance(key, str):
                self.probe(f"os.environ[{key!r}]", partial(_ENVIRON._data.get, _ENVIRON.encodekey(key)))
        elif frame.f_code.co_qualname in ("_Environ.__iter__", "_Environ.__len__"):
            self.probe("os.environ", lambda: tuple(_ENVIRON._data))

    def logger_used(self, frame: FrameType) -> None:
        if frame.f_code is logging.Logger.isEnabledFor.__code__ and asked_by_user(frame):
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self.probe(f"level {level} of the logger {logger.name}", partial(logger.isEnabledFor, level))
        elif frame.f_code is logging.Logger.getEffectiveLevel.__code__ and is_users(frame.f_back):
            logger = frame.f_locals["self"]
            self.probe(f"the level of the logger {logger.name}", logger.getEffectiveLevel)

    def abstract_class_tested(self, frame: FrameType) -> None:
        """A class may be registered with it later."""
        base, cls = frame.f_locals["cls"], type(frame.f_locals["instance"])
        if is_users(frame.f_back) and not is_library(base.__module__) and base not in cls.__mro__:
            name = f"whether {cls.__qualname__} is a {base.__qualname__}"
            self.probe(name, partial(issubclass, cls, base), (cls, base))

    def unknown_module_used(self, frame: FrameType) -> None:
        if asked_by_program(frame):
            raise not_replayable(f"{module_of(frame)}.{frame.f_code.co_qualname}()", frame)

    def torch_config_used(self, frame: FrameType) -> None:
        if is_users(frame.f_back):
            raise not_replayable("the use of a `config` module of torch's", frame)

    def tripwire_used(self, frame: FrameType) -> None:
        target, caller = target_of(frame.f_locals["self"]), frame.f_back
        if caller is None or not asked_by_program(caller):
            return
        if not isinstance(target, LOCKS):
            raise not_replayable(effects.effect_of(target) or f"{target.__name__}()", frame)
        if not effects.keeps_own_books(caller):
            raise not_replayable("a lock", frame)

    def native_call(self, frame: FrameType, function: Any) -> None:
        if function is sys._getframe and effects.reads_callers(frame):
            raise not_replayable("a look at the callers' frames", frame)
        if function is warnings.warn and (_warns_of_deprecation(frame.f_code) or not asked_by_user(frame)):
            # Said once, while recording, which is as often as Python's default filter shows it.
            self.probe("the warnings that are errors", _error_filters)
        elif effects.effect_of(function) is not None:
            self._impure_call(frame, function)
        elif effects.package_of_builtin(function) == "torch":
            self._torch_call(frame, function)

    def _impure_call(self, frame: FrameType, function: Any) -> None:
        is_threading = effects.package_of_builtin(function) == "thread"
        if function.__name__ in effects.HARMLESS_IN_LIBRARIES and not is_users(frame):
            return
        if not asked_by_program(frame) or (is_threading and effects.keeps_own_books(frame)):
            return
        refusal = not_replayable(str(effects.effect_of(function)), frame)
        if not (is_threading and function.__name__ == "__exit__"):
            raise refusal
        self.late_refusal = refusal  # A lock without a tripwire is held by now, and must be released.

    def _torch_call(self, frame: FrameType, function: Any) -> None:
        """Of torch's native functions that no mode sees, a flag is guarded and an unknown one is refused."""
        name = function.__name__
        self.libraries.note_call(name)
        if effects.orders_device_work(function):
            raise not_replayable(f"{name}() on a device, stream or event", frame)
        if effects.is_known_to_torch(function) or is_accessor(name):
            return
        if effects.only_computes(frame) and not _BACKEND_FLAG.fullmatch(name):
            return
        if _GETTER.fullmatch(name) and _gives_a_flag(function):
            self.probe(name, function)
        elif not effects.only_computes(frame):
            refusal = not_replayable(f"torch's {name}()", frame)
            if name != "__exit__":
                raise refusal
            self.late_refusal = refusal  # A native guard has been entered unheard, and must be left.


def _gives_a_flag(getter: Any) -> bool:
    if getter.__module__ is None:  # a method
        return False
    try:
        return sort_of(getter()) is Sort.ATOM
    except (TypeError, RuntimeError):  # It takes arguments.
        return False


def _warns_of_deprecation(code: types.CodeType) -> bool:
    return code.co_qualname.startswith("deprecated.") or not _DEPRECATIONS.isdisjoint(code.co_names)


def _error_filters() -> str:
    """The filters up to the last one that turns a warning into an error."""
    errors = [position for position, (action, *_) in enumerate(warnings.filters) if action == "error"]
    return repr(warnings.filters[: errors[-1] + 1]) if errors else ""
