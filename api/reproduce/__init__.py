"""`check` and `save_repro`. Scripts that users have stored import `example`, `main` and `with_history`."""

from tracefuse.executors.build.samples import example

from .checking import CheckError, CheckReport, check
from .runner import main
from .script import save_repro
from .trial import with_history

__all__ = ["CheckError", "CheckReport", "check", "example", "main", "save_repro", "with_history"]
