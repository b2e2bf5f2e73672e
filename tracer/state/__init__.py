"""The Python side of a recording: the state that a run reads (prologue) and writes (epilogue).

`watcher` runs the function while `threads` pauses all others, and `listener` hears what it calls. `graph`
follows the names in the executed code (`bytecode`, `reflection`) to the objects (`values`) and their contents
(`stores`, `caches`) that it could reach. `effects` lists the calls that are known to be pure. Of the others,
`ambient` guards some and refuses the rest, and `proxies` give away those that the listener would miss.
`stand_ins` finds the values that need no guard, and `guards` writes the prologue for the rest.
"""

from .bulk import Miss
from .epilogue import Epilogue
from .prologue import Prologue
from .stand_ins import StandIns
from .threads import other_threads_paused
from .unread import History, Retry
from .watcher import Watcher

__all__ = ["Epilogue", "History", "Miss", "Prologue", "Retry", "StandIns", "Watcher", "other_threads_paused"]
