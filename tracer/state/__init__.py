"""The Python side of a recording: the state that a run reads (prologue) and writes (epilogue).

`watcher` listens to the run. `graph` follows the names in the executed code (`bytecode`) to the objects
(`values`) and their contents (`stores`) that it could reach. `effects` refuses what cannot be replayed.
"""

from .bulk import Miss
from .epilogue import Epilogue
from .prologue import Prologue
from .watcher import Watcher

__all__ = ["Epilogue", "Miss", "Prologue", "Watcher"]
