"""Programs written out to run elsewhere: repro scripts, shrunk faults and exports."""

from .checking import CheckError, CheckReport, check
from .exporting import export
from .made_up import example
from .runner import main
from .script import save_repro
from .trial import with_history

__all__ = ["CheckError", "CheckReport", "check", "example", "export", "main", "save_repro", "with_history"]
