"""The script for a fault that `on_error="fallback"` has caught. Its writer is imported only then."""

from pathlib import Path
from typing import Any

from tracefuse.tracer.capture import Capture


def write_repro(capture: Capture, settings: Any, error: Exception) -> Path:
    from .reproduce.script import write_failure

    return write_failure(capture, settings, error)
