"""The Python side of a recording: what a call read (guards) and what it wrote (replayed)."""
