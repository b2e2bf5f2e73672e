"""Derivatives and batching, and the choice of what the forward saves for the backward."""
