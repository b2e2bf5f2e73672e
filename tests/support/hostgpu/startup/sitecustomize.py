"""Python imports this as it starts, in every process that inherits the stand-in's PYTHONPATH."""

import os
import traceback

try:
    from tests.support.hostgpu.install import install

    install()
except Exception:  # Python would carry on without GPUs, and every test that needs one would be skipped.
    traceback.print_exc()
    os._exit(1)
