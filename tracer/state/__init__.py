"""The Python side of a recording: the state that a run reads (prologue) and writes (epilogue).

`watcher` runs the function while `threads` pauses all others, and `listener` hears what it calls. `graph`
follows the names in the executed code (`bytecode`, `reflection`) to the objects (`values`) and their contents
(`stores`, `caches`) that it could reach. `effects` lists the calls that are known to be pure. Of the others,
`ambient` guards some and refuses the rest, and `proxies` give away those that the listener would miss.
`stand_ins` finds the values that need no guard, and `guards` writes the prologue for the rest.

What is guarded, and how:
- Tensors: type, dtype, device, sizes, strides, `requires_grad`, and which are the same object.
- Numbers, strings and None: value and type, unless the number varies.
- Containers, dataclasses and plain objects among the arguments: structure and contents.
- Modules, functions, classes, globals, closures and hooks: identity, and the attributes that the executed
  code names. Once one has given way to another of its class: its class or code, and what it holds.
- Names, ids, lists and arrays that the run ignores or only passes on: type, once they have been seen to
  change.
- Builtins, flags and tables of libraries that the code names, and the entries of an `lru_cache` or of
  `sys.modules` that the run used: value or identity.
- Environment variables, logger levels and the default process group, if the run read them: value.
- Grad and inference mode, autocast, the default dtype and device, the current GPU, and backend flags: value.
"""

from .bulk import Miss
from .epilogue import Epilogue
from .prologue import Prologue
from .stand_ins import StandIns
from .threads import other_threads_paused
from .unread import History, Retry
from .watcher import Watcher

__all__ = ["Epilogue", "History", "Miss", "Prologue", "Retry", "StandIns", "Watcher", "other_threads_paused"]
