"""Random tensor programs, compared with eager. `python tests/fuzz.py --help` runs many."""
