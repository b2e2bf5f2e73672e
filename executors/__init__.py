"""Executors claim the ops of a trace and run them."""
