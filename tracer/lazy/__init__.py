"""Lazy tensors for programs with graph breaks: Python runs on every call, and its torch calls are queued."""
