"""The Python side of a recording: the state that a run reads (prologue) and writes (epilogue).

`watcher` listens to the run. `graph` follows the names in the executed code (`bytecode`) to the objects
(`values`) and their contents (`stores`) that it could reach. `effects` refuses what cannot be replayed.
"""

from tracefuse.tracer.state.bulk import Miss
from tracefuse.tracer.state.epilogue import Epilogue
from tracefuse.tracer.state.prologue import Prologue
from tracefuse.tracer.state.watcher import Watcher

__all__ = ["Epilogue", "Miss", "Prologue", "Watcher"]
