"""`check` and `save_repro`. Scripts that users have stored import `example`, `main` and `with_history`."""

from .checking import CheckError, CheckReport, check
from .made_up import example
from .runner import main
from .script import save_repro
from .trial import with_history

__all__ = ["CheckError", "CheckReport", "check", "example", "main", "save_repro", "with_history"]
