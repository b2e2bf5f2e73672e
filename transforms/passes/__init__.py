"""The built-in passes from trace to trace. `api/pipeline.py` gives their order."""
