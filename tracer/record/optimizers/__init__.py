"""What torch's optimizers need to be recorded as one graph."""
