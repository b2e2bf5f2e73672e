"""Records a function by running it once on fake tensors. `capture` is the entry point."""
