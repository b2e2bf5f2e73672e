"""Our executors pass the tests that ship for other people's. `test_fuzzer.py` covers the random programs."""

from tracefuse.testing.conformance import *  # noqa: F403

del test_random_programs  # noqa: F821
