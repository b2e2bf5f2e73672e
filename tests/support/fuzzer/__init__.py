"""Random tensor programs, compared with eager. `python -m tests.support.fuzzer --help` runs many."""
