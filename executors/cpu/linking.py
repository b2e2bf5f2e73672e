"""Loads kernels without their main loops, each of which is compiled once for a machine.

A kernel's text stands alone, and marks a main loop with `TF_MAIN_LOOP` (tiles.h). Here the mark becomes a
call through a pointer, which is set once both are loaded. So the two compile side by side, and no library
names the file or a symbol of another.
"""

import ctypes
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from tracefuse.executors.build import cache, toolchain
from tracefuse.executors.fusion.writer import Rendered

from . import build, openmp

_MARK = re.compile(r"TF_MAIN_LOOP\((.+?)\)")
_Loading = AbstractContextManager[Callable[[], list[ctypes.CDLL]]]


def loading_main_loops(loops: Iterable[str]) -> _Loading:
    """Compiles these while the block runs. A `load` within the block takes them from there."""
    return _loading([f'extern "C" void* {_getter(x)}() {{ return tf::address_of({x}); }}' for x in loops])


def load(kernels: Sequence[Rendered]) -> list[ctypes.CDLL]:
    """For each kernel, a library in which it is ready to be called."""
    pointers = [{loop: f"{k.name}_{_getter(loop)}" for loop in _MARK.findall(k.body)} for k in kernels]
    loops = list(dict.fromkeys(loop for own in pointers for loop in own))
    units = [_through_pointers(kernel.body, own) for kernel, own in zip(kernels, pointers)]
    with loading_main_loops(loops) as loop_libraries, _loading(units) as kernel_libraries:
        libraries, holders = kernel_libraries(), dict(zip(loops, loop_libraries()))
    for library, own in zip(libraries, pointers):
        for loop, pointer in own.items():
            address = ctypes.CFUNCTYPE(ctypes.c_void_p)((_getter(loop), holders[loop]))()
            ctypes.c_void_p.in_dll(library, pointer).value = address
    return libraries


def _getter(loop: str) -> str:
    return f"main_loop_{cache.key(loop)[:10]}"


def _through_pointers(body: str, pointers: dict[str, str]) -> str:
    # The comments keep the loops' names in the text, which decides the headers that it gets.
    declared = [f'extern "C" {{ tf::Linked {name}; }}  // {loop}\n' for loop, name in pointers.items()]
    return "".join(declared) + _MARK.sub(lambda mark: pointers[mark[1]], body)


def _loading(units: Sequence[str]) -> _Loading:
    openmp.share_runtime()
    return toolchain.loading(units, build.flags(), prelude=build.COMMON, headers=build.FAMILIES)
